"""Formats transcripts as plain text, SubRip, WebVTT or JSON."""

import html
import json
import re
from collections.abc import Callable
from dataclasses import asdict

from op_table.errors import InputError
from ov_frontend.audio.transcript import Segment, Transcript, Word

FORMATS = ("txt", "srt", "vtt", "json")

_WHITESPACE_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SubRip has no escapes, so an invisible word joiner is inserted into any tag, style code or `-->`.
_INSIDE_SRT_MARKUP = re.compile(r"(?<=[<{])(?=\S)|(?<=--)(?=>)")


class TranscriptWriter:
    """Passes each segment's text to `write` as it is added. JSON is written as one line by `finish_transcript`."""

    def __init__(self, format: str, write: Callable[[str], object]) -> None:
        if format not in FORMATS:
            raise InputError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._format = format
        self._write = write
        self._cue_count = 0
        self._pending_header = "WEBVTT\n\n" if format == "vtt" else ""

    def add_segment(self, segment: Segment) -> None:
        """Write one cue for `segment`, or one cue per word if it has word timestamps."""
        spans: list[Segment | Word] = [*segment.words] or [segment]
        for span in spans:
            if self._format != "json" and (text := _WHITESPACE_AND_CONTROLS.sub(" ", span.text).strip()):
                self._cue_count += 1
                self._write(self._pending_header + self._format_cue(span, text))
                self._pending_header = ""

    def finish_transcript(self, transcript: Transcript, **extra_fields: str) -> None:
        """Write any remaining output. `extra_fields` are added to the JSON object."""
        if self._format == "json":
            self._write(json.dumps(extra_fields | asdict(transcript), ensure_ascii=False) + "\n")
        else:
            self._write(self._pending_header)

    def _format_cue(self, span: Segment | Word, text: str) -> str:
        if self._format == "srt":
            text = _INSIDE_SRT_MARKUP.sub("\u2060", text)
            return f"{self._cue_count}\n{_format_time_range(span, ',')}\n{text}\n\n"
        if self._format == "vtt":
            return f"{_format_time_range(span, '.')}\n{html.escape(text, quote=False)}\n\n"
        return f"[{_format_time_range(span, '.')}] {text}\n" if isinstance(span, Word) else f"{text}\n"


def render(transcript: Transcript, format: str = "txt", **extra_fields: str) -> str:
    """Return `transcript` as the contents of a file in `format`. `extra_fields` are added to JSON output."""
    pieces: list[str] = []
    writer = TranscriptWriter(format, pieces.append)
    for segment in transcript.segments:
        writer.add_segment(segment)
    writer.finish_transcript(transcript, **extra_fields)
    return "".join(pieces)


def _format_time_range(span: Segment | Word, decimal_mark: str) -> str:
    start = round(span.start * 1000)
    end = max(round(span.end * 1000), start + 1)  # a cue must end after it starts
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"
        for ms in (start, end)
    )
