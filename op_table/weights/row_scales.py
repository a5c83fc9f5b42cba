"""Requantization to 8-bit codes with one scale per row, which an NPU multiplies by without decompressing them."""

import numpy as np

from op_table.ggml.blocks import Array

_MAX_CODE = 127


def quantize_rows(values: Array) -> tuple[Array, Array]:
    """Return the i8 codes of `values`, which is [rows, columns], and the f16 scale of each row. Overwrites `values`."""
    min_scales = np.maximum(values.max(1, keepdims=True), -values.min(1, keepdims=True)) / _MAX_CODE
    with np.errstate(invalid="ignore", over="ignore"):  # a non-finite value propagates through its row's scale
        scales = min_scales.astype("f2")
        scales = np.where(scales < min_scales, np.nextafter(scales, np.float16("inf")), scales)
        values /= np.where(scales == 0, 1, scales).astype("f4")
        return np.rint(values, out=values).astype("i1"), scales
