"""Converts float32 values to the ggml types that an import writes, and to `Q8_WIDE`."""

__lazy_modules__ = ["gguf"]

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from op_table.ggml.types import Q8_WIDE, Type

_CHUNK_SIZE = 1 << 16  # values per library call, so that its temporaries fit in the CPU cache
_SCALE_BYTES = 2
# By type: the code magnitude of a block's largest value, and the byte that encodes zeros.
_CODE_LAYOUTS = {"q8_0": (127, 0x00), "q8_wide": (127, 0x00), "q4_0": (8, 0x88)}


def quantize_values(values: NDArray[np.float32], type_: Type) -> NDArray[Any]:
    """Return a contiguous array whose bytes are `values` encoded as `type_`."""
    if type_.dtype:
        return np.ascontiguousarray(values, type_.dtype)
    flat_values = values.reshape(-1)
    chunks = np.split(flat_values, range(_CHUNK_SIZE, flat_values.size, _CHUNK_SIZE))
    with np.errstate(over="ignore", invalid="ignore"):  # the reciprocal of a subnormal scale can overflow
        encoded = np.concatenate([_quantize_chunk(chunk, type_) for chunk in chunks])
    _zero_subnormal_blocks(encoded.reshape(-1, type_.block_bytes), flat_values.reshape(-1, type_.block_size), type_)
    return encoded


def _quantize_chunk(chunk: NDArray[np.float32], type_: Type) -> NDArray[np.uint8]:
    if type_ == Q8_WIDE:  # Q8_0 with a larger block, which has no ggml type id
        return gguf.Q8_0.quantize_blocks(chunk.reshape(-1, type_.block_size)).reshape(-1)
    # `chunk` is flat because gguf.quantize splits a matrix into groups of 16 rows, which is slow for short rows.
    return gguf.quantize(chunk, gguf.GGMLQuantizationType(type_.id))


def _zero_subnormal_blocks(encoded: NDArray[np.uint8], blocks: NDArray[np.float32], type_: Type) -> None:
    """Zero the codes of blocks whose float32 scale is subnormal, where gguf's codes can depend on the platform."""
    max_code, zero_byte = _CODE_LAYOUTS[type_.name]
    indices = np.flatnonzero(encoded[:, :_SCALE_BYTES].view("<f2") == 0)
    is_subnormal = np.abs(blocks[indices]).max(axis=1) / max_code < np.finfo(np.float32).smallest_normal
    encoded[indices[is_subnormal], _SCALE_BYTES:] = zero_byte
