"""The `cache` command."""

__lazy_modules__ = ["ov_frontend.formats.cache_directory"]

import time

import click

from op_table.errors import InputError
from ov_frontend.formats.cache_directory import get_cache_directory, list_cache_entries


@click.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.option("--clear", is_flag=True, help="Equivalent to the `clear` action.")
def manage_cache(action: str, clear: bool) -> None:
    """List or delete the cache files. Deleted files are rebuilt on demand."""
    cache_directory = get_cache_directory()
    entries = list_cache_entries(cache_directory)
    clear = clear or action == "clear"
    if clear and (undeleted := [entry for entry in entries if not entry.delete_files()]):
        raise InputError(f"cannot delete {undeleted[0].path}: it is in use or read-only")
    for entry in () if clear else entries:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used_time))
        click.echo(f"{entry.size / 1e6:10.1f} MB  {last_used}  {entry.path.relative_to(cache_directory)}")
    total_megabytes = sum(entry.size for entry in entries) / 1e6
    click.echo(f"{total_megabytes:10.1f} MB  {'cleared from' if clear else 'in'} {cache_directory}")
