"""Runs a compiled llama.cpp graph directly on llama.cpp's memory."""

import numpy as np
import openvino as ov

from op_table.ggml.blocks import Array
from ov_frontend.llama_cpp.step_graph import N_ROWS, StepGraph
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.shape_buckets import round_cache_rows


class StepRequest(InferRequest):
    def __init__(self, compiled_model: ov.CompiledModel, compiler: Compiler) -> None:
        super().__init__(compiled_model)
        self._compiler = compiler
        self._bound_step: tuple[StepGraph, int] | None = None
        self._input_copies: list[tuple[Array, Array]] = []  # a contiguous input, and the strided memory to fill it from

    def run_step(self, step: StepGraph, n_cached: int) -> None:
        """`n_cached` includes the step's tokens. If the step fails, no cache has changed."""
        n_rows = round_cache_rows(n_cached)
        if self._bound_step != (step, n_rows):
            self._bind_inputs(step, n_rows)
        for state, value in step.fills:
            state[...] = value
        for copy, source in self._input_copies:
            copy[...] = source
        self.run_inference({})
        outputs = [tensor.data for tensor in self.ov_request.output_tensors]
        results = outputs[len(step.row_writes) :]
        self._compiler.check_finite(results[step.logits_index])
        for (cache, indices), rows in zip(step.row_writes, outputs, strict=False):
            cache[indices] = rows[0, 0]
        # The results are written last, since llama.cpp may allocate one over the indices.
        for destination, values in zip(step.destinations, results, strict=True):
            destination[...] = values.view(destination.dtype)

    def _bind_inputs(self, step: StepGraph, n_rows: int) -> None:
        self._input_copies = []
        for port_index, (leaf, memory) in enumerate(step.inputs.items()):
            if memory.size:
                array = memory[tuple(slice(n_rows if size == N_ROWS else size) for size in leaf.shape)]
                if not array.flags.c_contiguous:  # a mask, sliced to `n_rows` columns
                    self._input_copies.append((np.empty(array.shape, array.dtype), array))
                    array = self._input_copies[-1][0]
                tensor = ov.Tensor(array, ov.Shape(array.shape), getattr(ov.Type, leaf.type.name))
                self.ov_request.set_input_tensor(port_index, tensor)
        self._bound_step = step, n_rows
