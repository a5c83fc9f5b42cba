"""The recurrent steps: a causal convolution, Mamba's selective scan, and the gated delta rule.

A thread takes one head of one sequence through all its tokens, so that head's state stays in the cache. The previous
state may be the same memory as the new one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from op_table.kernels.codegen import F32, I64, IRValue, find_largest_divisor
from op_table.kernels.floats import LANE_COUNT, Floats, broadcast_float, fill_floats, load_floats
from op_table.kernels.frame import OPERAND_DTYPE, start_frame_function
from op_table.kernels.program import CONVOLUTION, DELTA_RULE, SELECTIVE_SCAN, ScanShape

_MAX_TILE_ROWS = 4


def get_operand_widths(function: str, shape: ScanShape) -> dict[str, int]:
    """Return the elements of each operand, in order: for each sequence if it is a state, and otherwise each token."""
    head_count, head_size, state_size, group_count, decay_size = shape
    width = head_count * head_size
    group_width = group_count * state_size
    is_vectorized = (head_size if function == CONVOLUTION else state_size) % LANE_COUNT == 0
    if min(shape) < 1 or not is_vectorized or head_count % group_count or decay_size not in (1, state_size):
        raise ValueError(f"{function} does not support {shape}")
    inputs = {
        CONVOLUTION: {"weights": (state_size + 1) * width},
        SELECTIVE_SCAN: {"dt": head_count, "a": head_count * decay_size, "b": group_width, "c": group_width},
        DELTA_RULE: {"query": group_width, "key": group_width, "log_decay": head_count, "beta": head_count},
    }
    return {
        "output": width,
        "x": width,
        **inputs[function],
        "previous": width * state_size,
        "state": width * state_size,
    }


def get_scan_stage_dtype(function: str, shape: ScanShape) -> np.dtype[np.void]:
    return np.dtype([("function", "i8"), *((name, OPERAND_DTYPE) for name in get_operand_widths(function, shape))])


class _StateRow(NamedTuple):
    source: IRValue
    target: IRValue
    x: Floats
    output: IRValue


class _HeadEmitter:
    """Emits the code for one head of one sequence."""

    def __init__(self, module: ir.Module, function: str, shape: ScanShape) -> None:
        self.builder, self._frame = start_frame_function(module, "scan_heads")
        self.shape = shape
        self._dtype = get_scan_stage_dtype(function, shape)

    @contextmanager
    def claim_heads(self) -> Iterator[None]:
        builder = self.builder
        frame = self._frame
        with frame.claim_items(builder.multiply_sizes(frame.sequence_count, self.shape.head_count)) as item:
            self._sequence = builder.udiv(item, I64(self.shape.head_count))
            self.head = builder.urem(item, I64(self.shape.head_count))
            length = builder.udiv(frame.token_count, frame.sequence_count)
            self.first_token = builder.mul(self._sequence, length)
            self.end_token = builder.add(self.first_token, length)
            yield

    def locate_item(self, name: str, token: IRValue, index: IRValue, item_size: int) -> IRValue:
        """Return the address of an item of `item_size` floats, in one token's elements of an operand."""
        row = self._frame.locate_row(self._frame.stage, self._dtype, name, token, I64(0))
        return self.builder.index_array(row, index, 4 * item_size)

    def locate_states(self, item_size: int) -> tuple[IRValue, IRValue]:
        return (
            self.locate_item("previous", self._sequence, self.head, item_size),
            self.locate_item("state", self._sequence, self.head, item_size),
        )

    def load_scalar(self, address: IRValue) -> Floats:
        return broadcast_float(self.builder, self.builder.load_value(F32, address))

    def load_vector(self, row: IRValue, column: IRValue) -> Floats:
        return load_floats(self.builder, self.builder.index_array(row, column, 4))

    @contextmanager
    def iterate_row_tiles(self, token: IRValue) -> Iterator[list[_StateRow]]:
        """Loop over the head's state, whose rows are independent. A tile's rows hide each other's latency."""
        builder = self.builder
        _, head_size, state_size, *_ = self.shape
        previous, state = self.locate_states(head_size * state_size)
        source = builder.select(builder.icmp_signed("==", token, self.first_token), previous, state)
        x, output = (self.locate_item(name, token, self.head, head_size) for name in ("x", "output"))
        tile_rows = find_largest_divisor(head_size, _MAX_TILE_ROWS)
        with builder.emit_loop(0, head_size, tile_rows) as first_row:
            indices = (builder.add(first_row, I64(index)) for index in range(tile_rows))
            yield [
                _StateRow(
                    builder.index_array(source, index, 4 * state_size),
                    builder.index_array(state, index, 4 * state_size),
                    self.load_scalar(builder.index_array(x, index, 4)),
                    builder.index_array(output, index, 4),
                )
                for index in indices
            ]

    def update_rows(
        self, rows: list[_StateRow], compute_state: Callable[[int, IRValue], Floats], reader: IRValue, scale: float = 1
    ) -> None:
        """Write `compute_state(index in rows, column)`, and output each new row's dot product with `reader`."""

        def write_state(index: int, column: IRValue) -> Floats:
            values = compute_state(index, column)
            values.store_at(self.builder.index_array(rows[index].target, column, 4))
            return values

        for row, total in zip(rows, self.compute_dot_products(len(rows), write_state, reader), strict=True):
            (total * scale).store_first_lane(row.output)

    def compute_dot_products(
        self, row_count: int, emit_row: Callable[[int, IRValue], Floats], vector: IRValue
    ) -> list[Floats]:
        builder = self.builder
        totals = [fill_floats(builder, 0).create_variable() for _ in range(row_count)]
        with builder.emit_loop(0, self.shape.state_size, LANE_COUNT) as column:
            factors = self.load_vector(vector, column)
            for index, total in enumerate(totals):
                (load_floats(builder, total) + emit_row(index, column) * factors).store_at(total)
        return [load_floats(builder, total).sum_lanes() for total in totals]


