"""The row functions that route a token to its experts. Unlike the elementwise ones, their rows differ in length.

Each has the signature of any row function. Its first parameter is a count: of the elements or rows in the first input.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from op_table.kernels.codegen import F32, I32, I64, POINTER, FunctionBuilder, IRValue
from op_table.kernels.floats import Floats, Lanes, emit_row_loop, emit_row_sum, fill_floats, load_floats


class _Arguments(NamedTuple):
    output: IRValue
    a: IRValue
    b: IRValue
    length: IRValue  # of the output
    size: IRValue  # the first parameter


def _emit_dot_products(builder: FunctionBuilder, row: _Arguments) -> None:
    """Multiply the f32 matrix `a` by the vector `b`."""
    with builder.emit_loop(0, row.length) as index:
        weights = builder.index_array(row.a, index, row.size, 4)
        total = emit_row_sum(builder, row.size, lambda lanes: lanes.load_floats(weights) * lanes.load_floats(row.b))
        total.store_first_lane(builder.index_array(row.output, index, 4))


def _emit_sum(builder: FunctionBuilder, row: _Arguments) -> None:
    emit_row_sum(builder, row.size, lambda lanes: lanes.load_floats(row.a)).store_first_lane(row.output)


def _emit_softmax(builder: FunctionBuilder, row: _Arguments) -> None:
    maxima = fill_floats(builder, -math.inf).create_variable()

    def load_logits(lanes: Lanes) -> Floats:
        logits = lanes.load_floats(row.a)
        return logits if lanes.mask is None else logits.keep_lanes(lanes.mask, -math.inf)

    emit_row_loop(
        builder, row.length, lambda lanes: load_logits(lanes).clamp_below(load_floats(builder, maxima)).store_at(maxima)
    )
    maximum = load_floats(builder, maxima).reduce_lanes(Floats.clamp_below)

    def compute_weights(lanes: Lanes) -> Floats:
        return (load_logits(lanes) - maximum).exp_or_zero()

    total = emit_row_sum(builder, row.length, compute_weights)
    emit_row_loop(builder, row.length, lambda lanes: lanes.store_floats(row.output, compute_weights(lanes) / total))


def _emit_top_k(builder: FunctionBuilder, row: _Arguments) -> None:
    """Write the i32 indices of the largest values, in descending order. Of equal values, the first comes first."""
    previous_key = builder.create_variable(I64(2**63 - 1))
    with builder.emit_loop(0, row.length) as rank:
        best_key = builder.create_variable(I64(-(2**63)))
        with builder.emit_loop(0, row.size) as index:
            # A key has the value's bits, made to sort as an integer, above the complement of its index.
            bits = builder.load_value(I32, builder.index_array(row.a, index, 4))
            ordered_bits = builder.xor(bits, builder.lshr(builder.ashr(bits, I32(31)), I32(1)))
            key = builder.or_(builder.shl(builder.sext(ordered_bits, I64), I64(32)), builder.sub(I64(2**31 - 1), index))
            best = builder.load(best_key)
            is_remaining = builder.icmp_signed("<", key, builder.load(previous_key))
            builder.store(builder.select(is_remaining, builder.select_max(key, best), best), best_key)
        builder.store(builder.load(best_key), previous_key)
        index = builder.sub(I32(2**31 - 1), builder.trunc(builder.load(best_key), I32))
        builder.store_value(index, builder.index_array(row.output, rank, 4))


def _emit_gather(builder: FunctionBuilder, row: _Arguments) -> None:
    """Copy the row of the table `a` that the i32 `b` selects. An index outside the table gives zeros."""
    index = builder.zext(builder.load_value(I32, row.b), I64)
    with builder.if_else(builder.icmp_signed("<", index, row.size)) as (inside, outside):
        with inside:
            source = builder.index_array(row.a, index, row.length, 4)
            emit_row_loop(builder, row.length, lambda lanes: lanes.store_floats(row.output, lanes.load_floats(source)))
        with outside:
            emit_row_loop(builder, row.length, lambda lanes: lanes.store_floats(row.output, fill_floats(builder, 0)))


class RouterFunction(NamedTuple):
    emit_body: Callable[[FunctionBuilder, _Arguments], None]
    get_lengths: Callable[[int, int], list[int]]  # of every operand's row, from the output's length and the parameter


ROUTER_FUNCTIONS = {
    "DOT": RouterFunction(_emit_dot_products, lambda length, size: [length, length * size, size]),
    "SUM_ROWS": RouterFunction(_emit_sum, lambda length, size: [1, size]),
    "SOFT_MAX": RouterFunction(_emit_softmax, lambda length, size: [length, length]),
    "TOP_K": RouterFunction(_emit_top_k, lambda length, size: [length, size]),
    "GATHER": RouterFunction(_emit_gather, lambda length, size: [length, length * size, 1]),
}


def build_router_function(module: ir.Module, name: str) -> None:
    builder = FunctionBuilder(module, name, POINTER, POINTER, POINTER, I64, POINTER)
    output, a, b, length, parameters = builder.function.args
    size = builder.fptosi(builder.load_value(F32, parameters), I64)
    ROUTER_FUNCTIONS[name].emit_body(builder, _Arguments(output, a, b, length, size))
    builder.ret_void()
