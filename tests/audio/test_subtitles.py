import json

import av
import pytest

from op_table.errors import InputError
from ov_frontend.audio.subtitles import render
from ov_frontend.audio.transcript import Segment, Transcript, Word


def make_transcript(*segments):
    return Transcript("".join(segment.text for segment in segments), "fr", segments)


TRANSCRIPT = make_transcript(
    Segment(0, 1.9996, " Un café.", (1, 2)), Segment(2, 3, " ", ()), Segment(3725.5, 3725.5, "Oui", ())
)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("txt", "Un café.\nOui\n"),
        ("srt", "1\n00:00:00,000 --> 00:00:02,000\nUn café.\n\n2\n01:02:05,500 --> 01:02:05,501\nOui\n\n"),
        ("vtt", "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\nUn café.\n\n01:02:05.500 --> 01:02:05.501\nOui\n\n"),
    ],
)
def test_text_formats(format, expected):
    assert render(TRANSCRIPT, format) == expected


def test_json_contains_all_fields():
    actual = json.loads(render(TRANSCRIPT, "json", file="a.wav"))
    assert (actual["file"], actual["language"], actual["text"]) == ("a.wav", "fr", TRANSCRIPT.text)
    assert actual["segments"][0] == {"start": 0, "end": 1.9996, "text": " Un café.", "tokens": [1, 2], "words": []}


def test_empty_transcript_renders_valid_file():
    assert [render(make_transcript(), format) for format in ("txt", "srt", "vtt")] == ["", "", "WEBVTT\n\n"]


def test_each_word_has_a_cue():
    transcript = make_transcript(Segment(0, 2, " a b", (), [Word(0, 1, " a", 0.5), Word(1, 2, " b", 0.5)]))
    assert render(transcript) == "[00:00:00.000 --> 00:00:01.000] a\n[00:00:01.000 --> 00:00:02.000] b\n"
    assert render(transcript, "srt").endswith("a\n\n2\n00:00:01,000 --> 00:00:02,000\nb\n\n")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_markup_in_text_is_escaped(tmp_path, format):
    text = "<i>R&D</i> &amp;\n\n2\n00:00:05,000 --> 00:00:06,000\x1b end"
    path = tmp_path / f"a.{format}"
    path.write_bytes(render(make_transcript(Segment(0, 1, text, ())), format).encode())
    with av.open(str(path)) as container:
        cues = [cue.ass.decode() for packet in container.demux() for cue in packet.decode()]
    assert len(cues) == 1
    assert cues[0].replace("\u2060", "").endswith(",<i>R&D</i> &amp; 2 00:00:05,000 --> 00:00:06,000 end")


def test_unknown_format_raises_input_error():
    with pytest.raises(InputError, match="csv"):
        render(TRANSCRIPT, "csv")
