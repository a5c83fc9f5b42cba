"""Plots the elements of a buffer that one write replaces, and those that are read before and after it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from op_table.errors import InputError
from op_table.ggml import Tensor, to_int
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.functions.movement import get_updated_view
from op_table.ggml.geometry import View
from op_table.ggml.graph import Graph
from ov_frontend.explore.extras import import_extra
from ov_frontend.explore.figures import BLUE, ORANGE, Plot, escape_plot_text
from ov_frontend.explore.formatting import format_tensor_type

type Mask = NDArray[np.bool_]

_MAX_ELEMENTS = 1 << 28
_MAX_CELLS = 128  # per axis; a larger buffer has several elements per cell
_MAX_GRID_LINES = 32
# The operands that each write op reads. Its destination is also an operand, but is not read.
_READ_OPERANDS = {"CPY": slice(1), "SET_ROWS": slice(2), "SET": slice(1, None), "FILL": slice(0)}


def compute_access_masks(graph: Graph, write: Tensor) -> dict[str, Mask]:
    """Return masks of the buffer elements that are read before `write`, replaced by it, and read after it."""
    buffer = write.owner
    write_index = graph.nodes.index(write)
    if to_int(buffer.size) > _MAX_ELEMENTS:
        raise InputError(f"{buffer!r} is too large to plot (maximum {_MAX_ELEMENTS:,} elements)")
    return {
        "read before": _build_mask(buffer, _find_read_views(graph.nodes[:write_index], buffer)),
        "replaced": _build_mask(buffer, _find_written_views(write)),
        "read after": _build_mask(buffer, _find_read_views(graph.nodes[write_index + 1 :], buffer)),
    }


def plot_write(graph: Graph, write: Tensor, row_length: int | None) -> Plot:
    buffer = write.owner
    masks = compute_access_masks(graph, write)
    row_length = row_length or _infer_row_length(write)
    plot = Plot(8, 2.8)
    with plot.create_subplots(1, 3, sharey=True) as panels:
        for axes, (title, mask), color in zip(panels, masks.items(), (BLUE, ORANGE, BLUE), strict=True):
            _draw_mask(axes, np.pad(mask, (0, -mask.size % row_length)).reshape(-1, row_length), color)
            axes.set(title=f"{title}: {mask.sum():,} of {mask.size:,}", xlabel="element in the row")
        panels[0].set_ylabel("slot" if buffer.cache == "slots" and buffer.ne[2:] == (1, 1) else "row")
        plot.figure.suptitle(
            f"{escape_plot_text(write.op, 20)} into {escape_plot_text(buffer.name, 60)} {format_tensor_type(buffer)}"
        )
    return plot


def _find_read_views(nodes: Iterable[Tensor], buffer: Tensor) -> Iterator[View]:
    for node in nodes:
        operands = node.src[_READ_OPERANDS.get(node.op, slice(None))]
        for source in operands if node.has_effect else ():
            if source and source.owner is buffer:
                is_lookup = node.op == "GET_ROWS" and source is node.src[0]
                rows = _select_rows(source, node.src[1]) if is_lookup else None
                yield from [source.elements] if rows is None else rows


def _find_written_views(write: Tensor) -> list[View]:
    if write.op == "SET_ROWS":
        if (rows := _select_rows(write, write.src[1])) is None:
            raise InputError(
                f"the rows that {write!r} replaces are known only at run time; its index tensor needs data"
            )
        return rows
    if write.op in ("SET", "ACC") and (update := write.src[1]):
        return [get_updated_view(write, update).shift_offset(write.elements.offset)]
    return [write.elements]


def _select_rows(table: Tensor, indices: Tensor | None) -> list[View] | None:
    """Return the rows of `table` that `indices` selects, or None if `indices` has no data."""
    if indices is None or indices.owner.data is None:
        return None
    view = table.elements
    row_indices = decode_blocks(indices.type, indices.read_blocks()).reshape(-1, *map(to_int, indices.shape[2:]))
    outer, inner, length = map(to_int, view.shape[:3])
    return [
        View(
            view.shape[3:],
            view.strides[3:],
            view.offset + i * view.strides[0] + j * view.strides[1] + row * view.strides[2],
        )
        for i, j in np.ndindex(outer, inner)
        for row in row_indices[i % row_indices.shape[0], j % row_indices.shape[1]].tolist()
        if 0 <= row < length
    ]


def _build_mask(buffer: Tensor, views: Iterable[View]) -> Mask:
    mask = np.zeros(to_int(buffer.size), bool)
    for view in views:
        if view.size == 0:
            continue
        if min(map(to_int, (view.offset, *view.strides))) < 0 or to_int(view.end) > mask.size:
            raise InputError(f"a view of {buffer!r} is out of bounds")
        as_strided(mask[to_int(view.offset) :], [*map(to_int, view.shape)], [*map(to_int, view.strides)])[...] = True
    return mask


def _infer_row_length(write: Tensor) -> int:
    """Return the buffer's row length, or the largest stride of `write` if the buffer is one-dimensional."""
    buffer = write.owner
    view = write.elements
    if buffer.size != buffer.ne[0]:
        return to_int(buffer.ne[0])
    strides = [to_int(stride) for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]
    return max(strides) if max(strides, default=1) > 1 else to_int(view.size)


def _draw_mask(axes: Any, mask: Mask, color: str) -> None:
    """Draw `mask`. A cell has a lighter shade if only some of its elements are set."""
    any_set = mask
    all_set = mask
    for axis, length in enumerate(mask.shape):
        starts = np.arange(0, length, -(-length // _MAX_CELLS))
        any_set = np.logical_or.reduceat(any_set, starts, axis)
        all_set = np.logical_and.reduceat(all_set, starts, axis)
    colormap = import_extra("matplotlib.colors").ListedColormap(["#eceef1", (color, 0.55), color])
    n_rows, n_columns = mask.shape
    extent = (0, n_columns, n_rows - 0.5, -0.5)
    axes.imshow(
        any_set.astype(int) + all_set, colormap, vmin=0, vmax=2, extent=extent, aspect="auto", interpolation="none"
    )
    axes.locator_params(integer=True, nbins=5, min_n_ticks=1)
    if n_rows <= _MAX_GRID_LINES:
        axes.hlines(np.arange(n_rows - 1) + 0.5, 0, n_columns, "white", linewidth=1)
