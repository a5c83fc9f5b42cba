import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import ov_frontend
from ov_frontend.audio.decoding import read_audio
from ov_frontend.audio.transcript import Segment, Transcript
from ov_frontend.cli import dispatch_command
from tests.audio.recordings import generate_tone, write_wav
from tests.formats.whisper_checkpoints import write_whisper_checkpoint


class FakeSpeechModel:
    """A fake model whose transcript is the audio's duration."""

    def transcribe(self, audio, on_segment=lambda segment: None, **options):
        self.options = options
        seconds = sum(map(len, read_audio(audio).chunks)) // 16000
        segment = Segment(0, seconds, f" {seconds} 秒", ())
        on_segment(segment)
        self.stdout_during_transcription = sys.stdout.buffer.getvalue().decode()
        return Transcript(segment.text, "ja", [segment])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.bin").write_bytes(b"lmgg")
    Path("other").mkdir()
    for seconds, name in enumerate(["a.wav", "b.wav", "other/a.wav"], 1):
        write_wav(name, generate_tone(16000, seconds))
    fake_model = FakeSpeechModel()
    monkeypatch.setattr(ov_frontend, "load", lambda *arguments, **options: fake_model)
    return fake_model


def invoke_cli(*arguments):
    return CliRunner().invoke(dispatch_command, arguments)


def read_text_files(directory, pattern="*"):
    return {path.name: path.read_text("utf-8") for path in Path(directory).glob(pattern)}


def test_segments_are_printed_incrementally(model):
    result = invoke_cli("transcribe", "m.bin", "a.wav", "--format", "srt")
    assert result.exit_code == 0
    assert model.stdout_during_transcription == result.stdout == "1\n00:00:00,000 --> 00:00:01,000\n1 秒\n\n"


def test_output_identifies_each_input_file(model):
    assert invoke_cli("transcribe", "m.bin", "a.wav", "b.wav").stdout == "==> a.wav <==\n1 秒\n==> b.wav <==\n2 秒\n"
    lines = invoke_cli("transcribe", "m.bin", "a.wav", "b.wav", "--format", "json").stdout.splitlines()
    assert [(line["file"], line["text"]) for line in map(json.loads, lines)] == [("a.wav", " 1 秒"), ("b.wav", " 2 秒")]


def test_invalid_input_does_not_affect_other_transcripts(model):
    result = invoke_cli("transcribe", "m.bin", "missing.wav", "a.wav", "m.bin", "other", "b.wav", "-o", "new/out")
    assert (result.exit_code, read_text_files("new/out")) == (1, {"a.txt": "1 秒\n", "b.txt": "2 秒\n"})
    errors = result.stderr.splitlines()
    assert all(name in line for name, line in zip(["missing.wav", "m.bin", "other"], errors, strict=True))


def test_output_does_not_overwrite_input_or_other_transcript(model):
    audio_bytes = Path("b.wav").rename("a.txt").read_bytes()
    result = invoke_cli("transcribe", "m.bin", "a.wav", "other/a.wav", "a.txt", "-o", ".")
    assert result.stdout.split() == ["a-2.txt", "a-3.txt", "a-4.txt"]
    assert read_text_files(".", "a-*") == {"a-2.txt": "1 秒\n", "a-3.txt": "3 秒\n", "a-4.txt": "2 秒\n"}
    assert Path("a.txt").read_bytes() == audio_bytes


def test_whisper_cpp_flags(model):
    flags = ["-l", "de", "-tr", "--prompt", "Hi", "-bs", "3", "-t", "1", "-nf", "-nt", "-osrt", "-oj"]
    assert invoke_cli("transcribe", "m.bin", "other/a.wav", *flags).exit_code == 0
    assert {path.name for path in Path("other").iterdir()} == {"a.wav", "a.srt", "a.json"}
    expected = {"language": "de", "translate": True, "initial_prompt": "Hi", "beam_size": 3, "temperature": 0}
    assert model.options == expected | {"timestamps": False, "word_timestamps": False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transcribe", "text.gguf", "a.wav"], "it is a text model"),
        (["transcribe", "a.wav", "m.bin"], "it is an audio or video file"),
        (["transcribe", "m.bin", "a.wav", "--format", "srt", "--format", "vtt"], "one format"),
        (["transcribe", "m.bin", "a.wav", "-o", "b.wav"], "cannot write b.wav"),
    ],
)
def test_fatal_errors_abort_command(model, arguments, message):
    Path("text.gguf").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ov_frontend.Error, match=message):
        raise invoke_cli(*arguments).exception


def test_missing_audio_is_reported_before_model_is_resolved(model):
    result = invoke_cli("transcribe", "missing.bin", "missing.wav")
    assert (result.exit_code, result.stderr.startswith("error: cannot read missing.wav")) == (1, True)


def test_run_rejects_whisper_model(tmp_path):
    write_whisper_checkpoint(tmp_path / "c")
    assert "use `ov-frontend transcribe`" in str(invoke_cli("run", str(tmp_path / "c"), "hi").exception)


def test_unexpanded_glob_pattern_is_expanded(model):
    assert (
        invoke_cli("transcribe", "m.bin", "[ab].wa?").stdout
        == invoke_cli("transcribe", "m.bin", "a.wav", "b.wav").stdout
        != ""
    )


def test_help_does_not_import_slow_modules():
    command = [sys.executable, "-X", "importtime", "-m", "ov_frontend", "transcribe", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--word-timestamps" in process.stdout
    assert not {"numpy", "openvino", "av"} & set(process.stderr.split())


def test_real_model_transcribes_sample(peers):
    clip = peers / "whisper-src/whisper.cpp/samples/jfk.mp3"
    result = invoke_cli("transcribe", str(peers / "models/ggml-tiny.bin"), str(clip), "--format", "vtt")
    assert result.stdout.startswith("WEBVTT\n\n00:00:00.") and "what your country can do for you" in result.stdout
