"""Encodes a program's steps as the records that the machine code reads. Every size is validated here."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from op_table.ggml.blocks import Array
from op_table.kernels.attention import ATTENTION_STAGE_DTYPE, build_attention_stage, count_attention_scratch_bytes
from op_table.kernels.floats import LANE_COUNT
from op_table.kernels.frame import SCRATCH_OFFSET, build_stage_loop
from op_table.kernels.kv_pools import KVPools
from op_table.kernels.machine_code import MachineCode
from op_table.kernels.matrix import KernelMatrix
from op_table.kernels.program import ATTENTION, MATMUL, SCANS, AttentionShape, Operand, Program, ScanShape, Space, Step
from op_table.kernels.router_functions import ROUTER_FUNCTIONS, build_router_function
from op_table.kernels.routing import MATMUL_STAGE_DTYPE, build_router, count_scratch_bytes
from op_table.kernels.row_functions import ROW_FUNCTIONS, SCALAR_SUFFIX, build_row_function
from op_table.kernels.row_stage import (
    MAX_PARAMETER_COUNT,
    ROW_OPERAND_NAMES,
    ROW_STAGE_DTYPE,
    ROW_STEP_DTYPE,
    build_row_stage,
)
from op_table.kernels.scans import build_scan_stage, get_operand_widths, get_scan_stage_dtype
from op_table.kernels.threads import load_thread_library
from op_table.kernels.weight_formats import CHUNK_COLUMNS

# The order of the table of addresses, after its first entry.
BUFFER_ORDER = Space.WORKSPACE, Space.INPUT, Space.OUTPUT, Space.PREVIOUS_STATE, Space.STATE

_ZERO = np.zeros(1, "i4")

type _EncodedOperand = tuple[int, int, int, int]


class _Stage(NamedTuple):
    address: int
    scratch_bytes: int = 0


class Stages:
    """The stages of `program`, for calls of at most `block_tokens` tokens. It owns everything that they point to."""

    def __init__(
        self,
        program: Program,
        matrices: Sequence[KernelMatrix],
        constants: Sequence[Array],
        kv_pools: KVPools | None,
        state_widths: Sequence[int],
        block_tokens: int,
    ) -> None:
        self._matrices = matrices
        self._constants = [np.ascontiguousarray(constant, "f4") for constant in constants]
        self._kv_pools = kv_pools
        self._block_tokens = block_tokens
        self._code = _load_code(_build_common_code)
        self._referenced: list[object] = []
        self._widths: dict[Space, Sequence[int]] = {
            Space.CONSTANT: [constant.size for constant in self._constants],
            Space.WORKSPACE: [program.workspace_width],
            Space.INPUT: program.input_widths,
            Space.OUTPUT: program.output_widths,
            Space.PREVIOUS_STATE: state_widths,
            Space.STATE: state_widths,
        }
        buffer_counts = (len(self._widths[space]) for space in BUFFER_ORDER)
        self._first_buffers = dict(zip(BUFFER_ORDER, accumulate(buffer_counts, initial=1), strict=False))

        encoders = {MATMUL: self._encode_matmul, ATTENTION: self._encode_attention}
        encoders |= dict.fromkeys(SCANS, self._encode_scan)
        stages: list[_Stage] = []
        for encode_step, group in groupby(program.steps, lambda step: encoders.get(step.function)):
            steps = [*group]
            stages += map(encode_step, steps) if encode_step else [self._encode_row_stage(steps)]
        self.address = self._store_record([len(stages), *(stage.address for stage in stages)], "i8")
        self.function_address = self._code.get_address("run_stages")
        self.frame_bytes = SCRATCH_OFFSET + max(stage.scratch_bytes for stage in stages)

    def _encode_matmul(self, step: Step) -> _Stage:
        matrix = self._matrices[step.matrix_index]
        matrix_count, row_count, column_count = matrix.shape
        output, input_rows, *ids = step.operands
        record = (
            matrix.kernel.address,
            self._code.get_address("route_slots"),
            matrix.data.ctypes.data,
            *matrix.shape.get_packed_shape(matrix.kernel.format),
            row_count,
            column_count // CHUNK_COLUMNS,
            step.row_count,
            self._encode_operand(output, step.row_count, row_count),
            self._encode_operand(input_rows, step.row_count, column_count),
            self._encode_operand(ids[0], step.row_count, 1) if ids else (0, _ZERO.ctypes.data, 0, 0),
        )
        slot_count = self._block_tokens * step.row_count
        scratch_bytes = count_scratch_bytes(matrix_count, slot_count, column_count // CHUNK_COLUMNS)
        return _Stage(self._store_record(record, MATMUL_STAGE_DTYPE), scratch_bytes)

    def _encode_attention(self, step: Step) -> _Stage:
        assert isinstance(step.shape, AttentionShape) and self._kv_pools
        head_count, kv_head_count, key_size, value_size = shape = step.shape
        layer, window, scale = step.parameters
        cached_shapes = [(kv_head_count, key_size), (kv_head_count, value_size)]
        if layer < 0 or self._kv_pools.row_shapes[2 * int(layer) :][:2] != cached_shapes:
            raise ValueError(f"the KV cache of layer {layer} does not have the rows of {shape}")
        if head_count % kv_head_count or key_size % LANE_COUNT or value_size % LANE_COUNT or window < 0:
            raise ValueError(f"the attention kernel does not support {shape} with a window of {window}")
        row_shapes = (head_count, value_size), (head_count, key_size), *cached_shapes, (1, 2), (head_count, 1)
        operands = (
            self._encode_operand(operand, *rows) for operand, rows in zip(step.operands, row_shapes, strict=True)
        )
        self._referenced.append(code := _load_code(build_attention_stage, ATTENTION, shape))
        record = (
            code.get_address(ATTENTION),
            self._kv_pools.record.ctypes.data,
            layer,
            window or 1 << 32,
            scale,
            *operands,
        )
        scratch_bytes = count_attention_scratch_bytes(shape, self._block_tokens)
        return _Stage(self._store_record(record, ATTENTION_STAGE_DTYPE), scratch_bytes)

    def _encode_scan(self, step: Step) -> _Stage:
        assert isinstance(step.shape, ScanShape)
        (state_index,) = step.parameters
        states = (Operand(space, int(state_index)) for space in (Space.PREVIOUS_STATE, Space.STATE))
        widths = get_operand_widths(step.function, step.shape).values()
        operands = (
            self._encode_operand(operand, 1, width)
            for operand, width in zip((*step.operands, *states), widths, strict=True)
        )
        self._referenced.append(code := _load_code(build_scan_stage, step.function, step.shape))
        dtype = get_scan_stage_dtype(step.function, step.shape)
        return _Stage(self._store_record((code.get_address(step.function), *operands), dtype))

    def _encode_row_stage(self, steps: list[Step]) -> _Stage:
        records = self._store_record([*map(self._encode_row_step, steps)], ROW_STEP_DTYPE)
        element_count = sum(step.row_count * step.length for step in steps)
        stage = self._code.get_address("compute_rows"), records, len(steps), element_count
        return _Stage(self._store_record(stage, ROW_STAGE_DTYPE))

    def _encode_row_step(self, step: Step) -> tuple[Any, ...]:
        if router_function := ROUTER_FUNCTIONS.get(step.function):
            lengths = router_function.get_lengths(step.length, int(np.float32(step.parameters[0])))
        else:
            input_count = ROW_FUNCTIONS[step.function.removesuffix(SCALAR_SUFFIX)].input_count
            lengths = [step.length] * input_count + [1 if step.function.endswith(SCALAR_SUFFIX) else step.length]
        operands = [
            self._encode_operand(operand, step.row_count, length)
            for operand, length in zip(step.operands, lengths, strict=True)
        ]
        operands += operands[-1:] * (len(ROW_OPERAND_NAMES) - len(operands))
        parameters = (*step.parameters, *[0] * (MAX_PARAMETER_COUNT - len(step.parameters)))
        code = _load_code(build_router_function if router_function else build_row_function, step.function)
        self._referenced.append(code)
        return code.get_address(step.function), step.row_count, step.length, parameters, *operands

    def _encode_operand(self, operand: Operand, row_count: int, length: int) -> _EncodedOperand:
        space, index, offset, row_stride = operand
        width = self._widths[space][index]
        if min(index, offset, row_stride) < 0 or offset + (row_count - 1) * row_stride + length > width:
            raise ValueError(f"{row_count} rows of {length} elements at {operand} exceed its width, {width}")
        if space is Space.CONSTANT:
            return 0, self._constants[index].ctypes.data + 4 * offset, 0, 4 * row_stride
        return self._first_buffers[space] + index, 4 * offset, 4 * width, 4 * row_stride

    def _store_record(self, values: Any, dtype: Any) -> int:
        self._referenced.append(record := np.array(values, dtype))
        return record.ctypes.data


@cache
def _load_code(build_module: Callable[..., None], *arguments: Hashable) -> MachineCode:
    load_thread_library()
    return MachineCode(build_module, *arguments)


def _build_common_code(module: ir.Module) -> None:
    build_stage_loop(module, "run_stages")
    build_router(module, "route_slots")
    build_row_stage(module, "compute_rows")
