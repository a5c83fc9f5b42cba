"""Packing of a quantized ggml weight into OpenVINO constants: codes, scales and offsets."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import openvino as ov

from op_table.ggml.blocks import LAYOUTS, Array, BlockFactor, BlockLayout, UnpackedBlocks
from op_table.ggml.dims import Shape, multiply_dims, to_int
from op_table.ggml.tensor import Tensor
from op_table.target import Target, WeightLayout
from op_table.value import Value, constant
from op_table.weights.constants import allocate_constant, copy_to_constant, strip_leading_ones
from op_table.weights.offset_columns import append_offset_columns, count_offset_groups
from op_table.weights.row_scales import quantize_rows

_CHUNK_SIZE = 1 << 19  # the number of values unpacked at a time, small enough to stay in a core's cache


@dataclass(frozen=True)
class PackedConstants:
    """The constants that hold a quantized weight."""

    shape: Shape  # at least [rows, columns]
    codes: Value  # [..., rows, groups, group size]
    lookup_table: Value | None  # the value of each code, if the codes are indices
    scale: tuple[Value, ...]  # factors, each [..., rows, blocks, n]; or their product, [..., rows, groups]
    offset: tuple[Value, ...]
    scale_multiplier: float = 1
    code_midpoint: int = 0  # the value that was subtracted from each code


def pack_constants(tensor: Tensor, target: Target) -> PackedConstants:
    """Return the constants of the quantized `tensor`, in `target.weight_layout`."""
    if target.weight_layout is WeightLayout.ROW_SCALES:
        return _pack_with_row_scales(tensor)
    type_ = tensor.type
    is_compact = target.weight_layout is WeightLayout.COMPACT
    layout = LAYOUTS[type_.name]
    if type_.name == "q6_K" and not target.exact:
        layout = _merge_q6_k_groups(layout)
    # Signed codes need no zero point, and codes centered on zero minimize the error when activations are quantized.
    midpoint = len(layout.codes) // 2 if isinstance(layout.codes, range) and layout.codes[0] == 0 else 0
    table = layout.codes if isinstance(layout.codes, tuple) and is_compact else None
    bits = 4 if table else get_code_bits(layout)

    shape = strip_leading_ones(tensor.shape, 2)
    width = to_int(shape[-1])
    rows = tensor.read_blocks().reshape(-1, width // type_.block_size, type_.block_bytes)
    n_groups = width // layout.group_size
    allows_offset_columns = target.weight_layout is WeightLayout.OFFSET_COLUMNS and not target.exact
    has_offset_columns = allows_offset_columns and bool(layout.unpack_blocks(rows[0, :1]).offset)
    n_stored_groups = n_groups + has_offset_columns * count_offset_groups(n_groups, layout.group_size, bits)
    codes, memory = allocate_constant("u4" if table else f"i{bits}", (*shape[:-1], n_stored_groups, layout.group_size))
    code_rows = memory.reshape(len(rows), -1)
    rows_per_chunk = max(_CHUNK_SIZE // width, 1)

    def pack_chunk(start: int) -> tuple[list[BlockFactor], ...]:
        """Write the codes of one chunk to `code_rows`, and return its scale factors and offset factors."""
        chunk = layout.unpack_blocks(rows[start : start + rows_per_chunk].reshape(-1, type_.block_bytes))
        values = _to_table_indices(chunk.codes, table) if table else chunk.codes - midpoint if midpoint else chunk.codes
        if is_compact:
            factors = tuple(
                [replace(factor, stored=factor.stored.copy()) for factor in chunk_factors]
                for chunk_factors in (chunk.scale, chunk.offset)
            )
        else:
            scale, offsets = _multiply_factors(chunk, layout.scale_multiplier, midpoint)
            if has_offset_columns:
                groups = values.reshape(-1, n_groups, layout.group_size)
                values, scale = append_offset_columns(groups, scale, offsets.pop(), bits)
            factors = _cast_factors(scale, offsets, target)
        values = values.view("u1").reshape(-1, n_stored_groups * layout.group_size)
        code_rows[start : start + rows_per_chunk] = values if bits == 8 else _pack_nibbles(values)
        return factors

    leading_shape = (*shape[:-1], shape[-1] // type_.block_size) if is_compact else shape[:-1]
    scale, offset = (
        tuple(_concatenate_factors(chunks, leading_shape) for chunks in zip(*factors, strict=True))
        for factors in zip(*_get_thread_pool().map(pack_chunk, range(0, len(rows), rows_per_chunk)), strict=True)
    )
    if not is_compact:
        return PackedConstants(shape, codes, None, scale, offset)
    lookup_table = constant(table, "i8") if table else None
    return PackedConstants(shape, codes, lookup_table, scale, offset, layout.scale_multiplier, midpoint)


def get_code_bits(layout: BlockLayout) -> int:
    """Return the width of a code of `layout` when it is stored without a lookup table."""
    return 4 if isinstance(layout.codes, range) and len(layout.codes) <= 16 else 8


def _pack_with_row_scales(tensor: Tensor) -> PackedConstants:
    """Return constants in which each row is a single group."""
    shape = strip_leading_ones(tensor.shape, 2)
    width = to_int(shape[-1])
    rows = tensor.read_blocks().reshape(-1, width // tensor.type.block_size, tensor.type.block_bytes)
    codes, memory = allocate_constant("i8", (*shape[:-1], 1, width))
    code_rows = memory.view("i1").reshape(len(rows), width)
    rows_per_chunk = max(_CHUNK_SIZE // 4 // width, 1)  # the values are in f32
    layout = LAYOUTS[tensor.type.name]

    def pack_chunk(start: int) -> BlockFactor:
        chunk = layout.unpack_blocks(rows[start : start + rows_per_chunk].reshape(-1, tensor.type.block_bytes))
        scale, offsets = _multiply_factors(chunk, layout.scale_multiplier, 0)
        groups = chunk.codes.reshape(-1, layout.group_size).astype("f4")
        groups *= scale.reshape(-1, 1)
        for offset in offsets:
            groups += offset.reshape(-1, 1)
        code_rows[start : start + rows_per_chunk], row_scales = quantize_rows(groups.reshape(-1, width))
        return BlockFactor(row_scales)

    scales = tuple(_get_thread_pool().map(pack_chunk, range(0, len(rows), rows_per_chunk)))
    return PackedConstants(shape, codes, None, (_concatenate_factors(scales, shape[:-1]),), ())


def _merge_q6_k_groups(q6_k: BlockLayout) -> BlockLayout:
    """Return a layout that merges pairs of Q6_K groups, because the fast kernels require groups of 32.

    Each pair uses the scale of larger magnitude, and 8-bit codes to preserve precision.
    """

    def unpack_blocks(blocks: Array) -> UnpackedBlocks:
        unpacked = q6_k.unpack_blocks(blocks)
        pairs = unpacked.scale[1].stored.reshape(-1, 2).astype("f4")
        merged_scale = np.where(abs(pairs[:, :1]) >= abs(pairs[:, 1:]), pairs[:, :1], pairs[:, 1:])
        ratios = 4 * pairs / np.where(merged_scale == 0, 1, merged_scale)
        codes = unpacked.codes.reshape(-1, 2, 16) * ratios[..., None]
        codes = np.minimum(np.rint(codes, out=codes), 127, out=codes).astype("i1").reshape(unpacked.codes.shape)
        group_scale = BlockFactor(merged_scale.astype("i1").reshape(len(blocks), -1))
        return UnpackedBlocks(codes, (unpacked.scale[0], group_scale))

    return BlockLayout(unpack_blocks, 32, range(-128, 128), 1 / 4)


def _multiply_factors(chunk: UnpackedBlocks, scale_multiplier: float, midpoint: int) -> tuple[Array, list[Array]]:
    """Return one scale per group, and one offset per group if the type has offsets."""
    scale = math.prod((factor.to_f32() for factor in chunk.scale), start=np.full(1, scale_multiplier, "f4"))
    return scale, [scale * midpoint + math.prod(factor.to_f32() for factor in chunk.offset)] if chunk.offset else []


def _cast_factors(scale: Array, offsets: list[Array], target: Target) -> tuple[list[BlockFactor], list[BlockFactor]]:
    """Cast `scale` and `offsets` to the type that the plugin computes with, which is f32 on the CPU.

    They are products because a K-quant's first factor is often subnormal in f16, and an NPU may flush it to zero.
    """
    dtype = "f2" if target.weight_layout is WeightLayout.F16_SCALES and not target.exact else "f4"
    return [BlockFactor(scale.astype(dtype))], [BlockFactor(offset.astype(dtype)) for offset in offsets]


def _to_table_indices(codes: Array, table: tuple[int, ...]) -> Array:
    index_by_code = np.zeros(256, "u1")
    index_by_code[list(table)] = range(len(table))
    return index_by_code[codes.view("u1")]


def _pack_nibbles(codes: Array) -> Array:
    """Pack two 4-bit codes per byte, the first in the low nibble. Only the low byte of each result is valid."""
    pairs = np.ascontiguousarray(codes).view("<u2") & 0x0F0F
    return pairs | pairs >> 4


def _concatenate_factors(chunks: tuple[BlockFactor, ...], leading_shape: Shape) -> Value:
    stored = np.concatenate([chunk.stored for chunk in chunks])
    dtype = chunks[0].float8 or ov.Type(stored.dtype).get_type_name()
    return copy_to_constant(stored, dtype, (*leading_shape, stored.size // to_int(multiply_dims(leading_shape))))


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor()
