"""Reads and writes through a view, using only its geometry. Each tries the cheapest pattern first."""

from op_table.emit import concat, gather, scatter
from op_table.ggml.dims import Dim, Expr, Shape, multiply_dims
from op_table.ggml.geometry import Box, View
from op_table.value import Value, arange, emit_scalar


def read_view(buffer: Value, view: View) -> Value:
    """Return the elements of `buffer` that `view` covers. `buffer` may have any shape."""
    order = view.axis_order
    if _covers_buffer(view, buffer.size):
        selected = buffer
    elif box := view.to_box(buffer.size):
        selected = _slice_window(buffer, box)
        for axis, (start, size) in enumerate(zip(box.starts, box.sizes, strict=True)):
            selected = selected.slice(axis, start, size)
    else:
        return gather(buffer.reshape(-1), _compute_flat_indices(view), 0)
    return selected.reshape(*(view.shape[axis] for axis in order)).transpose(*map(order.index, range(len(order))))


def write_view(buffer: Value, view: View, update: Value, always_scatter: bool = False) -> Value:
    """Return `buffer`, in an unspecified shape, with the elements that `view` covers replaced by `update`."""
    if _covers_buffer(view, buffer.size):
        return _to_memory_order(view, update)
    box = view.to_box(buffer.size)
    if box is None:
        return scatter(buffer.reshape(-1), _compute_flat_indices(view).reshape(-1), update.reshape(-1), 0)
    update = _to_memory_order(view, update).reshape(*box.sizes)
    window = _replace_block(_slice_window(buffer, box), box.starts, update, always_scatter)
    if window.size == buffer.size:
        return window
    return _replace_block(buffer.reshape(-1), (box.origin,), window.reshape(-1), always_scatter)


def _to_memory_order(view: View, values: Value) -> Value:
    return values if view.is_dense else values.reshape(*view.shape).transpose(*view.axis_order)


def _covers_buffer(view: View, buffer_size: Dim) -> bool:
    """Return whether `view` covers the entire buffer, with its axes in any order."""
    order = view.axis_order
    ordered = View(tuple(view.shape[axis] for axis in order), tuple(view.strides[axis] for axis in order))
    return view.offset == 0 and view.size == buffer_size and ordered.is_dense


def _slice_window(buffer: Value, box: Box) -> Value:
    length = multiply_dims(box.base_shape)
    window = buffer if length == buffer.size else buffer.reshape(-1).slice(0, box.origin, length)
    return window.reshape(*box.base_shape)


def _replace_block(target: Value, starts: Shape, update: Value, always_scatter: bool, axis: int = 0) -> Value:
    """Return `target` with `update` written at `starts`, by recursing into the slice along each axis from `axis`."""
    if target.shape == update.shape:
        return update
    start = starts[axis]
    size = update.shape[axis]
    length = target.shape[axis]
    slab = _replace_block(target.slice(axis, start, size), starts, update, always_scatter, axis + 1)
    if size == length:
        return slab
    if always_scatter or isinstance(start, Expr) or isinstance(size, Expr):
        return scatter(target, arange(size) + start, slab, axis)
    end = start + size
    before = [target.slice(axis, 0, start)] if start else []
    after = [target.slice(axis, end, length - end)] if end != length else []
    return concat([*before, slab, *after], axis)


def _compute_flat_indices(view: View) -> Value:
    """Return the index of each element of `view` in the flattened buffer. This is valid for any view."""
    indices = emit_scalar(view.offset)
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size != 1:
            indices = indices + (arange(size) * stride).reshape(size, *[1] * (len(view.shape) - axis - 1))
    return indices.reshape(*view.shape)
