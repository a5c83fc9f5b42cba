import numpy as np
import pytest

from ov_frontend.audio.mel import compute_log_mel
from ov_frontend.formats.checkpoint.whisper import compute_mel_filters


def compute_reference_log_mel(samples, filters):
    padded = np.pad(samples.astype("f8"), 200, "reflect")
    window = np.sin(np.pi * np.arange(400) / 400) ** 2
    spectra = [np.fft.rfft(padded[offset : offset + 400] * window) for offset in range(0, len(samples) - 159, 160)]
    log_power = np.log10(np.maximum(filters @ np.abs(spectra).T ** 2, 1e-10))
    return (np.maximum(log_power, log_power.max() - 8) + 4) / 4


@pytest.mark.parametrize(
    ("n_mels", "length", "signal_slice"),
    [(80, 480000, slice(None)), (128, 480000, slice(20679, 40761)), (80, 1439, slice(None)), (80, 160, slice(0))],
)
def test_log_mel_matches_reference(n_mels, length, signal_slice):
    samples = np.zeros(length, "f4")
    filters = compute_mel_filters(n_mels)
    samples[signal_slice] = np.random.default_rng(0).normal(0, 0.1, length)[signal_slice]
    mel = compute_log_mel(samples, filters)
    assert (mel.dtype, mel.shape) == (np.float32, (n_mels, length // 160))
    np.testing.assert_allclose(mel, compute_reference_log_mel(samples, filters), atol=1e-4)


def test_input_shorter_than_hop_has_no_frames():
    assert compute_log_mel(np.ones(159, "f4"), compute_mel_filters(80)).shape == (80, 0)
