"""Runs Whisper's encoder and decoder for the beam search, which reorders its hypotheses in each step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from ov_frontend.models.architectures.whisper import (
    CAUSAL_MASK,
    CROSS_KEYS,
    CROSS_QUERIES,
    ENCODER_HIDDEN_STATES,
    INPUT_FEATURES,
    INPUT_IDS,
    LOGITS,
    POSITION_IDS,
    Whisper,
    format_cross_cache_name,
)
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device_weights import DeviceWeights
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.kernel_request import KernelRequest
from ov_frontend.runtime.backend.precision import plan_whisper_precision, should_use_whisper_kernels
from ov_frontend.runtime.backend.shape_buckets import bind_whisper_decoder_shapes, split_into_lengths

type _Caches = dict[str, ov.Tensor]


class _DecoderOutput(NamedTuple):
    logits: Array  # of each sequence's last token
    queries: Array  # the first sequence's cross-attention queries, for alignment


class WhisperRunner(ABC):
    """Implements the search's `Network` protocol."""

    def __init__(self, whisper: Whisper, compiler: Compiler) -> None:
        self.n_frames = whisper.n_frames
        self.n_context = whisper.n_context
        self.compiled_models: dict[str, ov.CompiledModel] = {}
        self._compiler = compiler
        self._device = compiler.device
        self._alignment_layers = whisper.alignment_layers
        self._n_past = 0
        self._converter = compiler.create_converter()
        self._weights = DeviceWeights(compiler)
        self._encoder = self._compile_part("encoder", whisper.encoder)
        self._cross = self._compile_part("cross", whisper.cross_kv)
        self._alignment = self._compile_part("alignment", whisper.alignment)
        self._cross.bind_tensor(ENCODER_HIDDEN_STATES, self._encoder.get_tensor(ENCODER_HIDDEN_STATES))
        names = [port.any_name for port in self._cross.compiled_model.outputs]
        self._cross_attention_cache = {name: self._cross.get_tensor(name) for name in names}

    def encode_audio(self, mel: Array) -> None:
        with self._device.translate_errors("run"):
            self._encoder.run_inference({INPUT_FEATURES: mel})
            self._cross.run_inference({})

    def reset_cache(self) -> None:
        self._n_past = 0

    def decode_tokens(self, tokens: Sequence[Sequence[int]], parents: Sequence[int]) -> Array:
        logits = self._extend_sequences(tokens, parents).logits
        self._compiler.check_finite(logits)
        return logits

    def compute_cross_attention(self, tokens: Sequence[int]) -> Iterator[Array]:
        self.reset_cache()
        queries = self._extend_sequences([tokens], [0]).queries
        if self._alignment.compiled_model.input(CROSS_QUERIES).partial_shape.is_static:
            queries = np.pad(queries, [(0, self.n_context - len(tokens)), (0, 0)])
        layers = self._alignment_layers
        for layer, layer_queries in zip(layers, np.hsplit(queries, len(layers)), strict=True):
            with self._device.translate_errors("run"):
                self._alignment.bind_tensor(
                    CROSS_KEYS, self._cross_attention_cache[format_cross_cache_name(layer, "key")]
                )
                self._alignment.run_inference({CROSS_QUERIES: layer_queries})
            yield self._alignment.ov_request.get_output_tensor().data[0, :, : len(tokens)].copy()

    def _extend_sequences(self, tokens: Sequence[Sequence[int]], parents: Sequence[int]) -> _DecoderOutput:
        with self._device.translate_errors("run"):
            output = self._run_decoder(np.array(tokens), parents)
        self._n_past += len(tokens[0])
        return output

    @abstractmethod
    def _run_decoder(self, tokens: Array, parents: Sequence[int]) -> _DecoderOutput:
        """Append each row of `tokens` to the sequence whose index is in `parents`."""

    def _compile_part(self, name: str, graph: Graph) -> InferRequest:
        part = name.partition(".")[0]
        graph, properties = plan_whisper_precision(self._device, graph, part)
        if should_use_whisper_kernels(self._device, graph, part):
            request: InferRequest = KernelRequest(graph, self._compiler, properties)
        else:
            model = self._converter.convert_graph(self._compiler.scale_activations(graph))
            request = self._weights.create_request(model, properties)
        self.compiled_models[name] = request.compiled_model
        return request

    def _compile_decoder(self, name: str, graph: Graph) -> InferRequest:
        request = self._compile_part(name, graph)
        for port, tensor in self._cross_attention_cache.items():
            request.bind_tensor(port, tensor)
        return request


