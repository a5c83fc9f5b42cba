"""Matrix multiplication."""

from op_table.context import Op
from op_table.emit import matmul, repeat_interleave
from op_table.kernels.translation import emit_kernel_matmul
from op_table.registry import translates
from op_table.value import Value


@translates("MUL_MAT")
def mul_mat(op: Op) -> Value:
    """Compute `x @ w.T`. Each matrix of `w` applies to consecutive matrices of `x`. A quantized `w` stays packed."""
    if op.src(0).ne[2:] == (1, 1):
        x = op.get_squeezed_input(1)
        if op.has_kernel:
            return emit_kernel_matmul(op, x)
        if packed := op.get_packed_weight(0):
            return packed.emit_matmul(x)
        return matmul(x, op.input(0)[0, 0], transpose_b=True)
    x = op.input(1)
    w = op.input(0)
    batch, n_heads, n_rows, width = x.shape
    n_groups = w.shape[1]
    # Heads that share a matrix are folded into the row axis, so that the matrix is not copied.
    return matmul(
        x.reshape(batch, n_groups, n_heads // n_groups * n_rows, width), _repeat_matrices(w, 0, x), transpose_b=True
    )


@translates("OUT_PROD")
def out_prod(op: Op) -> Value:
    """Compute `b.T @ a`, with the broadcasting of MUL_MAT."""
    a = op.input(0)
    b = op.input(1)
    return matmul(b, _repeat_matrices(_repeat_matrices(a, 0, b), 1, b), transpose_a=True)


def _repeat_matrices(w: Value, axis: int, x: Value) -> Value:
    return w if w.shape[axis] == 1 else repeat_interleave(w, axis, x.shape[axis])
