"""The block layout of each quantized type: value = code * scale + offset, with integer codes."""

__lazy_modules__ = ["gguf"]  # slow to import, and only rare types need it

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from op_table.ggml.types import Type

type Array = NDArray[Any]


@dataclass(frozen=True)
class BlockFactor:
    """One factor of a scale or offset, shaped [blocks, n]. Each value applies to 1/n of its block."""

    stored: Array
    float8: str | None = None  # set when `stored` holds the bits of "f8e4m3" or "f8e8m0" numbers

    def to_f32(self) -> Array:
        return _FLOAT8_TABLES[self.float8][self.stored] if self.float8 else self.stored.astype("f4")


@dataclass(frozen=True)
class UnpackedBlocks:
    """Unpacked blocks. Scales and offsets stay factored as ggml stores them: no 16-bit type holds their products."""

    codes: Array  # int8 [blocks, block size]
    scale: tuple[BlockFactor, ...]
    offset: tuple[BlockFactor, ...] = ()


@dataclass(frozen=True)
class BlockLayout:
    unpack_blocks: Callable[[Array], UnpackedBlocks]
    group_size: int  # the number of codes that share a scale
    codes: range | tuple[int, ...]  # every code that can occur
    scale_multiplier: float = 1  # a constant factor of every scale


def decode_blocks(type_: Type, blocks: Array) -> Array:
    """Decode `blocks`, shaped [..., blocks per row, bytes per block], to values shaped [..., values per row]."""
    shape = (*blocks.shape[:-2], blocks.shape[-2] * type_.block_size)
    if type_.name == "f8_e4m3":
        return _FLOAT8_TABLES["f8e4m3"][blocks].reshape(shape)
    if type_.dtype:
        values = np.ascontiguousarray(blocks).view(type_.dtype).reshape(shape)
        return (values.astype("u4") << 16).view("f4") if type_.name == "bf16" else values
    layout = LAYOUTS[type_.name]
    unpacked = layout.unpack_blocks(blocks.reshape(-1, type_.block_bytes))
    values = unpacked.codes * _expand_factors(unpacked.scale, type_.block_size) * np.float32(layout.scale_multiplier)
    return (values + _expand_factors(unpacked.offset, type_.block_size) if unpacked.offset else values).reshape(shape)


def to_bf16(values: Array) -> Array:
    """Return the bits of the bf16 numbers nearest to `values`."""
    bits = values.astype("f4").view("u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")


