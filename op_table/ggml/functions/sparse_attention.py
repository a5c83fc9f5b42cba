"""Ops that select the cache cells that each token attends to."""

from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, node
from op_table.ggml.types import F32

__all__ = ["lightning_indexer", "top_k_mask"]


def lightning_indexer(q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """Score each cache cell for each token.

    `q` is [size, heads, tokens, batch], `k` is [size, 1, cells, batch], and `weights` is [heads, tokens, 1, batch].
    """
    size, heads, n_tokens, batch = q.ne
    ne = (k.ne[2], n_tokens, 1, batch)
    is_valid = k.ne == (size, 1, ne[0], batch) and weights.ne == (heads, *ne[1:])
    check_argument(
        is_valid, "LIGHTNING_INDEXER", f"q ({q!r}), k ({k!r}) and weights ({weights!r}) have incompatible shapes"
    )
    check_argument(
        mask.ne[:3] == ne[:3] and can_tile_shape(mask.ne, ne),
        "LIGHTNING_INDEXER",
        f"mask ({mask!r}) cannot be broadcast to {list(ne)}",
    )
    return node("LIGHTNING_INDEXER", F32, ne, q, k, weights, mask)


def top_k_mask(
    mask: Tensor,
    indices: Tensor,
    scores: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """Return `mask` at the cells in each row of `indices` and `extra`, and -inf elsewhere.

    An index selects a cell or, with `blocks`, a row of `blocks`, which lists cells. It is ignored if its entry in
    `scores` is -inf.
    """
    row_shape = indices.ne[1:]
    is_valid = can_tile_shape(mask.ne[1:], row_shape) and all(t.ne[1:] == row_shape for t in (scores, extra) if t)
    check_argument(
        is_valid, "TOP_K_MASK", f"the rows of indices ({indices!r}) do not match those of mask, scores or extra"
    )
    check_argument(
        all(t.type.is_integer for t in (indices, blocks, extra) if t),
        "TOP_K_MASK",
        "indices, blocks and extra must have integer types",
    )
    if blocks:
        n_blocks = scores.ne[0] if scores else blocks.ne[1]
        check_argument(
            blocks.ne[1:] == (n_blocks, 1, 1), "TOP_K_MASK", f"{blocks!r} is not a matrix of {n_blocks} blocks"
        )
    return node("TOP_K_MASK", mask.type, (mask.ne[0], *row_shape), mask, indices, scores, blocks, extra)
