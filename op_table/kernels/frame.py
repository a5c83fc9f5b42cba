"""The interface between Python and the machine code: the stages of a program, and the memory of one call.

A stage is a record that starts with the address of its function, `function(frame)`. The frame is memory that one call
owns. It holds the state of the threads, the call's arguments, and then scratch space for the current stage.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from op_table.kernels.codegen import I64, POINTER, VOID, FunctionBuilder, IRValue, get_field_offset
from op_table.kernels.threads import STATE_BYTES, call_in_parallel, count_threads

CACHE_LINE_BYTES = 64
_CLAIMS_PER_THREAD = 2

# In bytes. `buffer` indexes the call's table of addresses, whose first entry is 0, so a constant's offset is absolute.
OPERAND_DTYPE = np.dtype([(name, "i8") for name in ("buffer", "offset", "token_stride", "row_stride")])

_STAGE_OFFSET = STATE_BYTES
_ARGUMENTS_OFFSET = _STAGE_OFFSET + 8  # points to the token count, the sequence count, and a table of addresses
_THREAD_COUNT_OFFSET = _STAGE_OFFSET + 16
_COUNTER_OFFSET = _STAGE_OFFSET + 2 * CACHE_LINE_BYTES  # of claimed work
SCRATCH_OFFSET = _COUNTER_OFFSET + 2 * CACHE_LINE_BYTES


class Frame:
    """Emits the code that reads the frame, which is the first argument of the function that `builder` builds."""

    def __init__(self, builder: FunctionBuilder) -> None:
        self._builder = builder
        self.address = builder.function.args[0]
        self.stage = builder.load_value(POINTER, self.address, _STAGE_OFFSET)
        self._arguments = builder.load_value(POINTER, self.address, _ARGUMENTS_OFFSET)
        self.token_count = builder.load_value(I64, self._arguments)
        self.sequence_count = builder.load_value(I64, self._arguments, 8)
        self.scratch = builder.compute_address(self.address, SCRATCH_OFFSET)

    def locate_row(self, record: IRValue, dtype: np.dtype[Any], name: str, token: IRValue, row: IRValue) -> IRValue:
        """Return the address of one row of the operand that is the field `name` of `record`."""
        builder = self._builder
        operand = builder.load_fields(builder.compute_address(record, get_field_offset(dtype, name)), OPERAND_DTYPE)
        buffer = builder.load_value(POINTER, self._arguments, 16, builder.multiply_sizes(operand.buffer, 8))
        offsets = builder.mul(token, operand.token_stride), builder.mul(row, operand.row_stride)
        return builder.compute_address(buffer, operand.offset, *offsets)

    def run_workers(self, worker: ir.Function, is_parallel: IRValue = None) -> None:
        """Call `worker(frame)` on every thread, or only on this one if `is_parallel` is given and false."""
        builder = self._builder
        thread_count = count_threads(builder)
        if is_parallel is not None:
            thread_count = builder.select(is_parallel, thread_count, I64(1))
        builder.store_value(I64(0), self.address, _COUNTER_OFFSET)
        builder.store_value(thread_count, self.address, _THREAD_COUNT_OFFSET)
        call_in_parallel(builder, worker, self.address, thread_count)

    @contextmanager
    def claim_items(self, item_count: IRValue, max_claim: int = 1 << 32) -> Iterator[IRValue]:
        """Loop over the items that this worker claims. Claims shrink, so streams are long and threads end together."""
        builder = self._builder
        counter = builder.compute_address(self.address, _COUNTER_OFFSET)
        thread_count = builder.load_value(I64, self.address, _THREAD_COUNT_OFFSET)
        divisor = builder.multiply_sizes(thread_count, _CLAIMS_PER_THREAD)
        claim, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(claim)
        builder.position_at_end(claim)
        claimed = builder.select_min(builder.load_atomic(counter, "monotonic", 8, typ=I64), item_count)
        size = builder.select_min(
            builder.add(builder.udiv(builder.sub(item_count, claimed), divisor), I64(1)), max_claim
        )
        start = builder.atomic_rmw("add", counter, size, "monotonic")
        builder.cbranch(builder.icmp_signed("<", start, item_count), body, end)
        builder.position_at_end(body)
        with builder.emit_loop(start, builder.select_min(builder.add(start, size), item_count)) as item:
            yield item
        builder.branch(claim)
        builder.position_at_end(end)


def start_frame_function(module: ir.Module, name: str, *other_parameter_types: Any) -> tuple[FunctionBuilder, Frame]:
    builder = FunctionBuilder(module, name, POINTER, *other_parameter_types)
    builder.function.attributes.add("noinline")
    return builder, Frame(builder)


def build_stage_loop(module: ir.Module, name: str) -> None:
    """Build `name(frame, arguments, stages)`. `stages` holds their count, and then the address of each."""
    builder = FunctionBuilder(module, name, POINTER, POINTER, POINTER)
    frame, arguments, stages = builder.function.args
    builder.store_value(arguments, frame, _ARGUMENTS_OFFSET)
    with builder.emit_loop(0, builder.load_value(I64, stages)) as index:
        stage = builder.load_value(POINTER, stages, 8, builder.multiply_sizes(index, 8))
        builder.store_value(stage, frame, _STAGE_OFFSET)
        builder.call_address(builder.load_value(I64, stage), VOID, frame)
    builder.ret_void()
