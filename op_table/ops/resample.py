"""Interpolation, one axis at a time. Coordinates are computed in f32, so that rounding selects ggml's neighbors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from op_table.context import Op
from op_table.emit import gather, reduce
from op_table.ggml.dims import Dim, divide_dims, multiply_dims, to_int
from op_table.ggml.functions.enums import decode_enum
from op_table.ggml.functions.resampling import ALIGN_CORNERS, ANTIALIAS, SCALE_MODES
from op_table.registry import translates
from op_table.value import Value, arange, constant

type FloatArray = NDArray[np.floating]
type Taps = tuple[FloatArray, FloatArray]  # source indices and their weights, each shaped [taps, output size]

_CUBIC_SLOPE = -0.75  # the slope of Keys's cubic kernel at a distance of 1


@dataclass(frozen=True)
class _AxisResize:
    """The resizing of one axis."""

    input_size: int
    output_size: int
    align_corners: bool  # align the first and last samples, instead of the outer edges of their cells

    @property
    def scale(self) -> np.float32:
        end_correction = 1 if self.align_corners and min(self.input_size, self.output_size) > 1 else 0
        return np.float32(self.output_size - end_correction) / np.float32(self.input_size - end_correction)

    @property
    def pixel_center(self) -> float:
        return 0 if self.align_corners else 0.5

    @property
    def source_coordinates(self) -> FloatArray:
        """The coordinate of each output sample on the input axis."""
        return (np.arange(self.output_size, dtype="f4") + self.pixel_center) / self.scale - self.pixel_center


@translates("UPSCALE")
def upscale(op: Op) -> Value:
    """Resize by nearest, bilinear or bicubic interpolation, with optional corner alignment and antialiasing."""
    x = op.input(0)
    mode_flags = op.params.mode
    mode = decode_enum(op.node.op, mode_flags & 0xFF, SCALE_MODES)
    align_corners = bool(mode_flags & ALIGN_CORNERS)
    compute_taps = {
        "bilinear": _compute_antialiased_taps if mode_flags & ANTIALIAS else _compute_linear_taps,
        "bicubic": _compute_cubic_taps,
    }.get(mode)
    for axis in (3, 2):
        size = op.shape[axis]
        if compute_taps:
            x = _resize_with_filter(x, axis, size, align_corners, compute_taps)
        else:
            x = _resize_nearest(x, axis, size, align_corners)
    return _resize_nearest(_resize_nearest(x, 1, op.shape[1]), 0, op.shape[0])


def _resize_nearest(x: Value, axis: int, size: Dim, align_corners: bool = False) -> Value:
    if size == x.shape[axis]:
        return x
    if not align_corners and (factor := divide_dims(size, x.shape[axis])):
        return gather(x, arange(size) // factor, axis)
    resize = _AxisResize(to_int(x.shape[axis]), to_int(size), align_corners)
    sources = np.arange(resize.output_size, dtype="f4") / resize.scale
    return gather(x, constant(np.minimum(sources, resize.input_size - 1)), axis)


def _resize_with_filter(
    x: Value, axis: int, size: Dim, align_corners: bool, compute_taps: Callable[[_AxisResize], Taps]
) -> Value:
    before = x.shape[:axis]
    input_size = x.shape[axis]
    after = x.shape[axis + 1 :]
    if size == input_size:
        return x
    indices, weights = compute_taps(_AxisResize(to_int(input_size), to_int(size), align_corners))
    samples = gather(
        x.reshape(multiply_dims(before), input_size, multiply_dims(after)),
        constant(indices.clip(0, to_int(input_size) - 1)),
        1,
    )
    return reduce("Sum", samples * weights[..., None], 1).reshape(*before, size, *after)


def _compute_linear_taps(resize: _AxisResize) -> Taps:
    indices = np.floor(resize.source_coordinates) + _create_tap_offsets(0, 2)
    return indices, 1 - abs(indices - resize.source_coordinates)


def _compute_cubic_taps(resize: _AxisResize) -> Taps:
    indices = np.floor(resize.source_coordinates) + _create_tap_offsets(-1, 3)
    distance = abs(indices - resize.source_coordinates)
    near = (distance - 1) * ((_CUBIC_SLOPE + 2) * distance**2 - distance - 1)
    far = _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2
    return indices, np.where(distance < 1, near, far)


def _compute_antialiased_taps(resize: _AxisResize) -> Taps:
    """Return a triangle filter that widens with the downscaling factor, normalized over the in-bounds taps."""
    source_coordinates = resize.source_coordinates
    radius = np.maximum(1 / resize.scale, np.float32(1))
    first, end = (
        np.floor(source_coordinates + 2 * resize.pixel_center + extent).clip(0, resize.input_size)
        for extent in (-radius, radius)
    )
    indices = first + _create_tap_offsets(0, int((end - first).max()))
    weights = np.maximum(1 - abs(indices - source_coordinates) / radius, 0) * (indices < end)
    return indices, weights / np.maximum(weights.sum(0), np.finfo("f4").tiny)


def _create_tap_offsets(start: int, stop: int) -> FloatArray:
    return np.arange(start, stop, dtype="f4")[:, None]
