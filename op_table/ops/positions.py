"""Ops whose values depend on element indices: ranges, sinusoids, diagonals and triangles."""

import math
import operator

import numpy as np

from op_table.context import Op
from op_table.emit import concat, cos, full, sin, where
from op_table.ggml.functions.enums import decode_enum
from op_table.ggml.functions.positions import TRIANGLE_MODES, compute_range_length
from op_table.registry import translates
from op_table.value import Value, arange, constant, node

_TRIANGLE_COMPARISONS = {
    "upper_diag": operator.ge,
    "upper": operator.gt,
    "lower_diag": operator.le,
    "lower": operator.lt,
}


@translates("ARANGE")
def translate_arange(op: Op) -> Value:
    """Generate `start + i * step`, up to but excluding `stop`."""
    params = op.params
    count = constant(compute_range_length(params.start, params.stop, params.step))
    # A float Range may accumulate its steps, and with them their rounding errors.
    return node("Range", constant(0), count, constant(1), output_type="i32").astype("f32") * params.step + params.start


@translates("TIMESTEP_EMBEDDING")
def timestep_embedding(op: Op) -> Value:
    """Compute the cosines, then the sines, of each timestep at decreasing frequencies. An odd width is zero-padded."""
    params = op.params
    timesteps = op.input(0)[0, 0, 0, :, None]
    if params.dim != op.shape[3] or params.max_period <= 0:
        raise ValueError(f"expected dim = {op.shape[3]} and max_period > 0, not {params.dim} and {params.max_period}")
    n_frequencies, n_padding = divmod(params.dim, 2)
    zeros = full((timesteps.shape[0], n_padding), 0)
    if n_frequencies == 0:
        return zeros
    angles = timesteps * np.exp(-math.log(params.max_period) * np.arange(n_frequencies, dtype="f4") / n_frequencies)
    return concat([cos(angles), sin(angles), zeros])


@translates("DIAG")
def diag(op: Op) -> Value:
    """Expand each row to a square diagonal matrix."""
    x = op.get_stored_input(0)
    columns = arange(x.shape[3])
    return where(columns.equals(columns[:, None]), x, 0)


@translates("TRI")
def tri(op: Op) -> Value:
    """Keep the upper or lower triangle of each matrix, with or without its diagonal, and zero the other elements."""
    x = op.get_stored_input(0)
    compare_indices = _TRIANGLE_COMPARISONS[decode_enum(op.node.op, op.params.mode, TRIANGLE_MODES)]
    return where(compare_indices(arange(x.shape[3]), arange(x.shape[2])[:, None]), x, 0)
