"""The CPU's decoder runner. With paged attention, one step extends any number of sequences."""

from collections.abc import Mapping
from enum import Enum, auto
from itertools import accumulate, chain

from numpy.typing import ArrayLike

from op_table.errors import DeviceError
from op_table.kernels.kv_pools import KVPools
from ov_frontend.models.inputs import (
    ALL_HIDDEN_STATES,
    DEFAULT_VARIANT,
    FINAL_HIDDEN_STATES,
    INPUT_IDS,
    LOGITS_INDICES,
    POSITION_IDS,
    SEQUENCE_INDICES,
    DecoderVariant,
)
from ov_frontend.passes.fusion.scans import replace_scans
from ov_frontend.passes.paged_attention import CACHE_ROWS, can_replace_attention, replace_attention
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.memory_budget import can_copy_constants, should_compile_decode_model
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.cache.hidden_states import HiddenStateCache
from ov_frontend.runtime.cache.manager import CacheManager
from ov_frontend.runtime.cache.paged import PagedKVCache
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.prepared_decoder import PreparedDecoder
from ov_frontend.runtime.runners.step import StepInput, StepOutput
from ov_frontend.translate.signatures.kernel_decode import create_kernel_decode_model
from ov_frontend.translate.signatures.paged import page_attention, reshape_to_one_sequence
from ov_frontend.translate.signatures.stateful import create_stateful_model

_MAX_VERIFIED_TOKENS = 32  # the attention kernel reads the cache for each token, where the plugin shares the reads


class _StepType(Enum):
    GENERAL = auto()
    DECODE = auto()  # one token of one sequence, with static shapes
    # Tokens that are independent except through the KV cache, so no scan needs a Loop: a batch, or draft tokens.
    BATCHED_DECODE = auto()


type _ModelKey = tuple[_StepType, DecoderVariant]