class DynamicWhisperRunner(WhisperRunner):
    """The self-attention caches are OpenVINO state, which the plugin appends to in place."""

    def __init__(self, whisper: Whisper, compiler: Compiler) -> None:
        super().__init__(whisper, compiler)
        self._decoder = self._compile_decoder("decoder", whisper.decoder)
        self._converter.constants.clear()
        # With dynamic shapes, the plugin repacks the weights in the first run.
        for tensor in self._cross_attention_cache.values():
            tensor.data[...] = 0
        self._extend_sequences([[0]], [0])
        self.reset_cache()

    def _run_decoder(self, tokens: Array, parents: Sequence[int]) -> _DecoderOutput:
        if self._n_past == 0:
            self._decoder.ov_request.reset_state()
        inputs = _create_decoder_inputs(tokens, self._n_past, self._n_past + tokens.shape[1])
        self._decoder.run_inference(inputs | {"beam_idx": parents})
        return _copy_output(self._decoder)


class StaticWhisperRunner(WhisperRunner):
    """Every shape is static. A step writes new cache tensors, so that several beams can share their parent's."""

    def __init__(self, whisper: Whisper, compiler: Compiler) -> None:
        super().__init__(whisper, compiler)
        graphs = bind_whisper_decoder_shapes(whisper)
        self._decoders = {length: self._compile_decoder(f"decoder.{length}", graph) for length, graph in graphs.items()}
        self._converter.constants.clear()
        names = [leaf.name for leaf in whisper.decoder.leaves if leaf.cache]
        self._empty_caches = {name: self._allocate_like(self._decoders[1].get_tensor(name)) for name in names}
        for tensor in self._empty_caches.values():
            tensor.data[...] = 0
        self._caches = [self._empty_caches]

    def _run_decoder(self, tokens: Array, parents: Sequence[int]) -> _DecoderOutput:
        previous = self._caches if self._n_past else [self._empty_caches]
        results = [self._extend_beam(row, previous[parent]) for row, parent in zip(tokens, parents, strict=True)]
        self._caches = [caches for _, caches in results]
        return _DecoderOutput(np.concatenate([output.logits for output, _ in results]), results[0][0].queries)

    def _extend_beam(self, tokens: Array, caches: _Caches) -> tuple[_DecoderOutput, _Caches]:
        start = 0
        outputs = []
        for length in split_into_lengths(len(tokens), list(self._decoders)):
            request = self._decoders[length]
            n_past = self._n_past + start
            for name, tensor in caches.items():
                request.bind_tensor(name, tensor)
                request.bind_tensor(f"{name}.out", self._allocate_like(tensor))
            inputs = _create_decoder_inputs(tokens[None, start : start + length], n_past, self.n_context)
            request.run_inference(inputs | {"n_past": n_past})
            caches = {name: request.get_tensor(f"{name}.out") for name in caches}
            outputs.append(_copy_output(request))
            start += length
        return _DecoderOutput(outputs[-1].logits, np.concatenate([output.queries for output in outputs])), caches

    def _allocate_like(self, tensor: ov.Tensor) -> ov.Tensor:
        return self._device.allocate_tensor(tensor.element_type, tensor.shape)


def _create_decoder_inputs(tokens: Array, n_past: int, n_kv: int) -> dict[str, ArrayLike]:
    positions = np.arange(n_past, n_past + tokens.shape[1])
    return {
        INPUT_IDS: tokens,
        POSITION_IDS: positions,
        CAUSAL_MASK: np.where(np.arange(n_kv) <= positions[:, None], 0, -np.inf),
    }


def _copy_output(decoder: InferRequest) -> _DecoderOutput:
    return _DecoderOutput(decoder[LOGITS][0, :, 0].copy(), decoder[CROSS_QUERIES][0, 0].copy())
