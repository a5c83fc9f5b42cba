"""DeepSeek V4's hyper-connections, which expand the residual into several streams."""

from op_table.context import Op
from op_table.emit import matmul, reduce, sigmoid, softmax
from op_table.errors import UnsupportedError
from op_table.registry import translates
from op_table.value import Value

_MAX_ITERATIONS = 1000  # each iteration adds operations to the model; DeepSeek V4 uses 20


@translates("DSV4_HC_COMB")
def dsv4_hc_comb(op: Op) -> Value:
    """Compute each token's stream-mixing matrix: a softmax, normalized by Sinkhorn iterations."""
    params = op.params
    n_streams = op.shape[-1]
    if params.n_iter < 1:
        raise ValueError(f"at least one iteration is required, but n_iter = {params.n_iter}")
    if params.n_iter > _MAX_ITERATIONS:
        raise UnsupportedError(f"n_iter = {params.n_iter} exceeds the limit of {_MAX_ITERATIONS} iterations")
    mixes, base = (op.get_squeezed_input(i)[..., 2 * n_streams :] for i in (0, 2))
    matrix = softmax((mixes * op.get_squeezed_input(1)[..., 2:3] + base).reshape(*op.shape[1:])) + params.eps
    for axis in (-2, *(-1, -2) * (params.n_iter - 1)):
        matrix = matrix / (reduce("Sum", matrix, axis) + params.eps)
    return matrix


@translates("DSV4_HC_PRE")
def dsv4_hc_pre(op: Op) -> Value:
    """Compute the scaled sum of the streams, with a weight per stream or a sigmoid gate per value."""
    weights = sigmoid(op.get_squeezed_input(1)) if op.params.gated else op.input(1)[0, 0, :, :, None]
    return reduce("Sum", op.get_squeezed_input(0) * weights, -2) * op.params.scale


@translates("DSV4_HC_POST")
def dsv4_hc_post(op: Op) -> Value:
    """Mix the streams by an optional matrix, and add a layer's output with a weight per stream."""
    x = op.input(0)[0, 0, :, None]
    residual = op.get_squeezed_input(1)
    post_weights = op.input(2)[0, 0, :, :, None]
    return x * post_weights + (
        matmul(op.get_squeezed_input(3), residual, transpose_a=True) if op.has_input(3) else residual
    )
