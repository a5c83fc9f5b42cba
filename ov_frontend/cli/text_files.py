"""Reads the text file that a command takes as an argument."""

from pathlib import Path

import click

from op_table.errors import InputError
from ov_frontend.formats.reading import translate_read_errors

ENCODING_OPTION = click.option("--encoding", default="utf-8-sig", help="The input's text encoding; UTF-8 by default.")


def read_text_file(file: Path, encoding: str) -> str:
    """Return the text of `file`, or of standard input if it is `-`. Every line ending becomes a line feed."""
    name = "standard input" if str(file) == "-" else str(file)
    try:
        with translate_read_errors(file), click.open_file(str(file), encoding=encoding) as stream:
            text: str = stream.read()
    except LookupError:
        raise InputError(f"--encoding: no text encoding is named {encoding!r}") from None
    except UnicodeError:
        raise InputError(f"{name} is not {encoding.removesuffix('-sig')} text; specify --encoding") from None
    if "\0" in text:
        raise InputError(f"{name} contains NUL bytes; it is binary, or needs an --encoding such as utf-16-le")
    return text
