"""The `compile` command."""

__lazy_modules__ = ["ov_frontend.formats.cache_directory"]

from typing import Any

import click

import ov_frontend
from ov_frontend.cli.options import MODEL_ARGUMENT, add_loading_options, pop_loading_options
from ov_frontend.formats.cache_directory import get_cache_directory


@click.command("compile")
@MODEL_ARGUMENT
@add_loading_options
def compile_model(source: str, **flags: Any) -> None:
    """Fill the disk cache, so that a later load with the same options is fast."""
    with ov_frontend.load(source, **pop_loading_options(flags)) as model:
        click.echo(f"Compiled {model.path.name} for {model.device}; the cache is in {get_cache_directory()}")
