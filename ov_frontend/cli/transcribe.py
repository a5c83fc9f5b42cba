"""The `transcribe` command."""

__lazy_modules__ = ["ov_frontend.runtime.speech_model", "tqdm"]

import glob
import itertools
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from op_table.errors import Error, InputError
from ov_frontend.audio.subtitles import FORMATS, TranscriptWriter, render
from ov_frontend.audio.transcript import Transcript
from ov_frontend.cli.messages import format_error_line
from ov_frontend.cli.options import PATH_TYPE, add_speech_model_options
from ov_frontend.formats.atomic import replace_atomically, translate_write_errors
from ov_frontend.formats.reading import translate_read_errors
from ov_frontend.runtime.speech_model import SpeechModel


@click.command("transcribe")
@add_speech_model_options
@click.argument("audio", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--format", "formats", type=click.Choice(FORMATS), multiple=True, help="By default, txt.")
@click.option(
    "-o", "--output-dir", "output_directory", type=PATH_TYPE, help="Write files here; --format may then be repeated."
)
@click.option("-otxt", "--output-txt", "txt", is_flag=True, help="Write a .txt file, by default beside the audio.")
@click.option("-osrt", "--output-srt", "srt", is_flag=True, help="Write a .srt file, like -otxt.")
@click.option("-ovtt", "--output-vtt", "vtt", is_flag=True, help="Write a .vtt file, like -otxt.")
@click.option("-oj", "--output-json", "json", is_flag=True, help="Write a .json file, like -otxt.")
@click.option("-l", "--language", default="auto", show_default=True, help="The spoken language, such as en.")
@click.option("-tr", "--translate", is_flag=True, help="Translate into English.")
@click.option("--prompt", "initial_prompt", help="Context for the decoder: names, terms or a style.")
@click.option("-bs", "--beam-size", type=click.IntRange(1), default=1, show_default=True, help="1 is greedy.")
@click.option("-tp", "--temperature", type=click.FloatRange(0), help="A fixed temperature, with no fallback.")
@click.option("-nf", "--no-fallback", is_flag=True, help="Never retry a window at a higher temperature.")
@click.option(
    "-nth",
    "--no-speech-thold",
    "no_speech_threshold",
    type=click.FloatRange(0, 1),
    help="The no-speech probability threshold; a lower value skips more windows.",
)
@click.option("-nt", "--no-timestamps", is_flag=True, help="Output one segment for each 30 s window.")
@click.option("--word-timestamps", is_flag=True, help="Add a timestamp to each word.")
def transcribe_files(
    load_model: Callable[[], SpeechModel],
    audio: Sequence[Path],
    formats: Sequence[str],
    output_directory: Path | None,
    **flags: Any,
) -> None:
    """Transcribe audio or video files with a Whisper model."""
    file_formats = [name for name in FORMATS if flags.pop(name)]
    formats = list(dict.fromkeys([*formats, *file_formats])) or ["txt"]
    writes_files = output_directory or file_formats
    if len(formats) > 1 and not writes_files:
        raise InputError("standard output accepts one format; use --output-dir for several")
    options = _build_transcribe_options(**flags)
    audio = [path for pattern in audio for path in _expand_glob(pattern)]
    failed_paths: list[Path] = []
    for path in audio:  # report a mistyped path before any download or compilation
        with _report_failure(path, failed_paths), translate_read_errors(path):
            path.stat()
    if existing_paths := [path for path in audio if path not in failed_paths]:
        if output_directory:
            with translate_write_errors(output_directory):
                output_directory.mkdir(parents=True, exist_ok=True)
        model = load_model()
    for path in existing_paths:
        with _report_failure(path, failed_paths):
            transcribe_file = partial(model.transcribe, path, **options)
            if writes_files:
                _save_transcript(transcribe_file(), path, output_directory or path.parent, formats)
            else:
                _print_transcript(transcribe_file, path, formats[0], has_multiple_inputs=len(audio) > 1)
    if failed_paths:
        sys.exit(1)


def _expand_glob(pattern: Path) -> list[Path]:
    """Return the paths that match `pattern`, or `pattern` if none do. Windows shells do not expand `*.mp3`."""
    matches = [] if os.path.lexists(pattern) else sorted(glob.glob(str(pattern)))  # noqa: PTH207 (it may be absolute)
    return [*map(Path, matches)] or [pattern]


def _build_transcribe_options(
    language: str, temperature: float | None, no_fallback: bool, no_timestamps: bool, **other_flags: Any
) -> dict[str, Any]:
    options = other_flags | {
        "language": None if language == "auto" else language,
        "temperature": (temperature or 0.0) if no_fallback else temperature,
        "timestamps": not no_timestamps,
    }
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _report_failure(path: Path, failed_paths: list[Path]) -> Generator[None]:
    """Print an `Error` raised in the block and append `path` to `failed_paths`, so that other files still run."""
    try:
        yield
    except Error as error:
        failed_paths.append(path)
        click.echo(format_error_line(error if str(path) in str(error) else Error(f"{path}: {error}")), err=True)


def _print_transcript(
    transcribe_file: Callable[..., Transcript], path: Path, format: str, has_multiple_inputs: bool
) -> None:
    name = click.format_filename(path)
    if has_multiple_inputs and format != "json":
        _write_stdout(f"==> {name} <==\n")
    writer = TranscriptWriter(format, _write_stdout)
    writer.finish_transcript(transcribe_file(on_segment=writer.add_segment), file=name)


def _save_transcript(transcript: Transcript, path: Path, output_directory: Path, formats: Sequence[str]) -> None:
    """Write `transcript` under unused file names, so that no input or earlier transcript is overwritten."""
    for number in itertools.count(1):
        stem = path.stem if number == 1 else f"{path.stem}-{number}"
        output_paths = {format: output_directory / f"{stem}.{format}" for format in formats}
        if not any(map(os.path.lexists, output_paths.values())):
            break
    for format, output_path in output_paths.items():
        with replace_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(render(transcript, format, file=click.format_filename(path)).encode())
        _write_stdout(f"{click.format_filename(output_path)}\n")


def _write_stdout(text: str) -> None:
    with tqdm.external_write_mode():  # clears the progress bar during the write
        click.echo(text.encode(), nl=False)  # the same bytes as in a file
