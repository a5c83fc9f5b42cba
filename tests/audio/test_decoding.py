import socket
import struct
import tracemalloc

import numpy as np
import pytest

from op_table.errors import FormatError, InputError
from ov_frontend.audio.decoding import read_audio
from tests.audio.recordings import generate_tone, write_media, write_wav


def decode_audio(*arguments):
    chunks = list(read_audio(*arguments).chunks)
    assert all(chunk.dtype == np.float32 and chunk.ndim == 1 for chunk in chunks)
    return np.concatenate(chunks)


def assert_contains_tone(samples):
    amplitudes = np.abs(np.fft.rfft(samples[8000:24000])) / 8000
    assert (amplitudes.argmax(), amplitudes.max()) == (440, pytest.approx(0.25, abs=0.02))


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout", "has_video"),
    [
        ("a.wav", "pcm_u8", 8000, "mono", False),
        ("a.wav", "pcm_s24le", 96000, "5.1", False),
        ("ein Ton 音.flac", "flac", 22050, "stereo", False),
        ("a.mp3", "mp3", 48000, "stereo", False),
        ("a.ogg", "libopus", 48000, "stereo", False),
        ("a.m4a", "aac", 44100, "mono", False),
        ("a.mp4", "aac", 48000, "stereo", True),
        ("a.mkv", "ac3", 48000, "stereo", True),
    ],
)
def test_common_formats_decode(tmp_path, caplog, name, codec, rate, layout, has_video):
    path = write_media(tmp_path / name, codec, rate, layout, has_video)
    samples = decode_audio(path)
    assert_contains_tone(samples)
    assert [len(samples) / 16000, read_audio(str(path)).duration] == pytest.approx([2, 2], abs=0.1)
    assert not caplog.text


@pytest.mark.parametrize("n_channels", [1, 2, 11])
def test_channels_are_averaged(tmp_path, n_channels):
    samples = np.zeros((32000, n_channels), "f4")
    samples[:, -1] = generate_tone(16000)
    for source in (write_wav(tmp_path / "a.wav", samples), samples, samples.T, (samples * 32768).astype("i2")):
        np.testing.assert_allclose(decode_audio(source), generate_tone(16000) / n_channels, atol=4e-5)


def test_array_is_resampled_without_aliasing():
    samples = generate_tone(44100).astype("f8") + generate_tone(44100, frequency=12000)
    assert read_audio(samples, 44100).duration == 2
    np.testing.assert_allclose(decode_audio(samples, 44100)[100:-100], generate_tone(16000)[100:-100], atol=1e-3)


def test_sample_rate_and_layout_can_change_mid_stream(tmp_path):
    parts = [
        write_media(tmp_path / "a.aac", "aac", *stream_format).read_bytes()
        for stream_format in [(44100,), (22050, "mono")]
    ]
    (tmp_path / "both.aac").write_bytes(b"".join(parts))
    samples = decode_audio(tmp_path / "both.aac")
    assert_contains_tone(samples)
    assert_contains_tone(samples[-32000:])


def test_non_utf8_tag_is_accepted(tmp_path):
    content = write_wav(tmp_path / "a.wav", generate_tone(16000)).read_bytes()
    tag = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9s\0"
    (tmp_path / "a.wav").write_bytes(content[:36] + tag + content[36:])
    assert_contains_tone(decode_audio(tmp_path / "a.wav"))


def test_peak_memory_is_independent_of_duration(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.zeros(8000 * 300, "f4"), 8000)
    tracemalloc.start()
    total_bytes = sum(chunk.nbytes for chunk in read_audio(path).chunks)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total_bytes == 4 * 16000 * 300 and peak_bytes < total_bytes / 10


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("a.wav", lambda path: path.touch(), "is empty"),
        ("a.wav", lambda path: write_wav(path, np.zeros(0)), "has no audio"),
        ("a.mp4", lambda path: write_media(path, None, has_video=True), "has no audio"),
        ("a.mp3", lambda path: path.write_text("<html>Not found</html>" * 99), "not an audio or video file"),
        ("a.m4a", lambda path: path.write_bytes(write_media(path, "aac").read_bytes()[:3000]), "corrupt"),
        ("a.wav", lambda path: write_media(path, "pcm_f32le", samples=np.full(999, np.nan, "f4")), "not finite"),
    ],
)
def test_invalid_file_raises_format_error(tmp_path, capfd, name, write_file, message):
    write_file(tmp_path / name)
    with pytest.raises(FormatError, match=message):
        decode_audio(tmp_path / name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "mp3"), ("a.flac", "flac")])
def test_truncated_file_decodes_partially_and_warns(tmp_path, caplog, name, codec):
    path = write_media(tmp_path / name, codec, samples=generate_tone(48000, 6))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_contains_tone(decode_audio(path))
    assert "truncated" in caplog.text


def test_missing_file_or_directory_raises_input_error(tmp_path):
    for path in (tmp_path / "missing.wav", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            read_audio(path)


def test_urls_and_playlist_entries_are_not_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        with pytest.raises(InputError, match="cannot read"):
            read_audio(url)
        write_media(tmp_path / "local.mp3", "mp3")
        for entry in (url, "local.mp3"):
            for name, text in {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{entry}\n#EXT-X-ENDLIST\n",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{entry}'\n",
            }.items():
                (tmp_path / name).write_text(text)
                with pytest.raises(FormatError):
                    decode_audio(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.array([0, np.nan])], "finite"),
        ([np.array([0, -np.inf], "f2")], "finite"),
        ([np.array([0, 1e300])], "finite"),
        ([np.zeros(0)], "array is empty"),
        ([np.zeros(9, "i4")], "int32"),
        ([np.zeros((1, 2, 9))], r"shape \(1, 2, 9\)"),
        ([np.zeros((80, 3000))], "channels"),
        ([[[0.0], [0.0, 0.0]]], "array of samples"),
        ([b"RIFF"], "not bytes"),
        ([np.zeros(9), 16], "sample_rate"),
        ([np.zeros(9), "16000"], "sample_rate"),
    ],
)
def test_invalid_array_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        read_audio(*arguments)
