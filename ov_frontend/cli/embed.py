"""The `embed` command."""

__lazy_modules__ = ["numpy", "ov_frontend.runtime.base_text_model"]

import io
import re
import sys
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from op_table.errors import InputError
from ov_frontend.cli.options import PATH_TYPE, add_text_model_options
from ov_frontend.cli.text_files import ENCODING_OPTION, read_text_file
from ov_frontend.runtime.base_text_model import BaseTextModel


@click.command("embed")
@add_text_model_options
@click.argument("file", default="-", type=PATH_TYPE)
@click.option(
    "--format", "output_format", type=click.Choice(["jsonl", "json", "txt", "npy"]), default="jsonl", show_default=True
)
@click.option("--normalize/--no-normalize", default=True, help="Scale each vector to unit length; on by default.")
@click.option("--truncate", is_flag=True, help="Truncate a text that exceeds the context length instead of failing.")
@ENCODING_OPTION
def embed_lines(
    load_model: Callable[[], BaseTextModel],
    file: Path,
    output_format: str,
    normalize: bool,
    truncate: bool,
    encoding: str,
) -> None:
    """Print an embedding for each line of FILE or standard input, including empty lines."""
    if output_format == "npy" and sys.stdout.isatty():
        raise InputError("--format npy is binary; redirect standard output to a file")
    lines = [line.removesuffix("\n") for line in io.StringIO(read_text_file(file, encoding))]
    model = load_model()
    try:
        vectors = model.embed(lines, normalize, truncate=truncate)
    except InputError as error:
        raise InputError(re.sub(r"^texts\[(\d+)\]", lambda match: f"line {int(match[1]) + 1}", str(error))) from None
    if output_format == "npy":
        np.save(buffer := io.BytesIO(), vectors)  # np.save cannot write directly to a pipe
        click.echo(buffer.getvalue(), nl=False)
        return
    row_format = (" " if output_format == "txt" else ",").join(["%.9g"] * vectors.shape[1])
    rows = (
        (row_format if output_format == "txt" else f"[{row_format}]") % tuple(vector.tolist()) for vector in vectors
    )
    for row in ["[" + ",\n".join(rows) + "]"] if output_format == "json" else rows:
        sys.stdout.write(row + "\n")
