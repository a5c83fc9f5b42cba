"""Records the reference results again: `python -m tests.references LLAMA_BIN_DIRECTORY [pytest arguments]`."""

import sys
from pathlib import Path

import click
import pytest

from tests.references.recorder import ReferenceRecorder

DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("llama_bin_directory", type=DIRECTORY)
@click.option(
    "--whisper",
    "whisper_directory",
    type=DIRECTORY,
    help="A whisper.cpp build with shared libraries. Without it, whisper.cpp's recordings stay as they are.",
)
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def record_references(llama_bin_directory, whisper_directory, pytest_arguments):
    """Run the tests that use the `reference` fixture against the libraries in LLAMA_BIN_DIRECTORY.

    The results go to tests/references/recordings, including those of tests that then fail.
    """
    recorder = ReferenceRecorder(llama_bin_directory, whisper_directory)
    # The recorder exists only in this process, so pytest-xdist must not start workers.
    options = ["-m", "recorded", "-n", "0"]
    # --last-failed hides tests from collection, which would prune their recordings.
    options += ["-p", "no:cacheprovider"]
    sys.exit(pytest.main([*pytest_arguments, *options], plugins=[recorder]))


if __name__ == "__main__":
    record_references()
