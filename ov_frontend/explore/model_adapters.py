"""One adapter per model type. Each provides the model's graphs and a short run that is split into stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from op_table.errors import InputError
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from ov_frontend import loading, models
from ov_frontend.audio.decoding import SAMPLE_RATE, read_audio
from ov_frontend.audio.mel import compute_log_mel
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.audio.windows import AudioWindow
from ov_frontend.explore.probe import ProbedCompiler
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.model_file import ModelFile
from ov_frontend.models.architectures.t5 import T5
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.models.builder import Decoder
from ov_frontend.models.encoder import CLASSIFIER_LOGITS, HIDDEN_STATES, SENTENCE_EMBEDDING, Encoder
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.graph import compile_graph, run_graph
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from ov_frontend.runtime.validation import validate_token_ids
from ov_frontend.text.tokenizer import Tokenizer

# Each stage returns its outputs, and continues from the state that the previous stages left.
type Stages = dict[str, Callable[[], list[Array]]]

_DEFAULT_PROMPT = (
    "The river rises in the hills to the north and flows past three old towns on its way to the sea. "
    "In 1850 it carried more barges than any other, and the largest of those towns is still known for its"
)
_N_PROMPT_TOKENS = 40  # more than a block of the paged cache
_N_SPEECH_TOKENS = 16  # one call of the static decoder


class ModelAdapter(ABC):
    description: str
    outputs_logits = False
    weight_copies = 2  # in memory: the model's constants and the plugin's copy

    @property
    @abstractmethod
    def graphs(self) -> dict[str, Graph]:
        """The graphs before any pass, by part name. Building them reads no weight."""

    @abstractmethod
    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        """Load the model and return its stages. With a probe, each stage calls a compiled model at most once."""

    def compile_models(self, compiler: Compiler) -> None:
        self.create_stages(compiler, None)

    def create_compiler(self, device: Device) -> Compiler:
        return Compiler(device)

    def check_vocabulary(self) -> None:  # noqa: B027 (a graph has none)
        """Raise if the model's tokenizer is unsupported or corrupt."""


@dataclass
class GraphAdapter(ModelAdapter):
    graph: Graph
    description = "graph"

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"graph": self.graph}

    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        if not isinstance(prompt, dict | None):
            raise InputError(f"prompt for a graph must be a dict of arrays by input name, not {type(prompt).__name__}")
        return {"run": lambda: run_graph(self.graph, compiler, prompt or {})}

    def compile_models(self, compiler: Compiler) -> None:
        compile_graph(self.graph, compiler)


@dataclass
class ModelFileAdapter(ModelAdapter):
    model_file: ModelFile
    context: int | None = None

    @property
    def file(self) -> GGUFFile:
        return self.model_file.contents

    def create_compiler(self, device: Device) -> Compiler:
        return loading.create_compiler(self.model_file, device)

    def check_vocabulary(self) -> None:
        Tokenizer(self.file)

    def _load_model(self, compiler: Compiler, chunk: int | None = None) -> Any:
        return loading.load_model(self.model_file, compiler, loading.LoadOptions(self.context, chunk))

    def tokenize_prompt(self, prompt: Any, n_vocab: int) -> list[int]:
        """Return the validated token ids of `prompt`, or of a default prompt if it is None."""
        tokenizer = Tokenizer(self.file)
        context = self.context or Hyperparameters(self.file).get_size("context_length")
        if prompt is None:
            try:
                prompt = tokenizer.tokenize(_DEFAULT_PROMPT)
            except InputError:  # the file has no vocabulary
                prompt = np.random.default_rng(0).integers(n_vocab, size=_N_PROMPT_TOKENS).tolist()
            prompt = prompt[: min(_N_PROMPT_TOKENS, context)]
        token_ids = tokenizer.tokenize(prompt, parse_special=True) if isinstance(prompt, str) else prompt
        return validate_token_ids(token_ids, n_vocab, context)


class DecoderAdapter(ModelFileAdapter):
    description = "language model"
    outputs_logits = True
    weight_copies = 1  # the constants are memory-mapped from the disk cache

    @cached_property
    def decoder(self) -> Decoder:
        return models.build_decoder(self.file, context=self.context)

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"decoder": self.decoder.graph}

    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        token_ids = self.tokenize_prompt(prompt, self.decoder.n_vocab)
        # A probe stores every node's value, so use a single chunk with minimal padding.
        chunk = len(token_ids) // 16 * 16 + 16 if isinstance(compiler, ProbedCompiler) else None
        sequence = self._load_model(compiler, chunk).sequence()
        if all_tokens or len(token_ids) == 1:
            return {"prompt": lambda: [sequence.extend(token_ids, "all")]}
        return {"prompt": lambda: [sequence.extend(token_ids[:-1])], "step": lambda: [sequence.extend(token_ids[-1:])]}


