"""The `inspect` command."""

__lazy_modules__ = ["ov_frontend.explore"]

import json

import click

import ov_frontend.explore as explore
from ov_frontend.cli.options import JSON_OPTION, MODEL_ARGUMENT, PROGRESS_OPTION


@click.command("inspect")
@MODEL_ARGUMENT
@JSON_OPTION
@PROGRESS_OPTION
def inspect_model(source: str, as_json: bool) -> None:
    """Describe a model or graph, and report whether it is supported."""
    model_info = explore.inspect(source)
    click.echo(json.dumps(model_info.to_dict(), indent=2) if as_json else repr(model_info))
