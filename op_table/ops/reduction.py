"""Reductions."""

from op_table.context import Op
from op_table.emit import cumulative_sum, reduce
from op_table.registry import translates
from op_table.value import Value


@translates("SUM")
def translate_sum(op: Op) -> Value:
    """Sum all elements."""
    return reduce("Sum", op.input(0), 0, 1, 2, 3)


@translates("SUM_ROWS")
def sum_rows(op: Op) -> Value:
    """Sum each row."""
    return reduce("Sum", op.get_squeezed_input(0))


@translates("MEAN")
def mean(op: Op) -> Value:
    """Compute the mean of each row."""
    return reduce("Mean", op.get_squeezed_input(0))


@translates("CUMSUM")
def cumsum(op: Op) -> Value:
    """Compute the cumulative sum along each row."""
    return cumulative_sum(op.input(0), 3)


@translates("COUNT_EQUAL")
def count_equal(op: Op) -> Value:
    """Count the indices at which two tensors are equal."""
    return reduce("Sum", op.input(0).equals(op.input(1)).astype("i32"), 0, 1, 2, 3)