class EncoderAdapter(ModelFileAdapter):
    description = "text encoder"

    @cached_property
    def encoder(self) -> Encoder:
        return models.build_encoder(self.file, self.context)

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        output_name = next(
            name for name in (CLASSIFIER_LOGITS, SENTENCE_EMBEDDING, HIDDEN_STATES) if name in self.encoder.outputs
        )
        return {"encoder": self.encoder.build_graph(output_name)}

    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        if CLASSIFIER_LOGITS in self.encoder.outputs:
            text = _DEFAULT_PROMPT if prompt is None else prompt
            query, document = prompt if isinstance(prompt, tuple) else ("Where does it flow?", text)
            reranker = self._load_model(compiler)
            return {"prompt": lambda: [reranker.rerank(query, [document], truncate=prompt is None)]}
        token_ids = self.tokenize_prompt(prompt, self.encoder.n_vocab)
        model = self._load_model(compiler)
        return {"prompt": lambda: [model.embed([token_ids])]}


class T5Adapter(ModelFileAdapter):
    description = "encoder and decoder"
    outputs_logits = True

    @cached_property
    def t5(self) -> T5:
        return T5(self.file, self.context)

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"encoder": self.t5.cross_kv, "decoder": self.t5.decoder}

    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        token_ids = self.tokenize_prompt(prompt, self.t5.encoder.n_vocab)
        runner = self._load_model(compiler).runner
        state = SequenceState()
        runner.encode_prompt(state, [0])  # so that a step can run alone

        def encode_prompt() -> list[Array]:
            runner.encode_prompt(state, token_ids)
            return []

        def decode_token(token_id: int) -> list[Array]:
            return [runner.run(StepInput([ScheduledSequence(state, [token_id], 1)])).logits]

        stages = {"prompt": encode_prompt, "first step": lambda: decode_token(self.t5.decoder_start_token_id)}
        return stages if all_tokens else stages | {"step": lambda: decode_token(token_ids[0])}


class WhisperAdapter(ModelFileAdapter):
    description = "speech model"
    outputs_logits = True

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        return Whisper(self.file).submodels

    def check_vocabulary(self) -> None:
        WhisperVocabulary(self.file)

    def create_stages(self, compiler: Compiler, prompt: Any, all_tokens: bool = False) -> Stages:
        chunks = _synthesize_audio() if prompt is None else read_audio(prompt).chunks
        samples = AudioWindow(chunks, self.file.get_metadata("whisper.n_audio_ctx", int)).get_samples()
        mel = compute_log_mel(samples, self.file.metadata["whisper.mel_filters"])
        vocabulary = WhisperVocabulary(self.file)
        prefix = [vocabulary.start_id, *vocabulary.build_task_tokens("en", translate=False, timestamps=False)]
        runner = self._load_model(compiler).runner

        def encode_audio() -> list[Array]:
            runner.encode_audio(mel)
            return []

        if all_tokens:
            return {"sound": encode_audio, "prompt": lambda: [runner.decode_tokens([prefix], [0])]}
        n_tokens = _N_SPEECH_TOKENS if runner.n_context > _N_SPEECH_TOKENS else 1
        *prompt_ids, step_id = [*prefix, *vocabulary.encode_text(" " + _DEFAULT_PROMPT), *range(n_tokens)][
            : n_tokens + 1
        ]
        return {
            "sound": encode_audio,
            "prompt": lambda: [runner.decode_tokens([prompt_ids], [0])],
            "step": lambda: [runner.decode_tokens([[step_id]], [0])],
        }


def _synthesize_audio() -> Iterator[Array]:
    """Yield five seconds of a modulated harmonic tone with noise, so that no audio file is needed."""
    time = np.arange(5 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * (130 * time + 4 * np.sin(3 * time))
    tone = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.sin(7 * time) ** 2
    yield (0.1 * tone + 0.003 * np.random.default_rng(0).standard_normal(len(time))).astype("f4")
