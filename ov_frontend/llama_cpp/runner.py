"""The decoder runner whose graphs llama.cpp builds. It compiles one model for each graph structure."""

import logging
import weakref
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from op_table.errors import UnsupportedError
from op_table.ggml.blocks import Array
from op_table.ggml.types import get_type
from ov_frontend.llama_cpp import structs
from ov_frontend.llama_cpp.caches import LlamaCppKVCache, LlamaCppRecurrentCache, SequenceContext, SequenceContexts
from ov_frontend.llama_cpp.llama import LlamaCppContext, LlamaCppModel
from ov_frontend.llama_cpp.row_attention import apply_row_attention
from ov_frontend.llama_cpp.step_graph import StepGraph
from ov_frontend.llama_cpp.step_request import StepRequest
from ov_frontend.runtime.backend.compiler import UNPINNED, Compiler
from ov_frontend.runtime.backend.memory_budget import count_weight_bytes
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.backend.precision import select_llama_cpp_properties
from ov_frontend.runtime.backend.shape_buckets import (
    MAX_LLAMA_CPP_LENGTH,
    TokenLimits,
    list_llama_cpp_lengths,
    split_into_lengths,
)
from ov_frontend.runtime.backend.weight_cache import load_constants
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.cache.manager import CacheManager
from ov_frontend.runtime.runners.base import DecoderRunner, RunnerInfo
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput, StepOutput
from ov_frontend.translate.support import check_support

log = logging.getLogger(__name__)

_MAX_COMPILED_MODELS = 12


class _LastStep(NamedTuple):
    uid: int  # llama.cpp keeps it while it reuses one graph unchanged
    graph: StepGraph
    request: weakref.ref[StepRequest]  # the model cache may evict it


class LlamaCppRunner(DecoderRunner):
    def __init__(self, model: LlamaCppModel, compiler: Compiler, limits: TokenLimits) -> None:
        self._name = model.path.name
        self._n_context = limits.context
        cache_type = get_type(compiler.device.target.cache_type)
        self._contexts = SequenceContexts(
            lambda: SequenceContext(
                LlamaCppContext(model, limits.context, MAX_LLAMA_CPP_LENGTH, cache_type), limits.context
            )
        )
        warm_up_state = SequenceState()
        layout = self._contexts[warm_up_state].cache_layout
        graph = layout.live_graph.graph
        check_support(graph)
        compiler = compiler.select_matmuls(graph)
        weight_bytes = count_weight_bytes(graph, compiler.device.target.instruction_set)
        is_recurrent = bool(layout.states)
        recurrent = LlamaCppRecurrentCache(self._contexts, layout) if is_recurrent else None
        super().__init__(
            compiler,
            RunnerInfo(model.n_vocab, weight_bytes.total, supports_batching=False, is_recurrent=is_recurrent),
            CacheManager(LlamaCppKVCache(self._contexts, layout), recurrent),
            ModelCache[Hashable, StepRequest](weight_bytes.constants, _MAX_COMPILED_MODELS),
        )
        self._cache_names = {cache.name for cache in layout.live_graph.written_states}
        self._lengths = list_llama_cpp_lengths(limits.chunk, is_recurrent)
        self._properties = UNPINNED | select_llama_cpp_properties(compiler.device, graph, is_recurrent)
        self._weight_data = {address: leaf.data for leaf, address in layout.live_graph.weights.items()}
        self._converter = compiler.create_converter(load_constants(graph, compiler))
        self._last_steps = weakref.WeakKeyDictionary[SequenceState, _LastStep]()
        self.run(StepInput([ScheduledSequence(warm_up_state, [0], 1)]))  # so that an unsupported model fails at load

    def _execute_step(self, step: StepInput) -> StepOutput:
        step.check_token_ids_only("a graph from llama.cpp")
        (sequence,) = step.sequences
        recurrent = self.cache.recurrent
        n_tokens = len(sequence.token_ids)
        max_padding = 0 if recurrent else self._n_context - len(sequence.state.token_ids) - n_tokens
        lengths = list(split_into_lengths(n_tokens, self._lengths, max_padding))
        saved_state = recurrent.read_state(sequence.state) if recurrent and len(lengths) > 1 else None
        try:
            logits = np.concatenate(list(self._decode_batches(sequence, lengths)))
        except BaseException:
            if recurrent and saved_state is not None:
                recurrent.write_state(sequence.state, saved_state)
            raise
        return StepOutput(logits[len(logits) - sequence.n_logits :])

    def _decode_batches(self, sequence: ScheduledSequence, lengths: list[int]) -> Iterator[Array]:
        state = sequence.state
        context = self._contexts[state].context
        context.sync_cache_metadata(state.token_ids)
        start = 0
        for length in lengths:
            token_ids = list(sequence.token_ids[start : start + length])
            logits_indices = list(range(length)) if sequence.n_logits > 1 else [len(token_ids) - 1]
            padded = token_ids + token_ids[-1:] * (length - len(token_ids))
            compute_graph = partial(self._compute_graph, state, len(state.token_ids) + start, length)
            yield context.decode_tokens(padded, logits_indices, compute_graph)[: len(token_ids)].copy()
            start += length

    def _compute_graph(self, state: SequenceState, n_past: int, n_tokens: int, graph_address: int) -> None:
        uid = structs.GgmlGraph.from_address(graph_address).uid
        last = self._last_steps.get(state)
        if uid and last and last.uid == uid and (request := last.request()):
            step = last.graph
        else:
            step = StepGraph(self._contexts[state].context.read_graph(graph_address))
            if unknown := {cache.name for cache in step.states} - self._cache_names:
                raise UnsupportedError(f"{self._name} writes to {min(unknown)} in only some of its steps")
            request = self.models.get_request(step.compute_key(), lambda _: self._compile_request(step))
            self._last_steps[state] = _LastStep(uid, step, weakref.ref(request))
        row_ranges = {(indices[0], indices[-1]) for _, indices in step.row_writes}
        if (step.has_dynamic_rows or not self.info.is_recurrent) and row_ranges - {(n_past, n_past + n_tokens - 1)}:
            raise UnsupportedError(f"llama.cpp does not cache the tokens of {self._name} in order")
        request.run_step(step, n_past + n_tokens)

    def _compile_request(self, step: StepGraph) -> StepRequest:
        for leaf, address in step.weights.items():  # the converter finds a constant by the identity of its data
            leaf.data = self._weight_data.setdefault(address, leaf.data)
        log.info("compilation %d, of a graph of %d nodes", self.models.compilation_count + 1, len(step.graph.nodes))
        model = self._converter.convert_graph(apply_row_attention(step.graph) if step.has_dynamic_rows else step.graph)
        return StepRequest(self._compiler.compile_model(model, self._properties), self._compiler)
