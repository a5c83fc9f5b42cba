"""Windowed attention over an image of [channels, width, height], with relative positions."""

from op_table.ggml.dims import Dim, to_int
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, create_node_like, node
from op_table.ggml.types import F16, F32

__all__ = ["add_rel_pos", "get_rel_pos", "win_part", "win_unpart"]

declare("WIN_PART", "n_columns n_rows size")
declare("WIN_UNPART", "size")


def win_part(a: Tensor, size: int) -> Tensor:
    """Partition the image `a` into square windows of `size`, in row-major order. Edge windows are padded with zeros."""
    check_argument(a.ne[3] == 1, "WIN_PART", f"ne[3] of {a!r} must be 1")
    n_columns, n_rows = (to_int(count_windows("WIN_PART", n, size)) for n in a.ne[1:3])
    return node(
        "WIN_PART", F32, (a.ne[0], size, size, n_columns * n_rows), a, n_columns=n_columns, n_rows=n_rows, size=size
    )


def win_unpart(a: Tensor, width: Dim, height: Dim, size: int) -> Tensor:
    n_columns, n_rows = (count_windows("WIN_UNPART", n, size) for n in (width, height))
    check_argument(
        a.ne[1:] == (size, size, n_columns * n_rows),
        "WIN_UNPART",
        f"{a!r} does not tile width = {width} by height = {height}",
    )
    return node("WIN_UNPART", F32, (a.ne[0], width, height), a, size=size)


def count_windows(op: str, length: Dim, size: int) -> Dim:
    check_argument(size > 0, op, f"the window size must be positive, not {size}")
    return (length + size - 1) // size


def get_rel_pos(a: Tensor, n_queries: Dim, n_keys: Dim) -> Tensor:
    """Return the row of `a` for the relative position of each query and key."""
    is_valid = n_queries == n_keys and a.ne[1] == 2 * n_keys - 1
    check_argument(
        is_valid,
        "GET_REL_POS",
        f"expected n_queries == n_keys and 2 * n_keys - 1 rows, not {n_queries}, {n_keys} and {a!r}",
    )
    return node("GET_REL_POS", F16, (a.ne[0], n_keys, n_queries), a)


def add_rel_pos(a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
    """Add to each score in `a` a bias for its key's column, from `pw`, and one for its key's row, from `ph`."""
    side, width, height, heads = pw.ne
    is_valid = pw.ne == ph.ne and a.ne == (side * side, width * height, heads, 1)
    check_argument(is_valid, "ADD_REL_POS", f"pw ({pw!r}), ph ({ph!r}) and a ({a!r}) have incompatible shapes")
    return create_node_like("ADD_REL_POS", a, pw, ph)
