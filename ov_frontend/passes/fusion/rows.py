"""Locates the rows of one token in a tensor, which is how the kernels address an operand."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from op_table.ggml.dims import Dim, Expr, Shape, divide_dims, to_int
from op_table.ggml.geometry import View
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import F32, I32
from op_table.kernels.program import AttentionShape, ScanShape


class Rows(NamedTuple):
    """One token's rows in the memory of `owner`, in elements."""

    owner: Tensor
    offset: int
    row_count: int
    row_stride: int
    length: int


class LoweredStep(NamedTuple):
    function: str
    operands: tuple[Rows, ...]  # the output first
    parameters: tuple[float, ...] = ()
    matrix: Tensor | None = None
    shape: AttentionShape | ScanShape | None = None


type Lowering = Callable[..., list[LoweredStep]]  # of a node, the token count and the node's sources


class UnsupportedLayoutError(Exception):
    pass


def find_rows(tensor: Tensor, token_count: Dim, shape: Shape | None = None, element_type: object = F32) -> Rows:
    """Return the rows of `tensor`, broadcast to `shape`. A row of one element keeps that length."""
    owner = tensor.owner
    if owner.role == "weight" and element_type == F32 and owner.type.block_size == 1 and not owner.type.is_integer:
        owner_size = None
    elif owner.type == element_type:
        owner_size = owner.size
    else:
        raise UnsupportedLayoutError
    if not (geometry := _split_axes(tensor.elements, shape or tensor.shape, owner_size, token_count)):
        raise UnsupportedLayoutError
    return Rows(owner, *geometry)


def find_id_rows(ids: Tensor, token_count: Dim) -> Rows:
    """Return a row for each of a token's expert ids."""
    rows = find_rows(ids, token_count, element_type=I32)
    if rows.row_count != 1:
        raise UnsupportedLayoutError
    return rows._replace(row_count=rows.length, row_stride=1, length=1)


@lru_cache(1024)  # every layer repeats the same views, and symbolic arithmetic is slow
def _split_axes(view: View, shape: Shape, owner_size: Dim | None, token_count: Dim) -> tuple[int, int, int, int] | None:
    """Return the last four fields of `Rows`. `owner_size` is None for a weight, which all tokens share."""
    width = 0 if owner_size is None else divide_dims(owner_size, token_count)
    if any(size not in (1, target) for size, target in zip(view.shape, shape, strict=True)):
        return None
    length = view.shape[3]
    axes = zip(view.shape[:3], view.strides, shape, strict=False)
    outer_axes = [(target, stride if size == target else 0) for size, stride, target in axes if target != 1]
    token_axis_count = sum(isinstance(size, Expr) for size, _ in outer_axes)
    tokens, rows = _merge_axes(outer_axes[:token_axis_count]), _merge_axes(outer_axes[token_axis_count:])
    if tokens != (token_count, width) or not rows or (length != 1 and view.strides[3] != 1):
        return None
    sizes = view.offset, *rows, length
    if not all(isinstance(size, int) for size in (*sizes, width)):
        return None
    offset, row_count, row_stride, length = map(to_int, sizes)
    is_inside_token = owner_size is None or offset + (row_count - 1) * row_stride + length <= to_int(width or 0)
    return (offset, row_count, row_stride, length) if is_inside_token else None


def _merge_axes(axes: list[tuple[Dim, Dim]]) -> tuple[Dim, Dim] | None:
    """Return the size and stride of one axis that has the same elements, if there is one."""
    total_size, inner_stride = axes[-1] if axes else (1, 0)
    for size, stride in reversed(axes[:-1]):
        if stride != total_size * inner_stride:
            return None
        total_size *= size
    return total_size, inner_stride
