"""The `ov-frontend` command. Results go to standard output, and everything else to standard error."""

__lazy_modules__ = ["ov_frontend.runtime.backend.device"]

import io
import logging
import sys

import click

from op_table.errors import Error
from ov_frontend.cli.bench import benchmark_model
from ov_frontend.cli.cache import manage_cache
from ov_frontend.cli.check import check_device
from ov_frontend.cli.compile import compile_model
from ov_frontend.cli.convert import export_model
from ov_frontend.cli.embed import embed_lines
from ov_frontend.cli.generate import generate_reply, run_chat
from ov_frontend.cli.inspect import inspect_model
from ov_frontend.cli.messages import format_error_line
from ov_frontend.cli.perplexity import print_perplexity
from ov_frontend.cli.record import record_graph
from ov_frontend.cli.serve import serve_models
from ov_frontend.cli.signals import exit_on_signals
from ov_frontend.cli.transcribe import transcribe_files
from ov_frontend.runtime.backend.device import list_devices


@click.group("ov-frontend", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ov-frontend")
def dispatch_command() -> None:
    """Run GGUF and whisper.cpp models on OpenVINO.

    MODEL is a file or directory, or ORG/REPO or ORG/REPO:QUANT on the Hugging Face Hub.
    """


@dispatch_command.command("devices")
def print_devices() -> None:
    """List the available OpenVINO devices."""
    for name, full_name in list_devices().items():
        click.echo(f"{name}\t{full_name}")


for _command in (
    generate_reply,
    run_chat,
    embed_lines,
    transcribe_files,
    serve_models,
    export_model,
    compile_model,
    inspect_model,
    check_device,
    record_graph,
    benchmark_model,
    print_perplexity,
    manage_cache,
):
    dispatch_command.add_command(_command)


def main() -> None:
    with exit_on_signals():
        logging.basicConfig(format="%(message)s", level=logging.WARNING)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # on Windows, a pipe or file defaults to a code page and CRLF
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
        try:
            # On Windows, click would expand the wildcards and variables in a prompt.
            dispatch_command(prog_name="ov-frontend", windows_expand_args=False)
        except (Error, MemoryError, OSError) as error:
            sys.exit(format_error_line(error))