class PagedRunner(DecoderRunner):
    """Each compiled model has a copy of the weights, so only the two that every reply needs are compiled at once."""

    def __init__(self, decoders: Mapping[DecoderVariant, PreparedDecoder], compiler: Compiler) -> None:
        decoder = decoders[DEFAULT_VARIANT]
        self._decoders = decoders
        self._has_decode_model = should_compile_decode_model(decoder.graph, decoder.weight_bytes)
        self._kv = PagedKVCache()
        self._slots = decoder.create_slot_cache()
        cache = CacheManager(self._kv, self._slots, HiddenStateCache() if decoder.draft_head else None)
        super().__init__(compiler, decoder.describe_runner(supports_batching=True), cache, ModelCache())
        self._cache_names: list[str] = []
        self._kernel_pools: KVPools | None = None
        if decoder.draft_head:
            self.draft_head = _DraftHeadRunner({DEFAULT_VARIANT: decoder.draft_head}, compiler)
        self._compile_initial_models(decoder)

    def _compile_initial_models(self, decoder: PreparedDecoder) -> None:
        self.models.get_request((_StepType.GENERAL, DEFAULT_VARIANT), self._compile_request)
        if self._compiler.fuses_kernels and can_replace_attention(decoder.graph, decoder.masks):
            self._kernel_pools = self._kv.create_kernel_pools(self._cache_names)
        if self._has_decode_model:
            self.models.get_request((_StepType.DECODE, DEFAULT_VARIANT), self._compile_request)

    def _execute_step(self, step: StepInput) -> StepOutput:
        step_type, variant = self._select_model(step)
        request = self.models.get_request((step_type, variant), self._compile_request)
        if self._slots:
            self._slots.bind_sequences(request, [sequence.state for sequence in step.sequences])
        request.run_inference(self._create_inputs(step, self._uses_attention_kernel(step_type)))
        n_logits = sum(sequence.n_logits for sequence in step.sequences)
        output = StepOutput(request["logits"][0, :n_logits].copy())
        self._compiler.check_finite(output.logits)
        if step.returns_hidden_states:
            output.hidden_states = request[FINAL_HIDDEN_STATES][0, :n_logits].copy()
        if self.cache.hidden_states:
            rows = request[ALL_HIDDEN_STATES][0]
            for sequence in step.sequences:
                self.cache.hidden_states.append_rows(sequence.state, rows[: len(sequence.token_ids)])
                rows = rows[len(sequence.token_ids) :]
        if self._slots:
            self._slots.swap_buffers()
        return output

    def _select_model(self, step: StepInput) -> _ModelKey:
        return self._classify_step(step), step.variant

    def _classify_step(self, step: StepInput) -> _StepType:
        """A prefill is always GENERAL, so that its logits do not depend on how it is split into steps."""
        lengths = [len(sequence.token_ids) for sequence in step.sequences]
        if not self._has_decode_model:
            return _StepType.GENERAL
        if lengths == [1]:
            return _StepType.DECODE
        if self._slots:
            is_decode = max(lengths) == 1
        else:
            is_verified = all(len(sequence.token_ids) <= max(sequence.n_logits, 1) for sequence in step.sequences)
            is_decode = bool(self._kernel_pools) and is_verified and max(lengths) <= _MAX_VERIFIED_TOKENS
        return _StepType.BATCHED_DECODE if is_decode else _StepType.GENERAL

    def _uses_attention_kernel(self, step_type: _StepType) -> bool:
        return step_type is not _StepType.GENERAL and self._kernel_pools is not None

    def _compile_request(self, key: _ModelKey) -> InferRequest:
        step_type, variant = key
        decoder = self._decoders[variant]
        compiler = self._compiler
        graph = decoder.graph if step_type is _StepType.GENERAL else decoder.graph.bind(n_tokens=1)
        state_slots = self._slots.kernel_slots if self._slots else None
        converter = compiler.create_converter(decoder.converter.constants, self._kernel_pools, state_slots)
        if compiler.fuses_kernels:
            graph = replace_scans(graph, SEQUENCE_INDICES)
        if self._uses_attention_kernel(step_type):
            graph = compiler.fuse_kernels(replace_attention(graph, decoder.masks))
            if step_type is _StepType.DECODE:
                graph = graph.bind(**dict.fromkeys(graph.symbols, 1))
            model = create_kernel_decode_model(converter, graph)
            return InferRequest(compiler.compile_model(model, decoder.properties))
        model = create_stateful_model(converter, compiler.fuse_kernels(graph), decoder.masks)
        if decoder.masks:
            with compiler.device.translate_errors("page the attention of"):
                self._cache_names = page_attention(model, decoder.masks)
        if step_type is _StepType.DECODE:
            reshape_to_one_sequence(model)
        request = InferRequest(compiler.compile_model(model, decoder.properties))
        self._kv.attach_request(request)
        return request

    def _create_inputs(self, step: StepInput, uses_attention_kernel: bool) -> dict[str, ArrayLike]:
        token_ids, positions, logits_indices, past_lengths, lengths = (list[int]() for _ in range(5))
        block_tables = []
        for sequence in step.sequences:
            past_lengths.append(n_past := len(sequence.state.token_ids))
            lengths.append(length := n_past + len(sequence.token_ids))
            self._kv.reserve_rows(sequence.state, length)
            block_tables.append(self._kv.get_block_table(sequence.state))
            token_ids += sequence.token_ids
            positions += sequence.get_positions()
            logits_indices += range(len(token_ids) - sequence.n_logits, len(token_ids))
        inputs: dict[str, ArrayLike] = {
            INPUT_IDS: token_ids,
            POSITION_IDS: positions,
            LOGITS_INDICES: logits_indices or [0],
            **step.create_embedding_inputs(len(token_ids)),
        }
        block_indices = [*chain.from_iterable(block_tables)]
        table_starts = [0, *accumulate(map(len, block_tables))]
        if uses_attention_kernel:
            self._kv.select_kernel_blocks(block_indices)
            spans = zip(past_lengths, lengths, table_starts, strict=False)
            return inputs | {CACHE_ROWS: [(i, start) for n_past, length, start in spans for i in range(n_past, length)]}
        return inputs | {
            "past_lens": past_lengths,
            "subsequence_begins": [0, *accumulate(len(sequence.token_ids) for sequence in step.sequences)],
            "block_indices": block_indices,
            "block_indices_begins": table_starts,
            "max_context_len": max(lengths),
        }


class _DraftHeadRunner(PagedRunner):
    """It has one compiled model, compiled on first use, since that may copy the output matrix."""

    def _compile_initial_models(self, decoder: PreparedDecoder) -> None:
        pass

    def _select_model(self, step: StepInput) -> _ModelKey:
        return _StepType.GENERAL, DEFAULT_VARIANT

    def _compile_request(self, key: _ModelKey) -> InferRequest:
        if not can_copy_constants(byte_count := self._decoders[DEFAULT_VARIANT].weight_bytes.constants):
            raise DeviceError(f"its {byte_count / 1e9:.1f} GB of weights exceed half of the free memory")
        return super()._compile_request(key)
