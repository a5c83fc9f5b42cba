"""Decodes audio files, video files and sample arrays into a stream of mono 16 kHz samples."""

__lazy_modules__ = ["av"]  # it loads FFmpeg, which a language model does not need

import logging
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from numbers import Real
from pathlib import Path

import av
import numpy as np
from numpy.typing import ArrayLike, NDArray

from op_table.errors import FormatError, InputError, UnsupportedError
from ov_frontend.formats.reading import translate_read_errors

log = logging.getLogger(__name__)

SAMPLE_RATE = 16000
type Samples = NDArray[np.float32]

_CHUNK_SIZE = 1 << 15
_VALID_SAMPLE_RATES = range(1000, 1_000_001)
_MAX_CHANNELS = 64
_MAX_AMPLITUDE = 1e10  # far above full scale, and its square still fits a float32 spectrum
# FFmpeg receives an open file and no protocols, so a file name or a playlist cannot make it open another resource.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}


@dataclass(frozen=True)
class DecodedAudio:
    """`chunks` is a single-use iterator that decodes lazily. `duration` is the declared length in seconds, if any."""

    chunks: Iterator[Samples]
    duration: float | None


def read_audio(path_or_samples: str | os.PathLike[str] | ArrayLike, sample_rate: int = SAMPLE_RATE) -> DecodedAudio:
    """Return the audio of a file or an array. `sample_rate` applies only to an array."""
    if isinstance(path_or_samples, str | os.PathLike):
        # Path.expanduser raises on an unknown ~user.
        return _read_file(Path(os.path.expanduser(path_or_samples)))  # noqa: PTH111
    return _read_array(_to_sample_matrix(path_or_samples), sample_rate)


def _to_sample_matrix(audio: ArrayLike) -> NDArray[np.generic]:
    """Return `audio` with shape [time, channel]. Libraries differ in axis order, so the longer axis is time."""
    try:
        samples = np.asarray(audio)
    except (ValueError, TypeError) as error:
        raise InputError(f"audio must be a path or an array of samples: {error}") from error
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise InputError(
            "audio must be a path, or float or int16 samples in one or two dimensions, "
            f"not {type(audio).__name__} of {samples.dtype} and shape {samples.shape}"
        )
    if not samples.size:
        raise InputError("the audio array is empty")
    samples = samples.reshape(len(samples), -1)
    if min(samples.shape) > _MAX_CHANNELS:
        raise InputError(f"audio of shape {samples.shape} has more than {_MAX_CHANNELS} channels")
    return samples if len(samples) >= samples.shape[1] else samples.T


def _read_array(samples: NDArray[np.generic], rate: float) -> DecodedAudio:
    if not isinstance(rate, Real) or not _VALID_SAMPLE_RATES[0] <= rate <= _VALID_SAMPLE_RATES[-1]:
        raise InputError(
            f"sample_rate must be from {_VALID_SAMPLE_RATES[0]:,} to {_VALID_SAMPLE_RATES[-1]:,} Hz, not {rate!r}"
        )
    if not _is_finite(samples):
        raise InputError("audio samples must be finite, and approximately in the range -1 to 1")
    full_scale = 32768 if samples.dtype == np.int16 else 1
    chunks = (
        _downmix_to_mono(samples[offset : offset + _CHUNK_SIZE]) / full_scale
        for offset in range(0, len(samples), _CHUNK_SIZE)
    )
    if rate == SAMPLE_RATE:
        return DecodedAudio(chunks, len(samples) / rate)
    return DecodedAudio(_resample_frames(_make_frame(chunk, int(rate)) for chunk in chunks), len(samples) / rate)


def _make_frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def _read_file(path: Path) -> DecodedAudio:
    with ExitStack() as resources, _translate_ffmpeg_errors(path):
        file = resources.enter_context(path.open("rb"))
        if not file.peek(1):
            raise FormatError(f"{path} is empty")
        container = resources.enter_context(av.open(file, "r", container_options=_NO_PROTOCOLS))
        stream = container.streams.best("audio")
        if not container.streams.audio:
            raise FormatError(f"{path} has no audio")
        if not isinstance(stream, av.AudioStream) or not stream.codec_context:
            raise UnsupportedError(f"{path} has audio that is corrupt, or in a codec that FFmpeg cannot decode")
        stream_seconds = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None
        duration = stream_seconds or (container.duration or 0) / av.time_base or None
        frames = _decode_frames(path, container.demux(stream), stream_seconds)
        return DecodedAudio(_validate_chunks(path, _resample_frames(frames), resources.pop_all()), duration)


def _decode_frames(
    path: Path, packets: Iterable[av.Packet[av.AudioStream]], declared_seconds: float | None
) -> Iterator[av.AudioFrame]:
    """Yield the decodable frames. A corrupt packet only logs a warning, so that it does not fail a long recording."""
    decoded_seconds = 0.0
    has_corrupt_packet = False
    for frames, is_valid in _decode_packets(packets):
        has_corrupt_packet |= not is_valid
        for frame in frames:
            if frame.sample_rate not in _VALID_SAMPLE_RATES:
                raise FormatError(f"{path} is corrupt: its sample rate is {frame.sample_rate} Hz")
            decoded_seconds += frame.samples / frame.sample_rate
            yield frame
    if not decoded_seconds:
        raise FormatError(
            f"{path} is corrupt: no audio packet is decodable" if has_corrupt_packet else f"{path} has no audio"
        )
    # Some container formats declare only an estimated duration.
    if has_corrupt_packet or decoded_seconds < 0.9 * (declared_seconds or 0) - 0.5:
        log.warning("%s appears corrupt or truncated; using the %.1f s that were decoded", path, decoded_seconds)


def _decode_packets(packets: Iterable[av.Packet[av.AudioStream]]) -> Iterator[tuple[list[av.AudioFrame], bool]]:
    """Yield each packet's frames, and whether the packet is valid."""
    try:
        for packet in packets:
            try:
                yield packet.decode(), not packet.is_corrupt
            except av.FFmpegError:
                yield [], False
    except av.FFmpegError:  # the demuxer cannot continue
        yield [], False


def _resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
    # A broadcast can change its sample rate or layout mid-stream, but a resampler accepts only one input format.
    for _, frame_group in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=_CHUNK_SIZE)
        for frame in chain(frame_group, [None]):
            for resampled in resampler.resample(frame):
                yield _downmix_to_mono(resampled.to_ndarray().reshape(resampled.samples, -1))


def _validate_chunks(path: Path, chunks: Iterator[Samples], resources: ExitStack) -> Iterator[Samples]:
    with resources, _translate_ffmpeg_errors(path):
        for chunk in chunks:
            if not _is_finite(chunk):
                raise FormatError(f"{path} is corrupt: its samples are not finite")
            yield chunk


def _downmix_to_mono(samples: NDArray[np.generic]) -> Samples:
    with np.errstate(all="ignore"):  # non-finite samples are reported separately
        return samples.T.astype(np.float32, order="C").mean(axis=0)


def _is_finite(samples: NDArray[np.generic]) -> bool:
    return float(samples.min()) > -_MAX_AMPLITUDE and float(samples.max()) < _MAX_AMPLITUDE


@contextmanager
def _translate_ffmpeg_errors(path: Path) -> Generator[None]:
    with translate_read_errors(path):
        try:
            yield
        except av.FFmpegError as error:
            raise FormatError(f"{path} is corrupt, or is not an audio or video file: {error.strerror}") from error
