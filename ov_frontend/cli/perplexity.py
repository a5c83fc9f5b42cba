"""The `perplexity` command."""

__lazy_modules__ = ["ov_frontend.runtime.text_model"]

import json
from collections.abc import Callable
from pathlib import Path

import click

from ov_frontend.cli.options import JSON_OPTION, PATH_TYPE, add_text_model_options
from ov_frontend.cli.text_files import ENCODING_OPTION, read_text_file
from ov_frontend.runtime.text_model import TextModel


@click.command("perplexity")
@add_text_model_options
@click.argument("file", type=PATH_TYPE)
@ENCODING_OPTION
@JSON_OPTION
def print_perplexity(load_model: Callable[[], TextModel], file: Path, encoding: str, as_json: bool) -> None:
    """Print the perplexity of a text. If FILE is -, it is read from standard input.

    A text of at least twice the context length is scored as llama-perplexity scores it. That program's default is
    -c 512.
    """
    text = read_text_file(file, encoding)
    results = load_model().measure_perplexity(text)._asdict()
    rows = (f"{name:16}{round(value, 4)}" for name, value in results.items() if value is not None)
    click.echo(json.dumps(results) if as_json else "\n".join(rows))
