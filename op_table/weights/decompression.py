"""Decompression patterns for weights. Quantized weights stay packed, in a pattern that plugins fuse into a MatMul."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from op_table.emit import gather, matmul, reduce
from op_table.ggml.blocks import LAYOUTS
from op_table.ggml.dims import Dim, to_int
from op_table.ggml.tensor import Tensor
from op_table.numerics import to_compute_type
from op_table.target import Target, WeightLayout
from op_table.value import Value
from op_table.weights.constants import alias_constant, copy_to_constant, strip_leading_ones
from op_table.weights.offset_columns import append_group_sums, split_offsets
from op_table.weights.packing import PackedConstants, get_code_bits, pack_constants

_matmul_transposed = partial(matmul, transpose_b=True)


class PackedWeight(PackedConstants):
    """A quantized weight. Each use emits a separate pattern, because a plugin fuses only unshared operations."""

    def decompress_weight(self) -> Value:
        """Return all values of the weight, in f32."""
        if self._has_offset_columns:
            return self._add_offsets(self._emit_scaled_matrix(), None)
        groups = self._emit_scaled_groups()
        offsets = self._emit_offsets()
        return (groups + offsets[..., None] if offsets else groups).reshape(*self.shape)

    def emit_matmul(self, x: Value, multiply_matrices: Callable[[Value, Value], Value] = _matmul_transposed) -> Value:
        """Return `x @ self.T`.

        A zero point cannot represent a block's minimum, so the offsets are multiplied by the group sums of `x`.
        """
        if self._has_offset_columns:
            matrix = self._emit_scaled_matrix()
            extended = append_group_sums(x, self._sum_groups(x), matrix.shape[-1], self._group_size)
            return multiply_matrices(extended, matrix)
        result = multiply_matrices(x, self._emit_scaled_matrix())
        return result + multiply_matrices(self._sum_groups(x), offsets) if (offsets := self._emit_offsets()) else result

    def gather_rows(self, indices: Value) -> Value:
        """Return the rows at `indices`. The plugin fuses the Gather, so the other rows are not decompressed."""
        rows = gather(self._emit_scaled_matrix(), indices, 0)
        offsets = self._emit_offsets()
        return self._add_offsets(rows, offsets and gather(offsets, indices, 0))

    def gather_packed_rows(self, indices: Value) -> Value:
        """Gather `indices` along axis 0 before decompressing, for a plugin that would not fuse `gather_rows`."""
        # The CPU plugin computes incorrect results if one Constant of 4-bit codes feeds this Gather and a tied MatMul.
        codes = gather(alias_constant(self.codes), indices, 0)
        scale = tuple(gather(factor, indices, 0) for factor in self.scale)
        offset = tuple(gather(factor, indices, 0) for factor in self.offset)
        return replace(
            self, shape=(*indices.shape, *self.shape[1:]), codes=codes, scale=scale, offset=offset
        ).decompress_weight()

    @property
    def _group_size(self) -> int:
        return to_int(self.codes.shape[-1])

    @property
    def _has_offset_columns(self) -> bool:
        """Whether the offsets are stored among the codes, as `offset_columns` describes."""
        return self.codes.shape[-2] * self._group_size != self.shape[-1]

    def _sum_groups(self, x: Value) -> Value:
        return reduce("Sum", x.reshape(*x.shape[:-1], -1, self._group_size)).reshape(*x.shape[:-1], -1)

    def _add_offsets(self, rows: Value, offsets: Value | None) -> Value:
        if self._has_offset_columns:
            rows, offsets = split_offsets(rows, to_int(self.shape[-1]) // self._group_size, self._group_size)
        if not offsets:
            return rows
        return (rows.reshape(*offsets.shape, self._group_size) + offsets[..., None]).reshape(*rows.shape)

    def _emit_scaled_matrix(self) -> Value:
        return self._emit_scaled_groups().reshape(*self.shape[:-1], -1)

    def _emit_scaled_groups(self) -> Value:
        codes = gather(self.lookup_table, self.codes.astype("i32"), 0) if self.lookup_table else self.codes
        return codes.astype("f32") * self._emit_scales()[..., None]

    def _emit_offsets(self) -> Value | None:
        """Return the offsets, shaped [..., rows, groups], or None if the type has none."""
        if not self.offset:
            return None
        offsets = self._multiply_factors(self.offset)
        return offsets + self._emit_scales() * self.code_midpoint if self.code_midpoint else offsets

    def _emit_scales(self) -> Value:
        return self._multiply_factors(self.scale) * self.scale_multiplier

    def _multiply_factors(self, factors: tuple[Value, ...]) -> Value:
        result = to_compute_type(factors[0])
        for factor in factors[1:]:
            result = result * factor.astype("f32")
        return result.reshape(*self.codes.shape[:-1])


def pack_weight(tensor: Tensor, target: Target) -> PackedWeight:
    return PackedWeight(**vars(pack_constants(tensor, target)))


def create_dense_constant(tensor: Tensor) -> Value:
    """Return a weight whose block size is 1 as a constant of its storage type. An f8 weight is converted to f32."""
    shape = strip_leading_ones(tensor.shape)
    blocks = tensor.read_blocks()
    if tensor.type.name == "f8_e4m3":
        return copy_to_constant(blocks, "f8e4m3", shape).astype("f32")
    return copy_to_constant(blocks, tensor.type.name, shape)


def estimate_constant_bytes(tensor: Tensor, weight_layout: WeightLayout | None = None) -> Dim:
    """Estimate the number of bytes that the weight `tensor` occupies in a compiled model."""
    layout = LAYOUTS.get(tensor.type.name)
    if layout and weight_layout is WeightLayout.ROW_SCALES:
        return tensor.size + 2 * tensor.ne[1] * tensor.ne[2] * tensor.ne[3]
    return tensor.size * get_code_bits(layout) // 8 + tensor.size * 4 // layout.group_size if layout else tensor.nbytes
