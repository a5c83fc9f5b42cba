"""Ops that sort the values of each row and return their indices."""

from op_table.context import Op
from op_table.emit import reduce, where
from op_table.ggml.dims import Dim, is_at_most
from op_table.ggml.functions.sorting import SortOrder
from op_table.registry import translates
from op_table.value import Value, arange, create_node, emit_scalar, node, wrap_output

# ggml's sort is stable only up to this row length. The CPU plugin's stable sort takes quadratic time.
_MAX_STABLE_ROW_LENGTH = 16


@translates("ARGSORT")
def argsort(op: Op) -> Value:
    """Return the indices that sort each row in ascending or descending order."""
    x = op.get_squeezed_input(0)
    return sort_row_indices(x, x.shape[-1], SortOrder(op.params.order))


@translates("TOP_K")
def top_k(op: Op) -> Value:
    """Return the indices of the k largest values of each row."""
    return sort_row_indices(op.get_squeezed_input(0), op.shape[-1], SortOrder.DESC)


@translates("ARGMAX")
def argmax(op: Op) -> Value:
    """Return the index of each row's maximum. Ties resolve to the last index."""
    x = op.get_squeezed_input(0)
    # ReduceMax is incorrect for a row of only -inf, because the CPU plugin starts from the lowest finite value.
    row_max = take_along_rows(x, sort_row_indices(x, 1, SortOrder.DESC))
    return reduce("Max", where(x.equals(row_max), arange(x.shape[-1]), 0))


def sort_row_indices(x: Value, count: Dim, order: SortOrder) -> Value:
    """Return the indices of the first `count` values of each row, sorted by `order`."""
    if is_at_most(x.shape[-1] + 1, count):
        raise ValueError(f"count = {count} exceeds the row length {x.shape[-1]}")
    mode = "max" if order == SortOrder.DESC else "min"
    stable = is_at_most(x.shape[-1], _MAX_STABLE_ROW_LENGTH)
    top_k_node = create_node(
        "TopK", x, emit_scalar(count), axis=-1, mode=mode, sort="value", index_element_type="i32", stable=stable
    )
    return wrap_output(top_k_node.output(1), (*x.shape[:-1], count))


def take_along_rows(x: Value, indices: Value) -> Value:
    """Return each row's values at its `indices`. A batched Gather of a single value would crash the CPU plugin."""
    return node("GatherElements", x, indices, shape=indices.shape, axis=-1)
