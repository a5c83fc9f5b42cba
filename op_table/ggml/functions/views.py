"""Views of a tensor's memory. Strides and offsets are in bytes."""

from itertools import accumulate

from op_table.ggml.dims import Dim, Shape, divide_dims, is_at_most
from op_table.ggml.tensor import Tensor, check_argument, node

__all__ = [
    "permute", "reshape", "reshape_1d", "reshape_2d", "reshape_3d", "reshape_4d", "split", "transpose",
    "view_1d", "view_2d", "view_3d", "view_4d",
]  # fmt: skip


def view_1d(a: Tensor, ne0: Dim, offset: Dim) -> Tensor:
    return _create_view("VIEW", a, (ne0,), (), offset)


def view_2d(a: Tensor, ne0: Dim, ne1: Dim, nb1: Dim, offset: Dim) -> Tensor:
    return view_3d(a, ne0, ne1, 1, nb1, nb1 * ne1, offset)


def view_3d(a: Tensor, ne0: Dim, ne1: Dim, ne2: Dim, nb1: Dim, nb2: Dim, offset: Dim) -> Tensor:
    return view_4d(a, ne0, ne1, ne2, 1, nb1, nb2, nb2 * ne2, offset)


def view_4d(a: Tensor, ne0: Dim, ne1: Dim, ne2: Dim, ne3: Dim, nb1: Dim, nb2: Dim, nb3: Dim, offset: Dim) -> Tensor:
    return _create_view("VIEW", a, (ne0, ne1, ne2, ne3), (a.type.block_bytes, nb1, nb2, nb3), offset)


def split(a: Tensor, *widths: Dim) -> list[Tensor]:
    """Return views of consecutive segments of each row, one for each of `widths`. ggml has no such function."""
    starts = accumulate(widths, initial=0)
    return [
        _create_view("VIEW", a, (width, *a.ne[1:]), a.nb, start // a.type.block_size * a.nb[0])
        for width, start in zip(widths, starts, strict=False)
    ]


def reshape(a: Tensor, *ne: Dim) -> Tensor:
    check_argument(a.blocks.is_dense, "RESHAPE", f"{a!r} is not contiguous; use cont")
    result = _create_view("RESHAPE", a, ne)
    check_argument(result.size == a.size, "RESHAPE", f"cannot reshape {a!r} to {list(ne)}")
    return result


reshape_1d = reshape
reshape_2d = reshape
reshape_3d = reshape
reshape_4d = reshape


def permute(a: Tensor, axis0: int, axis1: int, axis2: int, axis3: int) -> Tensor:
    """Return a view in which dimension i of `a` becomes dimension `axis<i>`."""
    return _permute_axes("PERMUTE", a, [axis0, axis1, axis2, axis3])


def transpose(a: Tensor) -> Tensor:
    return _permute_axes("TRANSPOSE", a, [1, 0, 2, 3])


def _permute_axes(op: str, a: Tensor, axes: list[int]) -> Tensor:
    check_argument(sorted(axes) == [0, 1, 2, 3], op, f"{axes} is not a permutation of [0, 1, 2, 3]")
    check_argument(
        axes[0] == 0 or a.type.block_size == 1, op, f"dimension 0 of {a!r} is block-quantized and cannot be permuted"
    )
    ne, nb = (tuple(sizes[axes.index(i)] for i in range(4)) for sizes in (a.ne, a.nb))
    return _create_view(op, a, ne, nb)


def _create_view(op: str, a: Tensor, ne: Shape, nb: Shape = (), offset: Dim = 0) -> Tensor:
    view = node(op, a.type, ne, a)
    view.nb = nb or view.nb
    view.view_src = a.owner
    view.view_offs = a.view_offs + offset
    is_aligned = all(divide_dims(n, a.type.block_bytes) is not None for n in (*view.nb, offset))
    check_argument(is_aligned, op, f"strides and offsets must be multiples of {a.type.block_bytes} bytes")
    is_out_of_bounds = is_at_most(a.owner.nbytes + 1, view.view_offs + view.nbytes) or is_at_most(view.view_offs, -1)
    has_negative_stride = any(is_at_most(n, -1) for n in view.nb)
    check_argument(
        view.size == 0 or not (is_out_of_bounds or has_negative_stride), op, f"the view extends outside {a.owner!r}"
    )
    return view
