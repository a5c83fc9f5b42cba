"""The memory layout of a weight type for the kernels: how NumPy packs it, and how the machine code unpacks it.

A panel is two vectors of rows, interleaved so that each field of a block is one load for a whole vector. A block has
the type's scale and offset, and then one chunk for each 32 columns. A chunk has the codes as bit planes, and any
integer factors of the scale and the offset. No value changes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from op_table.ggml.blocks import LAYOUTS, Array, BlockFactor, BlockLayout, UnpackedBlocks
from op_table.ggml.types import Type
from op_table.kernels.codegen import F16, F32, I8, I16, I32, FunctionBuilder, IRValue, fill_vector, get_field_offset
from op_table.kernels.instruction_sets import DotProduct, InstructionSet

SUPPORTED_TYPES = frozenset(
    ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4")
)
CHUNK_COLUMNS = 32
STEP_COLUMNS = 4  # the bytes in a lane
PANEL_VECTORS = 2


class BitPlane(NamedTuple):
    """`bit_count` bits of each code, from bit `shift`. A byte holds that field of several consecutive steps."""

    bit_count: int
    shift: int

    @property
    def name(self) -> str:
        return f"codes_{self.shift}"

    @property
    def steps_per_word(self) -> int:
        return 8 // self.bit_count


@dataclass(frozen=True)
class WeightFormat:
    type: Type
    isa: InstructionSet

    @property
    def name(self) -> str:
        return f"{self.type.name}_{self.isa.name}"

    @property
    def panel_rows(self) -> int:
        return PANEL_VECTORS * self.isa.lane_count

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return self._layout.group_size

    @property
    def has_offsets(self) -> bool:
        return bool(self._sample.offset)

    @cached_property
    def dot_product(self) -> DotProduct:
        codes = self._layout.codes
        step_count = self.group_size // STEP_COLUMNS
        return self.isa.create_dot_product(min(codes) - self._center, max(codes) - self._center, step_count)

    @cached_property
    def chunk_dtype(self) -> np.dtype[Any]:
        fields = [(plane.name, "u4", (plane.bit_count, self.panel_rows)) for plane in self._planes]
        shape = CHUNK_COLUMNS // self.group_size, self.panel_rows
        return np.dtype(fields + [(name, "i1", shape) for name, factors in _list_factors(self._sample) if factors[1:]])

    @cached_property
    def block_dtype(self) -> np.dtype[Any]:
        fields = [(name, factors[0].stored.dtype, (self.panel_rows,)) for name, factors in _list_factors(self._sample)]
        return np.dtype([*fields, ("chunks", self.chunk_dtype, (self.type.block_size // CHUNK_COLUMNS,))])

    def pack_panels(self, blocks: Array, panels: Array) -> None:
        """Fill `panels`, [panels, blocks] of `block_dtype`, from ggml's `blocks`, [rows, blocks, bytes per block]."""
        if padding_rows := len(panels) * self.panel_rows - len(blocks):
            blocks = np.pad(blocks, [(0, padding_rows), (0, 0), (0, 0)])
        unpacked = self._layout.unpack_blocks(blocks.reshape(-1, self.type.block_bytes))
        chunks = panels["chunks"]

        def interleave_rows(values: Array) -> Array:
            """Return [panels, blocks, chunks, values per chunk, rows]."""
            return np.moveaxis(values.reshape(len(panels), self.panel_rows, *chunks.shape[1:], -1), 1, -1)

        for name, (block_factor, *group_factors) in _list_factors(unpacked):
            panels[name] = block_factor.stored.reshape(len(panels), self.panel_rows, -1).swapaxes(1, 2)
            for factor in group_factors:
                chunks[name] = interleave_rows(factor.stored)
        # With the step as the outermost axis, each operation below runs over contiguous memory.
        steps = np.ascontiguousarray(np.moveaxis(interleave_rows(self._encode_codes(unpacked.codes).view("u4")), 3, 0))
        for plane in self._planes:
            fields = steps if len(self._planes) == 1 else steps >> plane.shift & 0x01010101 * (2**plane.bit_count - 1)
            for index, (word, *later_fields) in enumerate(np.split(fields, plane.bit_count)):
                for position, field in enumerate(later_fields, 1):
                    word |= field << position * plane.bit_count
                chunks[plane.name][..., index, :] = word

    def load_codes(self, builder: FunctionBuilder, chunk: IRValue, step: int, vector: int) -> IRValue:
        """Return the biased codes of one step, as a vector of bytes."""
        lane_count = self.isa.lane_count
        word_type = ir.VectorType(I16, 2 * lane_count)  # x86 has no shift of bytes
        codes = word_type(None)
        for plane in self._planes:
            index, position = divmod(step, plane.steps_per_word)
            offset = get_field_offset(self.chunk_dtype, plane.name) + 4 * (
                index * self.panel_rows + vector * lane_count
            )
            word = builder.load_value(word_type, chunk, offset)
            distance = plane.shift - position * plane.bit_count
            word = (builder.shl if distance > 0 else builder.lshr)(
                word, fill_vector(I16, word_type.count, abs(distance))
            )
            mask = fill_vector(I16, word_type.count, 0x0101 * (2**plane.bit_count - 1) << plane.shift)
            codes = builder.or_(codes, builder.and_(word, mask))
        codes = builder.bitcast(codes, ir.VectorType(I8, 4 * lane_count))
        if isinstance(table := self._layout.codes, tuple):
            return self.isa.lookup_bytes(builder, [code + self.dot_product.bias for code in table], codes)
        return codes

    def load_block_factors(self, builder: FunctionBuilder, block: IRValue, vector: int) -> dict[str, IRValue]:
        """Return the block's "scale", and its "offset" if it has one, in f32."""
        lane_count = self.isa.lane_count
        float_type = ir.VectorType(F32, lane_count)
        values = {}
        for name, (factor, *_) in _list_factors(self._sample):
            offset = get_field_offset(self.block_dtype, name) + vector * lane_count * factor.stored.itemsize
            if factor.float8:  # E8M0, which is the exponent field of an f32
                exponents = builder.load_value(ir.VectorType(I8, lane_count), block, offset)
                bits = builder.shl(
                    builder.zext(exponents, ir.VectorType(I32, lane_count)), fill_vector(I32, lane_count, 23)
                )
                values[name] = builder.bitcast(bits, float_type)
            else:
                values[name] = builder.fpext(
                    builder.load_value(ir.VectorType(F16, lane_count), block, offset), float_type
                )
        if self._layout.scale_multiplier != 1:
            values["scale"] = builder.fmul(values["scale"], fill_vector(F32, lane_count, self._layout.scale_multiplier))
        return values

    def load_group_factors(
        self, builder: FunctionBuilder, block_factors: dict[str, IRValue], chunk: IRValue, group: int, vector: int
    ) -> dict[str, IRValue]:
        """Return the factors of one group of the chunk, for which value = scale * unbiased code + offset."""
        lane_count = self.isa.lane_count
        values = dict(block_factors)
        for name in (name for name in values if name in (self.chunk_dtype.names or ())):
            offset = get_field_offset(self.chunk_dtype, name) + group * self.panel_rows + vector * lane_count
            integers = builder.load_value(ir.VectorType(I8, lane_count), chunk, offset)
            values[name] = builder.fmul(values[name], builder.sitofp(integers, values[name].type))
        if self._center:
            center = fill_vector(F32, lane_count, self._center)
            values["offset"] = builder.multiply_add(values["scale"], center, values["offset"])
        return values

    @property
    def _layout(self) -> BlockLayout:
        return LAYOUTS[self.type.name]

    @cached_property
    def _sample(self) -> UnpackedBlocks:
        """One unpacked block, which shows the factors that the type has."""
        return self._layout.unpack_blocks(np.zeros((1, self.type.block_bytes), "u1"))

    @property
    def _center(self) -> int:
        """The amount that moves from the codes to the offset, so that sums of 5-bit codes fit in 16 bits."""
        return 16 if self._layout.codes == range(32) and not self.isa.has_vnni else 0

    @property
    def _planes(self) -> list[BitPlane]:
        bit_count = (len(self._layout.codes) - 1).bit_length()
        low_bit_count = 1 << bit_count.bit_length() - 1
        high_planes = [BitPlane(bit_count - low_bit_count, low_bit_count)] if bit_count > low_bit_count else []
        return [BitPlane(low_bit_count, 0), *high_planes]

    def _encode_codes(self, codes: Array) -> Array:
        """Return the stored bits of each code: its index in the type's table, or the biased code."""
        if isinstance(table := self._layout.codes, tuple):
            indices = np.zeros(256, "u1")
            indices[list(table)] = range(len(table))
            return np.frombuffer(codes.tobytes().translate(indices.tobytes()), "u1").reshape(codes.shape)
        return codes.view("u1") + np.uint8(self.dot_product.bias - self._center)


def _list_factors(blocks: UnpackedBlocks) -> list[tuple[str, tuple[BlockFactor, ...]]]:
    return [(name, factors) for name, factors in (("scale", blocks.scale), ("offset", blocks.offset)) if factors]
