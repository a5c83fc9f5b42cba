"""Ops that sort the values of each row and return their indices."""

from enum import IntEnum

from op_table.ggml.dims import Dim, is_at_most
from op_table.ggml.functions.views import view_4d
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, node
from op_table.ggml.types import I32

__all__ = ["SortOrder", "argmax", "argsort", "argsort_top_k", "top_k"]

declare("ARGSORT", "order")


class SortOrder(IntEnum):
    ASC = 0
    DESC = 1


def argsort(a: Tensor, order: int = SortOrder.ASC) -> Tensor:
    check_argument(order in list(SortOrder), "ARGSORT", f"the sort order must be 0 (ASC) or 1 (DESC), not {order}")
    return node("ARGSORT", I32, a.ne, a, order=order)


def argsort_top_k(a: Tensor, k: Dim) -> Tensor:
    """Return the indices of the `k` largest values of each row, in descending order of value."""
    _check_row_length(a, k, "ARGSORT")
    indices = argsort(a, SortOrder.DESC)
    _, ne1, ne2, ne3 = indices.ne
    _, nb1, nb2, nb3 = indices.nb
    return view_4d(indices, k, ne1, ne2, ne3, nb1, nb2, nb3, 0)


def top_k(a: Tensor, k: Dim) -> Tensor:
    """Return the indices of the `k` largest values of each row, in unspecified order."""
    _check_row_length(a, k, "TOP_K")
    return node("TOP_K", I32, (k, *a.ne[1:]), a)


def argmax(a: Tensor) -> Tensor:
    check_argument(a.ne[2:] == (1, 1), "ARGMAX", f"{a!r} is not a matrix")
    return node("ARGMAX", I32, a.ne[1:2], a)


def _check_row_length(a: Tensor, k: Dim, op: str) -> None:
    check_argument(not is_at_most(a.ne[0] + 1, k), op, f"a row of {a!r} has fewer than {k} values")
