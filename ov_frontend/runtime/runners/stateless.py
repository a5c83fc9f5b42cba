"""The decoder runner whose caches are model inputs: for an NPU, a GPU, and attention that cannot be paged."""

import logging

import numpy as np

from ov_frontend.models.inputs import DEFAULT_VARIANT, FINAL_HIDDEN_STATES, DecoderVariant
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.cache.contiguous import ContiguousKVCache
from ov_frontend.runtime.cache.manager import CacheManager
from ov_frontend.runtime.cache.recurrent import SlotCache
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.step import StepInput, StepOutput
from ov_frontend.runtime.runners.step_models import StepModels
from ov_frontend.translate.signatures.stateless import StepShape

log = logging.getLogger(__name__)

type _ModelKey = tuple[StepShape | None, DecoderVariant]  # the shape is None for a dynamic model


class StatelessRunner(DecoderRunner):
    """A static device has one request for each shape bucket. Others have one dynamic model."""

    def __init__(self, step_models: StepModels, compiler: Compiler) -> None:
        layout = step_models.layout
        self._step_models = step_models
        self._uses_buckets = layout.uses_buckets
        self._kv = ContiguousKVCache(layout.kv_row_shapes, layout.kv_type, compiler.device)
        self._slots = SlotCache(layout.state_sizes, compiler.device) if layout.state_sizes else None
        cache = CacheManager(self._kv, self._slots)
        super().__init__(compiler, layout.info, cache, ModelCache[_ModelKey](layout.copied_bytes))
        self._compile_initial_shapes()

    def _execute_step(self, step: StepInput) -> StepOutput:
        (sequence,) = step.sequences
        state = sequence.state
        n_tokens = len(sequence.token_ids)
        shape = self._step_models.select_shape(n_tokens, len(state.token_ids), sequence.n_logits)
        request = self._get_request(shape, step.variant)
        self._kv.bind_sequence(request, state, shape.n_rows)
        if self._slots:
            self._slots.bind_sequences(request, [state])
        inputs = shape.create_inputs(
            sequence.token_ids, sequence.get_positions(), len(state.token_ids), is_static=self._uses_buckets
        )
        request.run_inference(inputs | step.create_embedding_inputs(shape.n_tokens))
        logits = request["logits"][0]
        if not np.isfinite(logits).all() and (larger_scale := self._step_models.increase_activation_scale()):
            log.warning("f16 overflow in the logits; recompiling with activation_scale=%d", larger_scale)
            self.models.clear_models()
            self._compile_initial_shapes()
            return self._execute_step(step)
        self._compiler.check_finite(logits)  # even if no logits are requested, since the cache would be corrupt
        for name in self._kv.row_shapes:
            self._kv.append_rows(name, state, request[f"{name}.out"][0].swapaxes(0, 1)[:n_tokens])
        first_row = len(logits) - sequence.n_logits
        output = StepOutput(logits[first_row:].copy())
        if step.returns_hidden_states:
            output.hidden_states = request[FINAL_HIDDEN_STATES][0, first_row:].copy()
        if self._slots:
            self._slots.swap_buffers()
        return output

    def _compile_initial_shapes(self) -> None:
        shapes = self._step_models.list_initial_shapes()
        with create_progress_bar("Compiling shapes", len(shapes), unit="shape") as bar:
            for shape in shapes:
                self._get_request(shape, DEFAULT_VARIANT)
                bar.update()

    def _get_request(self, shape: StepShape, variant: DecoderVariant) -> InferRequest:
        partly_static_shape = shape._replace(n_rows=0) if self._uses_buckets else None
        static_shape = shape if self._compiler.device.static else partly_static_shape
        return self.models.get_request((static_shape, variant), lambda key: self._step_models.compile_request(*key))
