"""Real Whisper models, compared with whisper.cpp."""

import re
import subprocess

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.audio.decoding import read_audio
from tests.speech.tiny_models import create_noise


def require_path(path):
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


def split_words(text):
    return re.findall(r"\w+", re.sub(r"\[.*?\]", "", text.lower()))


@pytest.fixture(scope="module")
def clip(peers):
    return require_path(peers / "whisper-src/whisper.cpp/samples/jfk.wav")


@pytest.fixture(scope="module")
def samples(clip):
    return np.concatenate(list(read_audio(clip).chunks))


@pytest.fixture(scope="module")
def base(peers):
    return ovf.load(require_path(peers / "models/ggml-base.bin"))


@pytest.mark.parametrize("name", ["tiny", "base", "base-q5_0"])
def test_words_match_whisper_cpp(peers, clip, name):
    path = require_path(peers / f"models/ggml-{name}.bin")
    model = ovf.load(path)
    for audio in (clip, clip.with_suffix(".mp3")):
        command = [require_path(peers / "whisper/bin/whisper-cli"), "-m", path, "-f", audio]
        command += ["-bs", "1", "-bo", "1", "-t", "2"]
        expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        transcript = model.transcribe(audio)
        assert (split_words(transcript.text), transcript.language) == (split_words(expected), "en")


@pytest.mark.parametrize("options", [{"beam_size": 5}, {"timestamps": False}, {"initial_prompt": "An address."}])
def test_decoding_options_do_not_change_words(base, clip, options):
    assert split_words(base.transcribe(clip, **options).text) == split_words(base.transcribe(clip).text)


@pytest.mark.parametrize("amplitude", [0, 0.001, 0.2])
def test_silence_and_noise_yield_no_text(base, amplitude):
    assert base.transcribe(create_noise(30) * amplitude).text == ""


@pytest.mark.parametrize("lead_seconds", [20, 25, 28, 29.5])
def test_speech_across_window_boundary_is_transcribed_once(base, samples, lead_seconds):
    transcript = base.transcribe(np.concatenate([create_noise(lead_seconds) / 100, samples, create_noise(40) / 100]))
    assert split_words(transcript.text) == split_words(base.transcribe(samples).text)
    assert lead_seconds - 1 < transcript.segments[0].start < lead_seconds + 0.5


def test_word_start_times_match_onsets(base, clip):
    timed_words = [word for segment in base.transcribe(clip, word_timestamps=True).segments for word in segment.words]
    starts = [timed_words[index].start for index in (0, 5, 7, 14)]  # each follows a pause, so its onset is measurable
    np.testing.assert_allclose(starts, [0.3, 3.3, 5.4, 8.2], atol=0.15)
