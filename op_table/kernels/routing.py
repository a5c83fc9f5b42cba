"""Sorts the slots of a matmul by expert, and groups them into batches.

A slot is one row of the output. A batch is a run of sorted slots that use the same matrix. A dense matmul is the case
in which every id is 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from op_table.kernels.activations import RECORD_BYTES
from op_table.kernels.codegen import I32, I64, FunctionBuilder, IRValue
from op_table.kernels.floats import emit_row_loop, fill_floats
from op_table.kernels.frame import OPERAND_DTYPE, Frame, start_frame_function

BATCH_TOKENS = 48  # their quantized activations stay in the L2 cache, and every tile size divides it

MATMUL_OPERAND_NAMES = ("output", "input", "expert_id")
_ADDRESS_NAMES = ("function", "route_slots", "weights")
_SIZE_NAMES = ("matrix_count", "panel_count", "block_count", "row_count", "chunk_count", "slots_per_token")
MATMUL_STAGE_DTYPE = np.dtype(
    [(name, "i8") for name in (*_ADDRESS_NAMES, *_SIZE_NAMES)]
    + [(name, OPERAND_DTYPE) for name in MATMUL_OPERAND_NAMES]
)
SLOT_DTYPE = np.dtype([("input", "i8"), ("output", "i8")])  # the addresses of its rows
BATCH_DTYPE = np.dtype([("matrix_index", "i8"), ("start", "i8"), ("end", "i8")])

_HEADER_BYTES = 16  # the numbers of routed slots and of batches


class Routing:
    """The scratch space of a matmul: a header, a counter for each matrix, the slots, the batches, the activations."""

    def __init__(self, builder: FunctionBuilder, frame: Frame) -> None:
        self._builder = builder
        self.stage = builder.load_fields(frame.stage, MATMUL_STAGE_DTYPE)
        self.slot_count = builder.mul(frame.token_count, self.stage.slots_per_token)
        self._header = frame.scratch
        self._slots = self.locate_counter(self.stage.matrix_count)
        self._batches = self.locate_slot(self.slot_count)
        self._records = self.locate_batch(self.slot_count)

    def load_routed_count(self) -> IRValue:
        """Return the number of slots whose id is not negative."""
        return self._builder.load_value(I64, self._header)

    def load_batch_count(self) -> IRValue:
        return self._builder.load_value(I64, self._header, 8)

    def store_counts(self, routed_count: IRValue, batch_count: IRValue) -> None:
        self._builder.store_words(self._header, routed_count, batch_count)

    def locate_counter(self, matrix_index: IRValue) -> IRValue:
        return self._builder.index_array(self._builder.compute_address(self._header, _HEADER_BYTES), matrix_index, 8)

    def locate_slot(self, sorted_index: IRValue) -> IRValue:
        return self._builder.index_array(self._slots, sorted_index, SLOT_DTYPE.itemsize)

    def locate_batch(self, index: IRValue) -> IRValue:
        return self._builder.index_array(self._batches, index, BATCH_DTYPE.itemsize)

    def locate_records(self, sorted_index: IRValue) -> IRValue:
        return self._builder.index_array(self._records, sorted_index, self.stage.chunk_count, RECORD_BYTES)


def count_scratch_bytes(matrix_count: int, slot_count: int, chunk_count: int) -> int:
    slot_bytes = SLOT_DTYPE.itemsize + BATCH_DTYPE.itemsize + chunk_count * RECORD_BYTES
    return _HEADER_BYTES + 8 * matrix_count + slot_count * slot_bytes


def build_router(module: ir.Module, name: str) -> None:
    """Build `name(frame)`, a counting sort. A negative id gives zeros, and one that is too large the last expert."""
    builder, frame = start_frame_function(module, name)
    routing = Routing(builder, frame)
    stage = routing.stage

    @contextmanager
    def iterate_routed_slots() -> Iterator[tuple[IRValue, IRValue, IRValue]]:
        """Yield the counter of each slot's expert, and the addresses of its input and output."""
        with builder.emit_loop(0, frame.token_count) as token, builder.emit_loop(0, stage.slots_per_token) as row:
            output, input_row, id_address = (
                frame.locate_row(frame.stage, MATMUL_STAGE_DTYPE, name, token, row) for name in MATMUL_OPERAND_NAMES
            )
            expert_id = builder.sext(builder.load_value(I32, id_address), I64)
            with builder.if_else(builder.icmp_signed("<", expert_id, I64(0))) as (unused, routed):
                with unused:
                    zeros = fill_floats(builder, 0)
                    emit_row_loop(builder, stage.row_count, lambda lanes: lanes.store_floats(output, zeros))
                with routed:
                    matrix_index = builder.select_min(expert_id, builder.sub(stage.matrix_count, I64(1)))
                    yield routing.locate_counter(matrix_index), input_row, output

    with builder.emit_loop(0, stage.matrix_count) as matrix_index:
        builder.store_value(I64(0), routing.locate_counter(matrix_index))
    with iterate_routed_slots() as (counter, _, _):
        builder.increment_counter(counter)

    routed_count, batch_count = (builder.create_variable(I64(0)) for _ in range(2))
    with builder.emit_loop(0, stage.matrix_count) as matrix_index:
        counter = routing.locate_counter(matrix_index)
        start = builder.increment_counter(routed_count, builder.load_value(I64, counter))
        end = builder.load(routed_count)
        builder.store_value(start, counter)
        with builder.emit_loop(start, end, BATCH_TOKENS) as first:
            batch = routing.locate_batch(builder.increment_counter(batch_count))
            builder.store_words(
                batch, matrix_index, first, builder.select_min(builder.add(first, I64(BATCH_TOKENS)), end)
            )
    routing.store_counts(builder.load(routed_count), builder.load(batch_count))

    with iterate_routed_slots() as (counter, input_row, output):
        builder.store_words(routing.locate_slot(builder.increment_counter(counter)), input_row, output)
    builder.ret_void()
