"""Group offsets stored as extra columns of the packed matrix, which saves the CPU a second matmul and an addition.

A row's offsets are quantized to 8 bits: one segment of 8-bit codes, or two segments of 4-bit codes, of which the second
encodes the residual of the first. Each segment is padded to a multiple of the group size. In a matmul, each segment is
multiplied by the input's group sums.
"""

import numpy as np

from op_table.emit import concat, gather
from op_table.ggml.blocks import Array
from op_table.ggml.dims import Dim, to_int
from op_table.value import Value, constant


def count_offset_groups(n_groups: int, group_size: int, bits: int) -> int:
    """Return the number of groups that the offset columns add to a row."""
    return 8 // bits * -(-n_groups // group_size)


def append_offset_columns(codes: Array, scales: Array, offsets: Array, bits: int) -> tuple[Array, Array]:
    """Return `codes` and `scales` extended by the quantized `offsets`.

    `codes` is [rows, groups, group size]; `scales` and `offsets` have one value per group.
    """
    n_rows, n_groups, group_size = codes.shape
    max_code = 2 ** (bits - 1) - 1
    scales = scales.reshape(n_rows, n_groups)
    offsets = offsets.reshape(n_rows, n_groups)
    residual = np.pad(offsets, [(0, 0), (0, -n_groups % group_size)]).reshape(n_rows, -1, group_size)
    for _ in range(8 // bits):
        step = abs(residual).max(-1, keepdims=True) / max_code
        with np.errstate(invalid="ignore"):  # a non-finite offset propagates through `step`
            offset_codes = np.rint(residual / np.where(step == 0, 1, step)).astype("i1")
            residual = residual - offset_codes * step
        codes = np.concatenate([codes, offset_codes], 1)
        scales = np.concatenate([scales, step[..., 0]], 1)
    return codes, scales


def append_group_sums(x: Value, sums: Value, width: Dim, group_size: Dim) -> Value:
    """Return `x` extended by `sums` to `width`, the width of a matrix with offset columns."""
    n_groups = to_int(sums.shape[-1])
    if n_padding := -n_groups % to_int(group_size):  # the padding is multiplied by zero codes
        sums = gather(sums, constant(np.arange(n_groups + n_padding) % n_groups), len(sums.shape) - 1)
    return concat([x, *[sums] * (to_int(width - x.shape[-1]) // (n_groups + n_padding))])


def split_offsets(rows: Value, n_groups: int, group_size: int) -> tuple[Value, Value]:
    """Split dequantized `rows` into their weight columns and their offsets."""
    width = n_groups * group_size
    segment_length = n_groups + -n_groups % group_size
    first, *others = (
        rows[..., start : start + n_groups] for start in range(width, to_int(rows.shape[-1]), segment_length)
    )
    return rows[..., :width], sum(others, first)
