"""Paged attention for steps of a few tokens, so that a step need not return to OpenVINO in each layer.

The stage writes each token's key and value to the cache. The threads then attend to segments of the context, with an
online softmax over each segment's blocks, and the segments are merged. A token's segments depend only on its length,
so its result does not depend on the other tokens or on the number of threads.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from op_table.kernels.codegen import (
    F16,
    F32,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    IRValue,
    find_largest_divisor,
    get_field_offset,
)
from op_table.kernels.floats import (
    LANE_COUNT,
    Floats,
    allocate_floats,
    broadcast_float,
    fill_floats,
    load_floats,
    sum_each_vector,
)
from op_table.kernels.frame import CACHE_LINE_BYTES, OPERAND_DTYPE, start_frame_function
from op_table.kernels.kv_pools import BLOCK_TOKENS, POOLS_DTYPE
from op_table.kernels.program import AttentionShape

# A token's `cache_row` holds two i32: its index in its sequence, and the start of that sequence in the block table.
ATTENTION_OPERAND_NAMES = ("output", "query", "key", "value", "cache_row", "sink")
ATTENTION_STAGE_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("function", "pools", "layer", "window")),
        ("scale", "f4"),
        *((name, OPERAND_DTYPE) for name in ATTENTION_OPERAND_NAMES),
    ]
)

_MAX_SEGMENTS = 8
_MIN_SEGMENT_BLOCKS = 2
_ACCUMULATOR_COUNT = 12  # of AVX2's 16 registers
_VECTOR_BYTES = 4 * LANE_COUNT
_KEYS, _VALUES = range(2)


class _Context(NamedTuple):
    """The cache rows from `start` to `end` that one token attends to. Its own row is the last."""

    start: IRValue
    end: IRValue
    block_table: IRValue
    first_block: IRValue
    end_block: IRValue
    segment_blocks: IRValue


class _AttentionEmitter:
    def __init__(self, module: ir.Module, name: str, shape: AttentionShape) -> None:
        self.builder, self.frame = builder, frame = start_frame_function(module, name)
        self._shape = shape
        self._stage = builder.load_fields(frame.stage, ATTENTION_STAGE_DTYPE)
        self._pools = builder.load_fields(builder.inttoptr(self._stage.pools, POINTER), POOLS_DTYPE)
        self._head_sizes = shape.key_size, shape.value_size  # by pool
        self._group_size = shape.head_count // shape.kv_head_count
        self._tile_heads = find_largest_divisor(self._group_size, 4)  # they share each load from the cache

    def write_cache_rows(self) -> None:
        builder = self.builder
        with builder.emit_loop(0, self.frame.token_count) as token:
            context = self._load_context(token)
            index = builder.sub(context.end, I64(1))
            with builder.if_then(builder.icmp_signed(">=", index, I64(0))):
                self._write_rows(context, index, token, _KEYS)
                self._write_rows(context, index, token, _VALUES)

    def attend_to_segments(self) -> None:
        """Adjacent items differ in their heads or tokens, so they share cache rows and have similar costs."""
        builder = self.builder
        tile_count = self._shape.head_count // self._tile_heads
        row_count = builder.multiply_sizes(self.frame.token_count, tile_count)
        with self.frame.claim_items(builder.multiply_sizes(row_count, _MAX_SEGMENTS), max_claim=1) as item:
            segment, row = builder.udiv(item, row_count), builder.urem(item, row_count)
            token = builder.urem(row, self.frame.token_count)
            first_head = builder.multiply_sizes(builder.udiv(row, self.frame.token_count), self._tile_heads)
            context = self._load_context(token)
            first_block = builder.add(context.first_block, builder.mul(segment, context.segment_blocks))
            end_block = builder.select_min(builder.add(first_block, context.segment_blocks), context.end_block)
            with builder.if_then(builder.icmp_signed("<", first_block, end_block)):
                heads = [builder.add(first_head, I64(index)) for index in range(self._tile_heads)]
                queries = [self._locate_operand("query", token, head) for head in heads]
                partials = [self._locate_partial(token, head, segment) for head in heads]
                for partial in partials:
                    self._clear_partial(partial)
                kv_head = builder.udiv(first_head, I64(self._group_size))
                with builder.emit_loop(first_block, end_block) as block_index:
                    self._attend_to_block(context, block_index, kv_head, queries, partials)

    def merge_segments(self) -> None:
        builder = self.builder
        with builder.emit_loop(0, self.frame.token_count) as token:
            context = self._load_context(token)
            block_count = builder.sub(context.end_block, context.first_block)
            segment_count = builder.divide_rounding_up(block_count, context.segment_blocks)
            with builder.emit_loop(0, self._shape.head_count) as head:
                sink = broadcast_float(builder, builder.load_value(F32, self._locate_operand("sink", token, head)))
                maximum = sink.create_variable()
                with builder.emit_loop(0, segment_count) as segment:
                    partial = self._locate_partial(token, head, segment)
                    load_floats(builder, partial).clamp_below(load_floats(builder, maximum)).store_at(maximum)
                total = (sink - load_floats(builder, maximum)).exp_or_zero().create_variable()
                output = self._locate_operand("output", token, head)
                with builder.emit_loop(0, 4 * self._shape.value_size, _VECTOR_BYTES) as offset:
                    fill_floats(builder, 0).store_at(output, offset)
                with builder.emit_loop(0, segment_count) as segment:
                    partial = self._locate_partial(token, head, segment)
                    weight = (load_floats(builder, partial) - load_floats(builder, maximum)).exp_or_zero()
                    weight.store_at(partial)
                    weight_sum = load_floats(builder, partial, _VECTOR_BYTES).sum_lanes()
                    (load_floats(builder, total) + weight * weight_sum).store_at(total)
                with builder.emit_loop(0, segment_count) as segment:
                    partial = self._locate_partial(token, head, segment)
                    weight = load_floats(builder, partial) / load_floats(builder, total)
                    with builder.emit_loop(0, 4 * self._shape.value_size, _VECTOR_BYTES) as offset:
                        values = load_floats(builder, partial, 2 * _VECTOR_BYTES, offset)
                        (load_floats(builder, output, offset) + weight * values).store_at(output, offset)

    def _write_rows(self, context: _Context, index: IRValue, token: IRValue, pool: int) -> None:
        builder = self.builder
        size = self._head_sizes[pool]
        with builder.emit_loop(0, self._shape.kv_head_count) as head:
            source = self._locate_operand(("key", "value")[pool], token, head)
            block = self._locate_block(context, pool, builder.udiv(index, I64(BLOCK_TOKENS)), head)
            target = builder.index_array(block, builder.urem(index, I64(BLOCK_TOKENS)), 2 * size)
            with builder.emit_loop(0, size, LANE_COUNT) as column:
                values = load_floats(builder, builder.index_array(source, column, 4)).value
                halves = builder.fptrunc(values, ir.VectorType(F16, LANE_COUNT))
                builder.store_value(halves, builder.index_array(target, column, 2))

    def _attend_to_block(
        self, context: _Context, block_index: IRValue, kv_head: IRValue, queries: list[IRValue], partials: list[IRValue]
    ) -> None:
        builder = self.builder
        block_start = builder.multiply_sizes(block_index, BLOCK_TOKENS)
        first_row = builder.select_max(builder.sub(context.start, block_start), 0)
        end_row = builder.select_min(builder.sub(context.end, block_start), BLOCK_TOKENS)
        keys, values = (self._locate_block(context, pool, block_index, kv_head) for pool in (_KEYS, _VALUES))
        next_index = builder.select_min(builder.add(block_index, I64(1)), builder.sub(context.end_block, I64(1)))
        prefetched = (
            (values, self._shape.value_size),
            (self._locate_block(context, _KEYS, next_index, kv_head), self._shape.key_size),
        )
        scores = [allocate_floats(builder, BLOCK_TOKENS) for _ in queries]
        self._compute_scores(queries, keys, end_row, scores, prefetched)
        corrections = [self._update_softmax(*pair, first_row, end_row) for pair in zip(scores, partials, strict=True)]
        self._accumulate_values(scores, values, first_row, end_row, partials, corrections)

    def _compute_scores(
        self,
        queries: list[IRValue],
        keys: IRValue,
        end_row: IRValue,
        scores: list[IRValue],
        prefetched: tuple[tuple[IRValue, int], ...],
    ) -> None:
        """Write each query's dot products with the keys, in groups of 8 until `end_row`."""
        builder = self.builder
        key_size = self._shape.key_size
        tile_rows = 2 if len(queries) > 1 else 4
        lane_sums = [allocate_floats(builder, LANE_COUNT**2) for _ in queries]
        with builder.emit_loop(0, end_row, LANE_COUNT) as group_start:
            with builder.emit_loop(0, LANE_COUNT, tile_rows) as index:
                row = builder.add(group_start, index)
                for block, size in prefetched:
                    for offset in range(0, 2 * size * tile_rows, CACHE_LINE_BYTES):
                        builder.prefetch_address(
                            builder.compute_address(builder.index_array(block, row, 2 * size), offset)
                        )
                key_rows = builder.index_array(keys, row, 2 * key_size)
                cells = list(product(range(len(queries)), range(tile_rows)))
                sums = {cell: fill_floats(builder, 0).create_variable() for cell in cells}
                with builder.emit_loop(0, key_size, LANE_COUNT) as column:
                    first_key = builder.index_array(key_rows, column, 2)
                    key_values = [_load_halves(builder, first_key, 2 * key_size * i) for i in range(tile_rows)]
                    for (head, i), total in sums.items():
                        query = load_floats(builder, builder.index_array(queries[head], column, 4))
                        (load_floats(builder, total) + query * key_values[i]).store_at(total)
                for (head, i), total in sums.items():
                    address = builder.index_array(lane_sums[head], index, _VECTOR_BYTES)
                    load_floats(builder, total).store_at(address, i * _VECTOR_BYTES)
            for head_sums, head_scores in zip(lane_sums, scores, strict=True):
                vectors = [load_floats(builder, head_sums, i * _VECTOR_BYTES) for i in range(LANE_COUNT)]
                sum_each_vector(vectors).store_at(builder.index_array(head_scores, group_start, 4))

    def _update_softmax(self, scores: IRValue, partial: IRValue, first_row: IRValue, end_row: IRValue) -> Floats:
        """Replace `scores` by their weights, and return the factor for the values that `partial` already holds."""
        builder = self.builder
        scale_offset = get_field_offset(ATTENTION_STAGE_DTYPE, "scale")
        scale = broadcast_float(builder, builder.load_value(F32, self.frame.stage, scale_offset))
        previous_maximum = load_floats(builder, partial)
        maximum = previous_maximum.create_variable()
        with builder.emit_loop(0, end_row, LANE_COUNT) as row:
            before_start, before_end = (
                builder.mask_first_lanes(builder.sub(bound, row), LANE_COUNT) for bound in (first_row, end_row)
            )
            address = builder.index_array(scores, row, 4)
            is_visible = builder.and_(builder.not_(before_start), before_end)
            masked = (load_floats(builder, address) * scale).keep_lanes(is_visible, -math.inf)
            masked.store_at(address)
            masked.clamp_below(load_floats(builder, maximum)).store_at(maximum)
        new_maximum = load_floats(builder, maximum).reduce_lanes(Floats.clamp_below)
        new_maximum.store_at(partial)
        correction = (previous_maximum - new_maximum).exp_or_zero()
        (load_floats(builder, partial, _VECTOR_BYTES) * correction).store_at(partial, _VECTOR_BYTES)
        with builder.emit_loop(0, end_row, LANE_COUNT) as row:
            address = builder.index_array(scores, row, 4)
            weights = (load_floats(builder, address) - new_maximum).exp_or_zero()
            weights.store_at(address)
            (load_floats(builder, partial, _VECTOR_BYTES) + weights).store_at(partial, _VECTOR_BYTES)
        return correction

    def _accumulate_values(
        self,
        weights: list[IRValue],
        values: IRValue,
        first_row: IRValue,
        end_row: IRValue,
        partials: list[IRValue],
        corrections: list[Floats],
    ) -> None:
        builder = self.builder
        value_size = self._shape.value_size
        tile_vectors = find_largest_divisor(value_size // LANE_COUNT, _ACCUMULATOR_COUNT // len(weights))
        with builder.emit_loop(0, value_size, tile_vectors * LANE_COUNT) as column:
            addresses = {
                (head, i): builder.compute_address(builder.index_array(partial, column, 4), (2 + i) * _VECTOR_BYTES)
                for (head, partial), i in product(enumerate(partials), range(tile_vectors))
            }
            sums = {
                (head, i): (load_floats(builder, address) * corrections[head]).create_variable()
                for (head, i), address in addresses.items()
            }
            with builder.emit_loop(first_row, end_row) as row:
                value_row = builder.index_array(builder.index_array(values, row, 2 * value_size), column, 2)
                row_weights = [
                    broadcast_float(builder, builder.load_value(F32, builder.index_array(head_weights, row, 4)))
                    for head_weights in weights
                ]
                for i in range(tile_vectors):
                    row_values = _load_halves(builder, value_row, 2 * LANE_COUNT * i)
                    for head, weight in enumerate(row_weights):
                        (load_floats(builder, sums[head, i]) + weight * row_values).store_at(sums[head, i])
            for cell, address in addresses.items():
                load_floats(builder, sums[cell]).store_at(address)

    def _load_context(self, token: IRValue) -> _Context:
        """A `cache_row` that points outside the block table gives an empty context."""
        builder = self.builder
        cache_row = self._locate_operand("cache_row", token, I64(0))
        index, table_start = (builder.zext(builder.load_value(I32, cache_row, 4 * i), I64) for i in range(2))
        last_block = builder.add(table_start, builder.udiv(index, I64(BLOCK_TOKENS)))
        is_valid = builder.icmp_signed("<", last_block, self._pools.block_table_length)
        end = builder.select(is_valid, builder.add(index, I64(1)), I64(0))
        start = builder.select_max(builder.sub(end, self._stage.window), 0)
        first_block = builder.udiv(start, I64(BLOCK_TOKENS))
        end_block = builder.divide_rounding_up(end, BLOCK_TOKENS)
        segment_blocks = builder.divide_rounding_up(builder.sub(end_block, first_block), _MAX_SEGMENTS)
        block_table = builder.index_array(builder.inttoptr(self._pools.block_table, POINTER), table_start, 8)
        return _Context(
            start, end, block_table, first_block, end_block, builder.select_max(segment_blocks, _MIN_SEGMENT_BLOCKS)
        )

    def _locate_operand(self, name: str, token: IRValue, row: IRValue) -> IRValue:
        return self.frame.locate_row(self.frame.stage, ATTENTION_STAGE_DTYPE, name, token, row)

    def _locate_block(self, context: _Context, pool: int, block_index: IRValue, kv_head: IRValue) -> IRValue:
        builder = self.builder
        layer_addresses = builder.index_array(builder.inttoptr(self._pools.addresses, POINTER), self._stage.layer, 16)
        block = builder.load_value(I64, builder.index_array(context.block_table, block_index, 8))
        head_index = builder.add(builder.multiply_sizes(block, self._shape.kv_head_count), kv_head)
        size = self._head_sizes[pool]
        return builder.index_array(
            builder.load_value(POINTER, layer_addresses, 8 * pool), head_index, BLOCK_TOKENS, 2 * size
        )

    def _locate_partial(self, token: IRValue, head: IRValue, segment: IRValue) -> IRValue:
        """A partial result is a vector of the maximum score, one of sums of weights, and the weighted values."""
        builder = self.builder
        row = builder.add(builder.multiply_sizes(token, self._shape.head_count), head)
        index = builder.add(builder.multiply_sizes(row, _MAX_SEGMENTS), segment)
        return builder.index_array(self.frame.scratch, index, _count_partial_bytes(self._shape))

    def _clear_partial(self, partial: IRValue) -> None:
        fill_floats(self.builder, -math.inf).store_at(partial)
        for offset in range(_VECTOR_BYTES, _count_partial_bytes(self._shape), _VECTOR_BYTES):
            fill_floats(self.builder, 0).store_at(partial, offset)


def build_attention_stage(module: ir.Module, name: str, shape: AttentionShape) -> None:
    worker = _AttentionEmitter(module, "attend_to_segments", shape)
    worker.attend_to_segments()
    worker.builder.ret_void()
    stage = _AttentionEmitter(module, name, shape)
    stage.write_cache_rows()
    stage.frame.run_workers(worker.builder.function)
    stage.merge_segments()
    stage.builder.ret_void()


def count_attention_scratch_bytes(shape: AttentionShape, token_count: int) -> int:
    return token_count * shape.head_count * _MAX_SEGMENTS * _count_partial_bytes(shape)


def _count_partial_bytes(shape: AttentionShape) -> int:
    return 2 * _VECTOR_BYTES + 4 * shape.value_size


def _load_halves(builder: FunctionBuilder, address: IRValue, byte_offset: int) -> Floats:
    halves = builder.load_value(ir.VectorType(F16, LANE_COUNT), address, byte_offset)
    return Floats(builder, builder.fpext(halves, ir.VectorType(F32, LANE_COUNT)))
