"""A sliding window over a stream of audio samples."""

from collections.abc import Iterator

import numpy as np

from ov_frontend.audio.decoding import SAMPLE_RATE, Samples
from ov_frontend.audio.vocabulary import FRAME_SECONDS

_SAMPLES_PER_FRAME = round(FRAME_SECONDS * SAMPLE_RATE)
_SILENCE_AMPLITUDE = 1e-4  # about three steps of 16-bit audio
_PAUSE_LOUDNESS_RATIO = 0.07  # relative to the loudest frame in the range
_MIN_PAUSE_FRAMES = 15  # a shorter pause can occur inside a word


class AudioWindow:
    """Buffers only about one window of samples, regardless of the stream's length. Positions are in encoder frames."""

    def __init__(self, chunks: Iterator[Samples], n_frames: int) -> None:
        self._chunks = chunks
        self._n_samples = n_frames * _SAMPLES_PER_FRAME
        self._buffer = np.zeros(0, np.float32)
        self.start = 0
        self.advance_frames(0)

    def advance_frames(self, n_frames: int) -> None:
        self.start += n_frames
        parts = [self._buffer[n_frames * _SAMPLES_PER_FRAME :]]
        n_buffered = len(parts[0])
        while n_buffered <= self._n_samples and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            n_buffered += len(chunk)
        self._buffer = np.concatenate(parts)

    @property
    def n_frames(self) -> int:
        """The number of frames in the window that contain audio."""
        return min(len(self._buffer), self._n_samples) // _SAMPLES_PER_FRAME

    @property
    def is_last(self) -> bool:
        return len(self._buffer) <= self._n_samples

    @property
    def is_silent(self) -> bool:
        return bool(np.ptp(self._buffer[: self._n_samples]) < 2 * _SILENCE_AMPLITUDE)

    def get_samples(self) -> Samples:
        """Return the window's samples, zero-padded after the end of the stream."""
        return np.pad(self._buffer[: self._n_samples], (0, max(self._n_samples - len(self._buffer), 0)))

    def find_voiced_ranges(self, start: int, end: int) -> list[tuple[int, int]]:
        """Split the frames from `start` to `end` at pauses, and return at least one range."""
        if start == end:
            return [(start, end)]
        loudness = (
            self._buffer[start * _SAMPLES_PER_FRAME : end * _SAMPLES_PER_FRAME].reshape(-1, _SAMPLES_PER_FRAME).std(1)
        )
        voiced_frames = start + np.flatnonzero(loudness >= _PAUSE_LOUDNESS_RATIO * loudness.max())
        runs = np.split(voiced_frames, np.flatnonzero(np.diff(voiced_frames) > _MIN_PAUSE_FRAMES) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]

    def frame_to_seconds(self, frame: int) -> float:
        """Return the time of this window's `frame`, in seconds from the start of the stream."""
        return round((self.start + frame) * FRAME_SECONDS, 2)
