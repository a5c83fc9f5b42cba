"""Ops that copy, concatenate, gather and scatter values."""

from op_table.ggml.dims import Dim
from op_table.ggml.geometry import View
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, create_node_like, in_place, node
from op_table.ggml.types import F32, Type

__all__ = ["acc", "cast", "concat", "cont", "cpy", "dup", "fill", "get_rows", "repeat", "set", "set_rows"]

declare("SET ACC", "nb1 nb2 nb3 offset")
declare("CONCAT", "dim")
declare("FILL", "value:f")


def cpy(a: Tensor, b: Tensor) -> Tensor:
    """Write the values of `a`, in order, into `b`, which may have a different shape and type."""
    check_argument(a.size == b.size, "CPY", f"{a!r} and {b!r} differ in size")
    return in_place(node("CPY", b.type, b.ne, a, b), b)


def cast(a: Tensor, type: Type | str) -> Tensor:
    return node("CPY", type, a.ne, a)


def cont(a: Tensor, *ne: Dim) -> Tensor:
    """Return a contiguous copy of `a`, reshaped to `ne` if that is not empty."""
    result = node("CONT", a.type, ne or a.ne, a)
    check_argument(result.size == a.size, "CONT", f"cannot reshape {a!r} to {list(ne)}")
    return result


def dup(a: Tensor) -> Tensor:
    return create_node_like("DUP", a)


def fill(a: Tensor, value: float) -> Tensor:
    return create_node_like("FILL", a, value=value)


def set(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """Return a copy of `a` with `b` written to the view that `nb1`, `nb2`, `nb3` and `offset` describe."""
    return create_node_like("SET", a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset)


def acc(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """Return a copy of `a` with `b` added to the view that `nb1`, `nb2`, `nb3` and `offset` describe."""
    return create_node_like("ACC", a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset)


def get_updated_view(write: Tensor, update: Tensor) -> View:
    """Return the view of its result to which the SET or ACC node `write` writes `update`."""
    params = write.params
    *strides, offset = (n // write.type.block_bytes for n in (params.nb3, params.nb2, params.nb1, params.offset))
    return View(update.shape, (*strides, 1), offset)


def concat(a: Tensor, b: Tensor, dim: int) -> Tensor:
    is_valid = a.type == b.type and dim in range(4) and all(a.ne[i] == b.ne[i] for i in range(4) if i != dim)
    check_argument(is_valid, "CONCAT", f"cannot concatenate {a!r} and {b!r} along dimension {dim}")
    return node("CONCAT", a.type, [n + b.ne[i] if i == dim else n for i, n in enumerate(a.ne)], a, b, dim=dim)


def repeat(a: Tensor, *ne: Dim) -> Tensor:
    result = node("REPEAT", a.type, ne, a)
    check_argument(can_tile_shape(a.ne, result.ne), "REPEAT", f"{a!r} cannot be tiled to {list(ne)}")
    return result


def get_rows(a: Tensor, rows: Tensor) -> Tensor:
    check_argument(rows.type.is_integer and a.ne[2:] == rows.ne[1:3], "GET_ROWS", f"rows ({rows!r}) cannot index {a!r}")
    return node("GET_ROWS", a.type if a.type.is_integer else F32, (a.ne[0], *rows.ne[:3]), a, rows)


def set_rows(a: Tensor, b: Tensor, rows: Tensor) -> Tensor:
    """Write the rows of `b` into `a`, at the indices in `rows`."""
    is_valid = (
        rows.type.is_integer and b.ne == (a.ne[0], rows.ne[0], *a.ne[2:]) and can_tile_shape(rows.ne[1:3], a.ne[2:])
    )
    check_argument(is_valid, "SET_ROWS", f"rows ({rows!r}) cannot scatter {b!r} into {a!r}")
    return in_place(node("SET_ROWS", a.type, a.ne, b, rows, a), a)