def _emit_convolution(emitter: _HeadEmitter) -> None:
    """The state is the last `state_size` rows of `x`, and a head is any run of channels."""
    builder = emitter.builder
    head_count, head_size, state_size, *_ = emitter.shape
    row_offsets = range(0, 4 * head_count * head_size * (state_size + 1), 4 * head_count * head_size)
    with builder.emit_loop(0, 4 * head_size, 4 * LANE_COUNT) as offset:
        previous, state = emitter.locate_states(head_size)
        weights = emitter.locate_item("weights", I64(0), emitter.head, head_size)
        window = [load_floats(builder, previous, offset, row).create_variable() for row in row_offsets[:-1]]
        factors = [load_floats(builder, weights, offset, row) for row in row_offsets]
        with builder.emit_loop(emitter.first_token, emitter.end_token) as token:
            x, output = (emitter.locate_item(name, token, emitter.head, head_size) for name in ("x", "output"))
            rows = [*(load_floats(builder, row) for row in window), load_floats(builder, x, offset)]
            first_term, *terms = map(Floats.__mul__, rows, factors, strict=True)
            sum(terms, first_term).store_at(output, offset)
            for values, variable in zip(rows[1:], window, strict=True):
                values.store_at(variable)
        for variable, row in zip(window, row_offsets, strict=False):
            load_floats(builder, variable).store_at(state, offset, row)


def _emit_selective_scan(emitter: _HeadEmitter) -> None:
    builder = emitter.builder
    head_count, _, state_size, group_count, decay_size = emitter.shape
    group = builder.udiv(emitter.head, I64(head_count // group_count))
    a = emitter.locate_item("a", I64(0), emitter.head, decay_size)
    with builder.emit_loop(emitter.first_token, emitter.end_token) as token:
        dt = emitter.load_scalar(emitter.locate_item("dt", token, emitter.head, 1)).softplus()
        head_decay = (dt * emitter.load_scalar(a)).exp_or_zero()
        b, c = (emitter.locate_item(name, token, group, state_size) for name in "bc")
        with emitter.iterate_row_tiles(token) as rows:
            updates = [row.x * dt for row in rows]

            def compute_state(index: int, column: IRValue) -> Floats:
                decay = head_decay if decay_size == 1 else (dt * emitter.load_vector(a, column)).exp_or_zero()
                state = emitter.load_vector(rows[index].source, column)
                return state * decay + updates[index] * emitter.load_vector(b, column)

            emitter.update_rows(rows, compute_state, c)


def _emit_delta_rule(emitter: _HeadEmitter) -> None:
    builder = emitter.builder
    state_size = emitter.shape.state_size
    group = builder.urem(emitter.head, I64(emitter.shape.group_count))
    with builder.emit_loop(emitter.first_token, emitter.end_token) as token:
        log_decay, beta = (
            emitter.load_scalar(emitter.locate_item(name, token, emitter.head, 1)) for name in ("log_decay", "beta")
        )
        decay = log_decay.exp_or_zero()
        query, key = (emitter.locate_item(name, token, group, state_size) for name in ("query", "key"))
        with emitter.iterate_row_tiles(token) as rows:

            def load_state(index: int, column: IRValue) -> Floats:
                return emitter.load_vector(rows[index].source, column)

            predictions = emitter.compute_dot_products(len(rows), load_state, key)
            updates = [(row.x - prediction * decay) * beta for row, prediction in zip(rows, predictions, strict=True)]

            def compute_state(index: int, column: IRValue) -> Floats:
                return load_state(index, column) * decay + updates[index] * emitter.load_vector(key, column)

            emitter.update_rows(rows, compute_state, query, state_size**-0.5)


_EMITTERS = {CONVOLUTION: _emit_convolution, SELECTIVE_SCAN: _emit_selective_scan, DELTA_RULE: _emit_delta_rule}


def build_scan_stage(module: ir.Module, function: str, shape: ScanShape) -> None:
    emitter = _HeadEmitter(module, function, shape)
    with emitter.claim_heads():
        _EMITTERS[function](emitter)
    emitter.builder.ret_void()
    builder, frame = start_frame_function(module, function)
    frame.run_workers(emitter.builder.function)
    builder.ret_void()
