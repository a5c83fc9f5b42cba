"""Pooling."""

from dataclasses import replace

import numpy as np

from op_table.context import Op
from op_table.emit import maximum, minimum
from op_table.ggml.functions.enums import decode_enum
from op_table.ggml.functions.resampling import POOL_MODES
from op_table.ggml.functions.sliding_window import SlidingWindow, create_sliding_window
from op_table.ops.pad import pad_axes
from op_table.registry import translates
from op_table.value import Value, arange, node

_MIN_F32 = float(np.finfo("f4").min)  # ggml's initial value for a maximum, so the result is never -inf


@translates("POOL_1D")
def pool_1d(op: Op) -> Value:
    """Compute the maximum or mean of each window along a row. The mean excludes padding."""
    params = op.params
    x = op.input(0)
    mode = decode_enum(op.node.op, params.kind, POOL_MODES)
    window = create_sliding_window(op.node.op, x.shape[3], params.k0, params.s0, params.p0)
    pooled = _emit_pool(mode, x.reshape(1, -1, window.length), [window])
    if mode == "max" or window.pad_after <= 0:
        return pooled
    start = arange(op.shape[3]) * window.stride - window.pad_before
    n_unpadded = minimum(start + window.kernel_size, window.length) - maximum(start, 0)
    return pooled * (window.kernel_size / maximum(n_unpadded, 1).astype("f32"))


@translates("POOL_2D")
def pool_2d(op: Op) -> Value:
    """Compute the maximum or mean of each window in a matrix. The mean includes padding, as zeros."""
    params = op.params
    x = op.input(0)
    windows = []
    for i, window_params in ((2, (params.k1, params.s1, params.p1)), (3, (params.k0, params.s0, params.p0))):
        window = create_sliding_window(op.node.op, x.shape[i], *window_params)
        # ggml computes the result's size from a padding that may end in .5, but stores only the integer part.
        windows.append(window if window.count == op.shape[i] else replace(window, pad_after=window.pad_after + 1))
    return _emit_pool(decode_enum(op.node.op, params.kind, POOL_MODES), x, windows)


def _emit_pool(mode: str, x: Value, windows: list[SlidingWindow]) -> Value:
    # OpenVINO's built-in padding does not allow a window that lies entirely in the padding.
    x = pad_axes(x, [(window.pad_before, window.pad_after) for window in windows], _MIN_F32 if mode == "max" else 0)
    shape = (*x.shape[:2], *(window.count for window in windows))
    attributes = {
        "kernel": [window.kernel_size for window in windows],
        "strides": [window.stride for window in windows],
        "pads_begin": [0] * len(windows),
        "pads_end": [0] * len(windows),
        "rounding_type": "floor",
        "auto_pad": "explicit",
    }
    if mode == "max":
        return maximum(node("MaxPool", x, shape=shape, opset=1, **attributes), _MIN_F32)
    return node("AvgPool", x, shape=shape, opset=1, **attributes, **{"exclude-pad": False})
