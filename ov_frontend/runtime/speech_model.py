"""A loaded Whisper model."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any, NoReturn

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from op_table.errors import InputError
from op_table.ggml.graph import Graph
from ov_frontend.audio.decoding import SAMPLE_RATE, read_audio
from ov_frontend.audio.transcript import Segment, Transcript
from ov_frontend.audio.transcription import Transcriber, TranscriptionOptions
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.audio.windows import AudioWindow
from ov_frontend.model_file import ModelFile
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.memory_budget import check_weights_fit, count_weight_bytes
from ov_frontend.runtime.backend.precision import get_compute_type
from ov_frontend.runtime.model import Model
from ov_frontend.runtime.runners.whisper import DynamicWhisperRunner, StaticWhisperRunner, WhisperRunner
from ov_frontend.runtime.validation import check_number

_MAX_BEAM_SIZE = 64


class SpeechModel(Model):
    """Created by `load`. docs/transcription.md describes it."""

    def __init__(self, model_file: ModelFile, compiler: Compiler) -> None:
        super().__init__(model_file, compiler.device)
        self._vocabulary = self._add_resource(partial(WhisperVocabulary, model_file.contents))
        self._mel_filters = np.array(model_file.contents.metadata["whisper.mel_filters"])
        self._runner = self._add_resource(partial(_create_runner, model_file, compiler))

    @property
    def runner(self) -> WhisperRunner:
        """The encoder and the decoder, without the search."""
        return self._runner.get_value()

    @property
    def compiled(self) -> dict[str, ov.CompiledModel]:
        return self.runner.compiled_models

    @property
    def languages(self) -> list[str]:
        vocabulary = self._vocabulary.get_value()
        return list(vocabulary.language_ids) if vocabulary.is_multilingual else ["en"]

    def transcribe(
        self,
        audio: str | PathLike[str] | ArrayLike,
        language: str | None = None,
        *,
        translate: bool = False,
        initial_prompt: str | None = None,
        timestamps: bool = True,
        word_timestamps: bool = False,
        beam_size: int = 1,
        temperature: float | Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1),
        no_speech_threshold: float = 0.6,
        carry_context: bool = True,
        seed: int = 0,
        sample_rate: int = SAMPLE_RATE,
        on_segment: Callable[[Segment], object] | None = None,
    ) -> Transcript:
        """Transcribe an audio or video file, or an array of samples at `sample_rate`.

        Without `language`, it is detected from the first speech. `translate` gives English text.
        `initial_prompt` is context for the first window, such as names with their correct spelling.
        Without `timestamps`, each window of 30 seconds is one segment.
        Each `temperature` is tried in order while a window's text is improbable or repetitive; beams are used at 0.
        A window is skipped if its no-speech probability is above `no_speech_threshold` and its text is improbable, or
        if that probability is more than halfway from the threshold to 1. A threshold of 1 skips only silent windows.
        With `carry_context`, each window is prompted with the preceding text.
        `on_segment` is called with each segment as soon as it is decoded.
        """
        vocabulary = self._vocabulary.get_value()
        temperatures = list(temperature) if isinstance(temperature, list | tuple | np.ndarray) else [temperature]
        for value in temperatures or [temperature]:
            check_number("temperature", value, 0, 100, integer=False)
        check_number("beam_size", beam_size, 1, _MAX_BEAM_SIZE)
        check_number("no_speech_threshold", no_speech_threshold, 0, 1, integer=False)
        check_number("seed", seed, 0)
        if not isinstance(initial_prompt, str | None):
            raise InputError(f"initial_prompt must be text, not {type(initial_prompt).__name__}")
        code = None if language in (None, "auto") else vocabulary.get_language_code(str(language))
        options = TranscriptionOptions(
            code, translate, initial_prompt or "", timestamps, word_timestamps, beam_size,
            np.array(temperatures).tolist(), no_speech_threshold, carry_context, seed,
        )  # fmt: skip

        decoded_audio = read_audio(audio, sample_rate)
        total_seconds = round(decoded_audio.duration) if decoded_audio.duration else None
        segments: list[Segment] = []
        with self._runner.lock, create_progress_bar("Transcribing", total_seconds, unit="s") as bar:
            transcription = Transcriber(self.runner, vocabulary, self._mel_filters, options)
            window = AudioWindow(decoded_audio.chunks, self.runner.n_frames)
            for window_segments in transcription.transcribe_windows(window):
                for segment in window_segments:
                    segments.append(segment)
                    if on_segment:
                        on_segment(segment)
                bar.update(round(window.frame_to_seconds(0)) - bar.n)
        text = vocabulary.decode_text(token for segment in segments for token in segment.tokens)
        return Transcript(text.strip(), transcription.language, segments)

    def _reject_call(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path} is a speech model: it can transcribe, but not generate, chat or embed")

    generate = chat = stream = generate_many = sequence = embed = rerank = _reject_call
    tokenize = detokenize = tokenize_chat = _reject_call

    def compute_perplexity(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path.name} is a speech model; perplexity needs a decoder-only model")

    measure_perplexity = compute_perplexity

    def __repr__(self) -> str:
        return f"SpeechModel({self.path.name!r})"


def _create_runner(model_file: ModelFile, compiler: Compiler) -> WhisperRunner:
    device = compiler.device
    whisper = Whisper(model_file.contents, device.static, get_compute_type(device))
    nodes = [node for graph in whisper.submodels.values() for node in graph.nodes]
    check_weights_fit(count_weight_bytes(Graph(nodes, [])), model_file.path.name)
    return (StaticWhisperRunner if device.static else DynamicWhisperRunner)(whisper, compiler)
