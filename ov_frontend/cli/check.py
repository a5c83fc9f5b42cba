"""The `check` command."""

__lazy_modules__ = [
    "ov_frontend.explore",
    "ov_frontend.explore.bug_report",
    "ov_frontend.formats.sources",
    "ov_frontend.runtime.backend.device",
]

import sys

import click

import ov_frontend.explore as explore
from ov_frontend.cli.options import DEVICE_OPTION, PRECISION_OPTION, PROGRESS_OPTION, STATIC_OPTION
from ov_frontend.explore.bug_report import format_bug_report
from ov_frontend.formats.sources import resolve
from ov_frontend.runtime.backend.device import Device


@click.command("check")
@click.argument("source", metavar="MODEL_OR_GRAPH")
@DEVICE_OPTION
@PRECISION_OPTION
@STATIC_OPTION
@click.option("-p", "--prompt", help="The input text, or an audio file for Whisper. The report omits it.")
@PROGRESS_OPTION
def check_device(source: str, device: str, precision: str, static: bool, prompt: str | None) -> None:
    """Compare a device with exact CPU results, node by node.

    The report names the first node that differs, and can be pasted into a bug report. The exit status is 0 only if the
    results match.
    """
    Device.for_inference(device, precision, static=static)  # validate the options before any download
    path = resolve(source)
    comparison = explore.compare(path, device, precision, static=static, prompt=prompt)
    click.echo(format_bug_report(comparison, explore.inspect(path), path))
    sys.exit(0 if comparison.agrees else 1)
