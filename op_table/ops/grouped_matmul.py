"""Grouped matmul: each group of consecutive rows is multiplied by a different matrix.

`x` is [rows, inputs], and `matrices` is [groups, outputs, inputs]. `ends` holds the end index of each group, and a
group may be empty.
"""

from collections.abc import Callable

import openvino as ov

from op_table.emit import concat, cumulative_sum, gather, matmul, minimum, reduce
from op_table.ggml import dims
from op_table.value import Value, arange, constant, node


def grouped_matmul(x: Value, matrices: Value, ends: Value) -> Value:
    """Emit a GroupedMatMul, or a tiled matmul where the CPU plugin does not support one.

    The plugin reads a matrix in place, even if it is packed, but accepts only constant matrices. Its run time has a
    term that is quadratic in the row count, which is significant from a few thousand rows.
    """
    n_outputs = matrices.shape[1]
    if not _is_constant_subgraph(matrices.output) or n_outputs == 1:  # the plugin also fails on a single packed block
        return emit_tiled_matmul(x, lambda groups: gather(matrices, groups, 0), ends)
    return node("GroupedMatMul", x, matrices, ends, shape=(x.shape[0], n_outputs), opset=17)


def emit_tiled_matmul(x: Value, gather_matrices: Callable[[Value], Value], ends: Value) -> Value:
    """Emit a grouped matmul from common operations, whose shapes do not depend on the values of `ends`.

    Groups are split into tiles of the mean group size, and `gather_matrices` copies a matrix for each tile. There are
    therefore at most twice as many copies as matrices, for any row count.
    """
    n_rows = x.shape[0]
    n_groups = ends.shape[0]
    tile_rows = (n_rows + n_groups - 1) // n_groups
    n_tiles = dims.minimum(n_rows, 2 * n_groups)
    row_groups = count_values_up_to(ends, n_rows)
    starts = concat([constant([0]), ends])[:-1]
    tile_counts = (ends - starts + (tile_rows - 1)) // tile_rows
    tile_ends = cumulative_sum(tile_counts, 0)
    shift = (tile_ends - tile_counts) * tile_rows - starts  # maps a group's row indices to indices in the tiles

    # Padding rows and unused tiles are computed from other rows, and their results are never read.
    tile_groups = minimum(count_values_up_to(tile_ends, n_tiles), row_groups[-1:])
    rows = arange(n_tiles * tile_rows).reshape(n_tiles, tile_rows) - gather(shift, tile_groups, 0)[:, None]
    # With three axes, the GPU plugin can transpose the matrices incorrectly.
    tile_outputs = matmul(
        gather(x, minimum(rows, n_rows - 1)[None], 0), gather_matrices(tile_groups[None]), transpose_b=True
    )
    return gather(tile_outputs.reshape(-1, tile_outputs.shape[-1]), arange(n_rows) + gather(shift, row_groups, 0), 0)


def count_values_up_to(values: Value, size: dims.Dim) -> Value:
    """Return, for each integer in `range(size)`, the number of `values` that are less than or equal to it."""
    return reduce("Sum", (values <= arange(size)[:, None]).astype("i32")).reshape(size)


def _is_constant_subgraph(output: ov.Output) -> bool:
    pending = [output.get_node()]
    visited = set[int]()
    while pending:
        source = pending.pop()
        if source.get_type_name() in ("Parameter", "ReadValue"):
            return False
        if source.get_instance_id() not in visited:
            visited.add(source.get_instance_id())
            pending += [value.get_node() for value in source.input_values()]
    return True
