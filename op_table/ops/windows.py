"""Windowed attention over an image, with relative positions."""

from op_table.context import Op
from op_table.emit import gather
from op_table.ggml.functions.windows import count_windows
from op_table.ops.pad import pad_axes
from op_table.registry import translates
from op_table.value import Value, arange


@translates("WIN_PART")
def win_part(op: Op) -> Value:
    """Partition an image into square windows. Edge windows are padded with zeros."""
    size = op.params.size
    image = op.get_stored_input(0)[0]
    height, width, channels = image.shape
    n_rows, n_columns = (count_windows(op.node.op, n, size) for n in (height, width))
    image = pad_axes(image, [(0, n_rows * size - height), (0, n_columns * size - width), (0, 0)])
    return image.reshape(n_rows, size, n_columns, size * channels).swapaxes(1, 2)


@translates("WIN_UNPART")
def win_unpart(op: Op) -> Value:
    """Reassemble the image that WIN_PART partitioned."""
    size = op.params.size
    _, height, width, channels = op.shape
    n_rows, n_columns = (count_windows(op.node.op, n, size) for n in (height, width))
    image = op.get_stored_input(0).reshape(n_rows, n_columns, size, size * channels).swapaxes(1, 2)
    return image.reshape(n_rows * size, n_columns * size, channels)[:height, :width]


@translates("GET_REL_POS")
def get_rel_pos(op: Op) -> Value:
    """Look up a table row for the relative position of each query and key."""
    table = op.get_stored_input(0)[0, 0]
    _, n_queries, n_keys, _ = op.shape
    if table.shape[0] != n_queries + n_keys - 1:
        raise ValueError(
            f"the table has {table.shape[0]} rows; expected {n_queries + n_keys - 1}, one per relative position"
        )
    return gather(table, arange(n_queries)[:, None] - arange(n_keys) + (n_keys - 1), 0)


@translates("ADD_REL_POS")
def add_rel_pos(op: Op) -> Value:
    """Add a column bias and a row bias to the scores over a square grid of keys."""
    side = op.src(1).ne[0]
    column_bias = op.input(1).reshape(-1, 1, side)
    row_bias = op.input(2).reshape(-1, side, 1)
    return op.input(0).reshape(-1, side, side) + row_bias + column_bias
