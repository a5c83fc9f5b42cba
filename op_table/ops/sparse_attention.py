"""Ops that select the cache cells that each token attends to."""

import math

from op_table.context import Op
from op_table.emit import concat, full, gather, matmul, relu, tile_to, where
from op_table.ggml.dims import Dim
from op_table.ops.sorting import take_along_rows
from op_table.registry import translates
from op_table.value import Value, constant, node


@translates("LIGHTNING_INDEXER")
def lightning_indexer(op: Op) -> Value:
    """Score each key for each token: the weighted sum over heads of `relu(q · k)`, plus a mask."""
    q = op.input(0)
    k = op.input(1)[:, :, 0]
    weights = op.input(2)[:, 0, :, None]
    batch, n_tokens, n_heads, width = q.shape
    scores = relu(matmul(q.reshape(batch, n_tokens * n_heads, width), k, transpose_b=True))
    scores = matmul(weights, scores.reshape(batch, n_tokens, n_heads, k.shape[1]))
    return scores.reshape(*op.shape) + tile_to(op.input(3), op.shape)


@translates("TOP_K_MASK")
def top_k_mask(op: Op) -> Value:
    """Set a mask to -inf except at the selected cells, or blocks of cells, and at the extra cells."""
    *row_shape, n_cells = op.shape
    # A sentinel cell at the end receives every write with an out-of-range index.
    selection_mask = full([*row_shape, n_cells + 1], 0, "i32")
    for cells in (_select_cells(op), op.get_optional_input(4)):
        if cells and cells.size != 0:
            operands = (
                selection_mask,
                _replace_invalid_indices(cells, n_cells),
                full(cells.shape, 1, "i32"),
                constant(3),
            )
            selection_mask = node("ScatterElementsUpdate", *operands, shape=selection_mask.shape)
    return where(selection_mask[..., :n_cells] > 0, tile_to(op.get_stored_input(0), op.shape), -math.inf)


def _select_cells(op: Op) -> Value:
    """Return the selected cells. An index that is out of range, or whose score is -inf, yields cells of -1."""
    indices = op.input(1)
    row_shape = op.shape[:3]
    if scores := op.get_optional_input(2):
        extended = concat([scores, full([*row_shape, 1], -math.inf)])
        indices = where(
            take_along_rows(extended, _replace_invalid_indices(indices, scores.shape[-1])) > -math.inf, indices, -1
        )
    if blocks := op.get_optional_input(3):
        *_, n_blocks, block_size = blocks.shape
        extended = concat([blocks[0, 0], full([1, block_size], -1, blocks.dtype)], 0)
        return gather(extended, _replace_invalid_indices(indices, n_blocks), 0).reshape(
            *row_shape, indices.shape[-1] * block_size
        )
    return indices


def _replace_invalid_indices(indices: Value, size: Dim) -> Value:
    """Replace each of `indices` that is outside `range(size)` with the sentinel index `size`."""
    return where((indices >= 0) & (indices < size), indices, size)
