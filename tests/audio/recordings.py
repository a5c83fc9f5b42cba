"""Writes audio and video files for tests."""

import wave

import av
import numpy as np


def generate_tone(rate, seconds=2.0, frequency=440):
    return (0.25 * np.sin(2 * np.pi * frequency * np.arange(round(rate * seconds)) / rate)).astype("f4")


def write_wav(path, samples, rate=16000):
    """Write a 16-bit WAV file. `samples` has shape [time] or [time, channel]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32768).astype("<i2").tobytes())
    return path


def write_media(path, codec, rate=48000, layout="stereo", has_video=False, samples=None):
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16) if has_video else None
        audio = container.add_stream(codec, rate, layout=layout) if codec else None
        if video:
            container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        if audio:
            channels = np.tile(
                generate_tone(rate) if samples is None else samples, (av.AudioLayout(layout).nb_channels, 1)
            )
            frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            frame.sample_rate = rate
            frame.pts = 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
    return path