def _expand_factors(factors: tuple[BlockFactor, ...], width: int) -> Any:
    return math.prod(np.repeat(factor.to_f32(), width // factor.stored.shape[1], 1) for factor in factors)


def _build_e4m3_table() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitude = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    magnitude[127] = np.nan
    return np.concatenate([magnitude, -magnitude]).astype("f4")


_FLOAT8_TABLES = {
    "f8e4m3": _build_e4m3_table(),
    "f8e8m0": np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype("f4"),
}


def _unpack_fields(data: Array, bits: int, span: int) -> Array:
    """Unpack fields of `bits` bits in ggml's order: the lowest field of `span` bytes, then their next field, etc."""
    n, width = data.shape
    # Shifting multi-byte words is several times faster than shifting single bytes.
    word = np.dtype(f"u{min(span, 8)}")
    words = np.ascontiguousarray(data).view(word).reshape(-1, span // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, "u1").view(word)[0]
    planes = np.stack([((words >> shift) & mask).view(f"V{span}") for shift in range(0, 8, bits)], 1)
    return planes.view("i1").reshape(n, width * 8 // bits)


def _read_f16(blocks: Array, byte_offset: int) -> BlockFactor:
    return BlockFactor(blocks[:, byte_offset : byte_offset + 2].view("f2"))


def _unpack_5bit_codes(data: Array) -> Array:
    return _unpack_fields(data[:, 4:], 4, 16) + np.unpackbits(data[:, :4], axis=1, bitorder="little").view("i1") * 16


def _unpack_q2_k(blocks: Array) -> UnpackedBlocks:
    scale, minimum = np.hsplit(_unpack_fields(blocks[:, :16], 4, 16), 2)
    return UnpackedBlocks(
        _unpack_fields(blocks[:, 16:80], 2, 32),
        (_read_f16(blocks, 80), BlockFactor(scale)),
        (_read_f16(blocks, 82), BlockFactor(-minimum)),
    )


def _unpack_q3_k(blocks: Array) -> UnpackedBlocks:
    scale = _unpack_fields(blocks[:, 96:104], 4, 8) + _unpack_fields(blocks[:, 104:108], 2, 4) * 16 - 32
    return UnpackedBlocks(
        _unpack_fields(blocks[:, 32:96], 2, 32) + _unpack_fields(blocks[:, :32], 1, 32) * 4 - 4,
        (_read_f16(blocks, 108), BlockFactor(scale)),
    )


def _unpack_k_scales(blocks: Array, codes: Array) -> UnpackedBlocks:
    """Combine `codes` with the eight 6-bit scales and minima that are packed in 12 bytes of each block.

    The top two bits of the last four are stored in the bytes of the first four.
    """
    low = np.hsplit(_unpack_fields(blocks[:, 12:16], 4, 4), 2)
    scale, minimum = (
        np.hstack([first & 63, first >> 6 << 4 | last.view("u1")]).view("i1")
        for first, last in zip((blocks[:, 4:8], blocks[:, 8:12]), low, strict=True)
    )
    return UnpackedBlocks(
        codes, (_read_f16(blocks, 0), BlockFactor(scale)), (_read_f16(blocks, 2), BlockFactor(-minimum))
    )


def _unpack_q6_k(blocks: Array) -> UnpackedBlocks:
    codes = _unpack_fields(blocks[:, :128], 4, 64) + _unpack_fields(blocks[:, 128:192], 2, 32) * 16 - 32
    return UnpackedBlocks(codes, (_read_f16(blocks, 208), BlockFactor(blocks[:, 192:208].view("i1"))))


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the E2M1 numbers


def _lookup_codes(table: tuple[int, ...], indices: Array) -> Array:
    # bytes.translate works like NumPy's `take`, but does not convert the indices to 64 bits.
    codes = indices.tobytes().translate(np.array(table, "i1").tobytes().ljust(256))
    return np.frombuffer(codes, "i1").reshape(indices.shape)


def _unpack_iq4_xs(blocks: Array) -> UnpackedBlocks:
    scale = _unpack_fields(blocks[:, 4:8], 4, 1) + _unpack_fields(blocks[:, 2:4], 2, 1) * 16 - 32
    return UnpackedBlocks(
        _lookup_codes(_IQ4, _unpack_fields(blocks[:, 8:], 4, 16)), (_read_f16(blocks, 0), BlockFactor(scale))
    )


def _unpack_nvfp4(blocks: Array) -> UnpackedBlocks:
    scale = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F)  # ggml reads NaN as zero, and ignores the sign bit
    return UnpackedBlocks(_lookup_codes(_FP4, _unpack_fields(blocks[:, 4:], 4, 8)), (BlockFactor(scale, "f8e4m3"),))


def _create_codebook_unpacker(
    name: str, read_scale: Callable[[Array], tuple[BlockFactor, ...]]
) -> Callable[[Array], UnpackedBlocks]:
    """Return an unpacker that recovers each code by dividing its dequantized value by its scale.

    This is for types with large codebooks, which the `gguf` package provides.
    """

    def unpack_blocks(blocks: Array) -> UnpackedBlocks:
        values = gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[name.upper()])
        scale = read_scale(blocks)
        divisor = _expand_factors(scale, values.shape[1]) * np.float32(LAYOUTS[name].scale_multiplier)
        return UnpackedBlocks(np.rint(values / np.where(divisor == 0, 1, divisor)).astype("i1"), scale)

    return unpack_blocks


def _create_odd_scale_unpacker(name: str, read_steps: Callable[[Array], Array]) -> Callable[[Array], UnpackedBlocks]:
    """Return an unpacker for a codebook type whose scale is the block's leading f16 times `2 * step + 1`."""
    return _create_codebook_unpacker(
        name, lambda blocks: (_read_f16(blocks, 0), BlockFactor(read_steps(blocks) * 2 + 1))
    )


def _read_iq1_m_scale(blocks: Array) -> tuple[BlockFactor, ...]:
    words = blocks[:, 48:].view("u2")  # each has four 3-bit steps, and 4 bits of the block's f16 scale in its top bits
    block_scale = (words >> 12 << np.arange(0, 16, 4, dtype="u2")).sum(1, "u2", keepdims=True).view("f2")
    steps = (words[..., None] >> np.arange(0, 12, 3, dtype="u2") & 7).reshape(len(blocks), 16).astype("u1")
    return BlockFactor(block_scale), BlockFactor(steps * 2 + 1)


def _add_negatives(*magnitudes: int) -> tuple[int, ...]:
    return (*magnitudes, *(-m for m in magnitudes))


# Each lambda takes `b`, the bytes of the blocks, shaped [blocks, bytes per block].
LAYOUTS = {
    "q1_0": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_fields(b[:, 2:], 1, 1) * 2 - 1, (_read_f16(b, 0),)), 128, range(-1, 2)
    ),
    "q2_0": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_fields(b[:, 2:], 2, 1) - 1, (_read_f16(b, 0),)), 64, range(-1, 3)
    ),
    "q4_0": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_fields(b[:, 2:], 4, 16) - 8, (_read_f16(b, 0),)), 32, range(-8, 8)
    ),
    "q4_1": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_fields(b[:, 4:], 4, 16), (_read_f16(b, 0),), (_read_f16(b, 2),)), 32, range(16)
    ),
    "q5_0": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_5bit_codes(b[:, 2:]) - 16, (_read_f16(b, 0),)), 32, range(-16, 16)
    ),
    "q5_1": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_5bit_codes(b[:, 4:]), (_read_f16(b, 0),), (_read_f16(b, 2),)), 32, range(32)
    ),
    "q8_0": BlockLayout(lambda b: UnpackedBlocks(b[:, 2:].view("i1"), (_read_f16(b, 0),)), 32, range(-128, 128)),
    "q8_wide": BlockLayout(lambda b: UnpackedBlocks(b[:, 2:].view("i1"), (_read_f16(b, 0),)), 128, range(-128, 128)),
    "q2_K": BlockLayout(_unpack_q2_k, 16, range(4)),
    "q3_K": BlockLayout(_unpack_q3_k, 16, range(-4, 4)),
    "q4_K": BlockLayout(lambda b: _unpack_k_scales(b, _unpack_fields(b[:, 16:], 4, 32)), 32, range(16)),
    "q5_K": BlockLayout(
        lambda b: _unpack_k_scales(b, _unpack_fields(b[:, 48:], 4, 32) + _unpack_fields(b[:, 16:48], 1, 32) * 16),
        32,
        range(32),
    ),
    "q6_K": BlockLayout(_unpack_q6_k, 16, range(-32, 32)),
    "iq4_nl": BlockLayout(
        lambda b: UnpackedBlocks(_lookup_codes(_IQ4, _unpack_fields(b[:, 2:], 4, 16)), (_read_f16(b, 0),)), 32, _IQ4
    ),
    "iq4_xs": BlockLayout(_unpack_iq4_xs, 32, _IQ4),
    "mxfp4": BlockLayout(
        lambda b: UnpackedBlocks(
            _lookup_codes(_FP4, _unpack_fields(b[:, 1:], 4, 16)), (BlockFactor(b[:, :1], "f8e8m0"),)
        ),
        32,
        _FP4,
        1 / 2,
    ),
    "nvfp4": BlockLayout(_unpack_nvfp4, 16, _FP4, 1 / 2),
    "tq1_0": BlockLayout(_create_codebook_unpacker("tq1_0", lambda b: (_read_f16(b, 52),)), 256, range(-1, 2)),
    "tq2_0": BlockLayout(
        lambda b: UnpackedBlocks(_unpack_fields(b[:, :64], 2, 32) - 1, (_read_f16(b, 64),)), 256, range(-1, 3)
    ),
    "iq1_s": BlockLayout(
        _create_odd_scale_unpacker("iq1_s", lambda b: b[:, 35::2] >> 4 & 7), 32, _add_negatives(1, 7, 9), 1 / 8
    ),
    "iq1_m": BlockLayout(_create_codebook_unpacker("iq1_m", _read_iq1_m_scale), 16, _add_negatives(1, 7, 9), 1 / 8),
    "iq2_xxs": BlockLayout(
        _create_odd_scale_unpacker("iq2_xxs", lambda b: b[:, 9::8] >> 4), 32, _add_negatives(8, 25, 43), 1 / 8
    ),
    "iq2_xs": BlockLayout(
        _create_odd_scale_unpacker("iq2_xs", lambda b: _unpack_fields(b[:, 66:], 4, 1)),
        16,
        _add_negatives(8, 25, 43),
        1 / 8,
    ),
    "iq2_s": BlockLayout(
        _create_odd_scale_unpacker("iq2_s", lambda b: _unpack_fields(b[:, 74:], 4, 1)),
        16,
        _add_negatives(8, 25, 43),
        1 / 8,
    ),
    "iq3_xxs": BlockLayout(
        _create_odd_scale_unpacker("iq3_xxs", lambda b: b[:, 69::4] >> 4),
        32,
        _add_negatives(*range(4, 53, 8), 62),
        1 / 4,
    ),
    "iq3_s": BlockLayout(
        _create_odd_scale_unpacker("iq3_s", lambda b: _unpack_fields(b[:, 106:], 4, 1)),
        32,
        _add_negatives(*range(1, 16, 2)),
    ),
}
