"""Triangular linear systems."""

import numpy as np

from op_table import ggml
from op_table.context import Op
from op_table.emit import matmul, reduce, where
from op_table.ggml.dims import to_int
from op_table.registry import translates
from op_table.value import Value, constant


@translates("SOLVE_TRI")
def solve_tri(op: Op) -> Value:
    """Solve A X = B for a lower triangular A, by inverting diagonal blocks that double in size."""
    a, b = op.get_validated_inputs(ggml.solve_tri, 2)
    return matmul(invert_lower_triangle(a), b)


def invert_lower_triangle(a: Value) -> Value:
    """Return the inverse of the lower triangle of `a`. A power series would be shorter, but its terms overflow."""
    size = to_int(a.shape[-1])
    row, column = np.ogrid[:size, :size]
    inverse = np.eye(size) / reduce("Sum", where(constant(row == column, "boolean"), a, 0))
    for level in range((size - 1).bit_length()):
        # Select the off-diagonal blocks that merge two inverted blocks into one.
        off_diagonal_mask = constant(((row ^ column) >> level == 1) & (row > column), "boolean")
        inverse = inverse - matmul(inverse, matmul(where(off_diagonal_mask, a, 0), inverse))
    return inverse
