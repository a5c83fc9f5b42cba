"""The `convert` command."""

__lazy_modules__ = [
    "multiprocessing",
    "multiprocessing.connection",
    "ov_frontend.formats.sources",
    "ov_frontend.progress",
    "ov_frontend.runtime.backend.device",
]

import multiprocessing
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click

import ov_frontend
from op_table.errors import DeviceError, Error
from ov_frontend.cli.options import MODEL_ARGUMENT, PATH_TYPE, PRECISION_OPTION, PROGRESS_OPTION, add_adapter_options
from ov_frontend.formats.atomic import create_directory_atomically
from ov_frontend.formats.sources import resolve
from ov_frontend.progress import configure_progress_bars, progress_enabled
from ov_frontend.runtime.backend.device import Device


@click.command("convert")
@MODEL_ARGUMENT
@click.option("-o", "--output", "output_directory", required=True, type=PATH_TYPE, help="A new or empty directory.")
@click.option("--device", default="CPU", show_default=True, help="NPU exports static shapes. The device may be absent.")
@PRECISION_OPTION
@click.option("-c", "--ctx-size", "context", type=int, help="For an NPU: the maximum sequence length, in tokens.")
@click.option("-ub", "--chunk", type=int, help="For an NPU: the number of tokens per prefill step.")
@click.option("--bare", is_flag=True, help="Write only the model's IRs, without a tokenizer or manifest.")
@add_adapter_options
@PROGRESS_OPTION
def export_model(source: str, output_directory: Path, context: int | None, **options: Any) -> None:
    """Export a model for OpenVINO GenAI, Model Server or an NPU."""
    Device.for_export(options["device"], options["precision"])  # validate the options before any download
    path = resolve(source)
    with create_directory_atomically(output_directory) as temporary_directory:
        if error := _export_in_subprocess(source=path, folder=temporary_directory, context=context or None, **options):
            raise type(error)(str(error).replace(str(temporary_directory), str(output_directory)))
    for xml_path in sorted(output_directory.glob("*.xml")):
        click.echo(click.format_filename(xml_path))


def _export_in_subprocess(**arguments: Any) -> Exception | None:
    """Run `export` in a child process, and return its error or None.

    `save_model` holds the GIL, so no thread could handle Ctrl-C until it returns. A child process can be killed.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("spawn").Process(
        target=_export_and_send_error, args=(sender, progress_enabled.get(), arguments)
    )
    with receiver:
        with sender:
            child.start()
        try:
            return receiver.recv()
        except EOFError:
            child.join()
            return DeviceError(f"the export process exited with status {child.exitcode}; it may be out of memory")
        finally:
            child.kill()
            child.join()


def _export_and_send_error(sender: Connection, shows_progress: bool | None, arguments: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends SIGINT to the parent too, which handles it
    configure_progress_bars(shows_progress)
    try:
        ov_frontend.export(**arguments)
    except Error as error:
        sender.send(error)
    except MemoryError:
        sender.send(DeviceError("out of memory"))
    else:
        sender.send(None)
