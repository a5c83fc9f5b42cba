"""How the CPU plugin stores a block of the paged KV cache: as floats, or as 8-bit or 4-bit codes."""

from abc import ABC, abstractmethod
from typing import NoReturn

import numpy as np
import openvino as ov

from op_table.errors import UnsupportedError
from op_table.ggml.blocks import Array, decode_blocks, to_bf16
from op_table.ggml.types import BF16
from op_table.kernels.kv_pools import BLOCK_TOKENS

_PARAMETER_BYTES = 8  # a scale and a zero point, in f32


class BlockFormat(ABC):
    """Converts between the blocks of a pool and floats of shape [blocks, heads, tokens per block, head size]."""

    def __init__(self, port: ov.ConstOutput) -> None:
        self._element_type = port.element_type
        self._bit_count = port.element_type.bitwidth
        self._shape = [size.get_length() for size in port.partial_shape[1:]]

    @property
    def row_shape(self) -> list[int]:
        """[heads, head size]"""
        return [self._shape[0], self._shape[2]]

    def allocate_pool(self, block_count: int) -> Array:
        """Unwritten pages of zeros take no memory."""
        *outer_shape, width = self._shape
        dtype = self._element_type.to_dtype()
        return np.zeros([block_count, *outer_shape, width * self._bit_count // (8 * dtype.itemsize)], dtype)

    def wrap_pool(self, pool: Array) -> ov.Tensor:
        return ov.Tensor(pool, ov.Shape([len(pool), *self._shape]), self._element_type)

    @abstractmethod
    def decode_blocks(self, blocks: Array) -> Array:
        """Return the values of `blocks`, in f16 or f32."""

    @abstractmethod
    def encode_blocks(self, values: Array) -> Array:
        """Return the blocks that hold `values`."""


class _FloatFormat(BlockFormat):
    def decode_blocks(self, blocks: Array) -> Array:
        return decode_blocks(BF16, blocks[..., None].view("u1")) if self._element_type == ov.Type.bf16 else blocks

    def encode_blocks(self, values: Array) -> Array:
        return to_bf16(values).view("f2") if self._element_type == ov.Type.bf16 else values


class _OpaqueFormat(BlockFormat):
    """A type that only the user's `config` selects, and only the plugin reads."""

    def decode_blocks(self, blocks: Array) -> NoReturn:
        raise UnsupportedError(f"a KV cache in {self._element_type.get_type_name()} cannot be saved or restored")

    def encode_blocks(self, values: Array) -> NoReturn:
        self.decode_blocks(values)


class _QuantizedFormat(BlockFormat):
    """A value is (code - zero point) * scale. Of two 4-bit codes in a byte, the first has the high bits."""

    def _quantize_values(self, values: Array, axis: int) -> tuple[Array, Array]:
        """Return the bytes of the scales and zero points, concatenated on `axis`, and the packed codes."""
        values = np.ascontiguousarray(values, "f4")
        minima = values.min(axis, keepdims=True)
        scales = np.ptp(values, axis, keepdims=True) / (2**self._bit_count - 1)
        scales[scales == 0] = 1
        codes = np.rint((values - minima) / scales).astype("u1")
        packed_codes = codes if self._bit_count == 8 else codes[..., ::2] << 4 | codes[..., 1::2]
        return np.concatenate([scales, -minima / scales], axis).view("u1"), packed_codes

    def _dequantize_codes(self, parameters: Array, packed_codes: Array, axis: int) -> Array:
        codes = packed_codes
        if self._bit_count == 4:
            codes = np.stack([codes >> 4, codes & 15], -1).reshape(*codes.shape[:-1], -1)
        scales, zero_points = np.split(np.ascontiguousarray(parameters).view("f4"), 2, axis)
        values: Array = (codes - zero_points) * scales
        return values


class _ByTokenFormat(_QuantizedFormat):
    """A token's row is a series of groups. Each has a scale, a zero point and then its codes."""

    def __init__(self, port: ov.ConstOutput, group_size: int) -> None:
        super().__init__(port)
        parameter_width = _PARAMETER_BYTES * 8 // self._bit_count
        self._group_count = self._shape[2] // (group_size + parameter_width) if group_size else 1
        self._head_size = self._shape[2] - self._group_count * parameter_width

    @property
    def row_shape(self) -> list[int]:
        return [self._shape[0], self._head_size]

    def decode_blocks(self, blocks: Array) -> Array:
        groups = blocks.reshape(*blocks.shape[:3], self._group_count, -1)
        values = self._dequantize_codes(groups[..., :_PARAMETER_BYTES], groups[..., _PARAMETER_BYTES:], axis=-1)
        return values.reshape(*blocks.shape[:3], -1)

    def encode_blocks(self, values: Array) -> Array:
        groups = values.reshape(*values.shape[:3], self._group_count, -1)
        return np.concatenate(self._quantize_values(groups, axis=-1), -1).reshape(*values.shape[:3], -1)


class _ByChannelFormat(_QuantizedFormat):
    """A head's block has the scale of each channel, the zero point of each channel, and then each token's codes."""

    def decode_blocks(self, blocks: Array) -> Array:
        parameters = blocks[:, :, :-BLOCK_TOKENS].reshape(*blocks.shape[:2], 2, -1)
        return self._dequantize_codes(parameters, blocks[:, :, -BLOCK_TOKENS:], axis=2)

    def encode_blocks(self, values: Array) -> Array:
        parameters, codes = self._quantize_values(values, axis=2)
        return np.concatenate([parameters.reshape(*codes.shape[:2], -1, codes.shape[3]), codes], 2)


def read_block_format(model: ov.CompiledModel, port: ov.ConstOutput) -> BlockFormat:
    """`port` is the input `key_cache.N` or `value_cache.N` of `model`."""
    if port.element_type.is_real():
        return _FloatFormat(port)
    if port.element_type not in (ov.Type.u8, ov.Type.u4):
        return _OpaqueFormat(port)
    if port.partial_shape[2].get_length() > BLOCK_TOKENS:
        return _ByChannelFormat(port)
    return _ByTokenFormat(port, model.get_property(f"{port.any_name.partition('.')[0].upper()}_GROUP_SIZE"))
