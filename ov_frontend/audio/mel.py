"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

HOP_LENGTH = 160  # in samples
FFT_LENGTH = 400  # in samples
_HANN_WINDOW = np.hanning(FFT_LENGTH + 1)[:-1].astype(np.float32)
_FRAMES_PER_BLOCK = 128  # small enough for the temporaries to fit in the CPU cache
# BLAS runs a matmul of this size on one thread. Otherwise its workers would spin-wait and slow the next inference.
_FRAMES_PER_MATMUL = 8


def compute_log_mel(samples: NDArray[np.float32], filters: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the encoder's input for one window of 16 kHz `samples`, with shape [n_mels, len(samples) // 160]."""
    n_frames = len(samples) // HOP_LENGTH
    n_mels, n_frequencies = filters.shape
    if not n_frames:
        return np.zeros((n_mels, 0), np.float32)
    padded = np.pad(samples.astype(np.float32, copy=False), FFT_LENGTH // 2, "reflect")
    padded = np.pad(padded, (0, -n_frames % _FRAMES_PER_MATMUL * HOP_LENGTH))
    frames = sliding_window_view(padded, FFT_LENGTH)[::HOP_LENGTH]
    # NumPy computes the FFT in float32 only if `norm` is set, so `weights` cancels that normalization.
    weights = np.ascontiguousarray(filters.T * FFT_LENGTH, np.float32)
    mel = np.zeros((n_frames + -n_frames % _FRAMES_PER_MATMUL, n_mels), np.float32)
    for start in range(0, n_frames, _FRAMES_PER_BLOCK):
        end = min(start + _FRAMES_PER_BLOCK, len(mel))
        if padded[start * HOP_LENGTH : end * HOP_LENGTH + FFT_LENGTH].any():  # a short clip's window is mostly zeros
            spectrum = np.fft.rfft(frames[start:end] * _HANN_WINDOW, norm="ortho")
            power = spectrum.real**2 + spectrum.imag**2
            mel[start:end] = (power.reshape(-1, _FRAMES_PER_MATMUL, n_frequencies) @ weights).reshape(-1, n_mels)
    log_power = np.log10(np.maximum(mel[:n_frames], 1e-10))
    return np.ascontiguousarray((np.maximum(log_power, log_power.max() - 8).T + 4) / 4)
