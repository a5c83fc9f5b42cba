"""Recurrent ops. The result of a scan holds its outputs, followed by its new state."""

from op_table.ggml.dims import Dim, divide_dims, multiply_dims
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, node
from op_table.ggml.types import F32

__all__ = ["gated_delta_net", "gated_linear_attn", "rwkv_wkv6", "rwkv_wkv7", "solve_tri", "ssm_conv", "ssm_scan"]

declare("SSM_SCAN GATED_DELTA_NET", "n_states")
declare("GATED_LINEAR_ATTN", "scale:f")


def ssm_conv(x: Tensor, kernel: Tensor) -> Tensor:
    """Convolve `x`, [width - 1 + tokens, channels, sequences], depthwise with `kernel`, [width, channels].

    The result is [channels, tokens, sequences].
    """
    is_valid = x.ne[3] == 1 and kernel.ne[1:] == (x.ne[1], 1, 1)
    check_argument(is_valid, "SSM_CONV", f"{kernel!r} is not a depthwise kernel for {x!r}")
    return node("SSM_CONV", F32, (x.ne[1], x.ne[0] - kernel.ne[0] + 1, x.ne[2]), x, kernel)


def ssm_scan(
    states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, ids: Tensor, n_states: int = 1
) -> Tensor:
    """Run Mamba's scan over `x`, [head size, heads, tokens, sequences], from the slots of `states` that `ids` selects.

    `states` is [state size, head size, heads, slots], `dt` is [heads, tokens, sequences], `a` is [1 or state size,
    heads], and `b` and `c` are [state size, groups, tokens, sequences]. The last `n_states` states come newest first.
    """
    width, heads, n_tokens, n_seqs = x.ne
    d_state = states.ne[0]
    groups = b.ne[1]
    _check_shape("SSM_SCAN", states, d_state, width, heads, states.ne[3])
    _check_shape("SSM_SCAN", dt, heads, n_tokens, n_seqs)
    _check_shape("SSM_SCAN", a, 1 if a.ne[0] == 1 else d_state, heads)
    _check_shape("SSM_SCAN", b, d_state, groups, n_tokens, n_seqs)
    _check_shape("SSM_SCAN", c, *b.ne)
    _check_shape("SSM_SCAN", ids, n_seqs)
    check_argument(ids.type.is_integer, "SSM_SCAN", f"ids ({ids!r}) must have an integer type")
    check_argument(
        can_tile_shape((groups,), (heads,)),
        "SSM_SCAN",
        f"the head count {heads} is not a multiple of the group count {groups}",
    )
    check_argument(n_states >= 1, "SSM_SCAN", f"n_states must be at least 1, not {n_states}")
    size = x.size + n_states * multiply_dims(states.ne[:3]) * n_seqs
    return node("SSM_SCAN", F32, [size], states, x, dt, a, b, c, ids, n_states=n_states)


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, state: Tensor, n_states: int = 1
) -> Tensor:
    """Run the gated delta rule from `state`, [key, value, heads, sequences].

    The other operands are [head size, heads, tokens, sequences]. `beta` has one value per head, and `gate`, the log of
    the decay, one per head or channel. `q` and `k` may have fewer heads or sequences. The last `n_states` states come
    newest first.
    """
    op = "GATED_DELTA_NET"
    width, heads, n_tokens, n_seqs = v.ne
    for x in (q, k):
        _check_shape(op, x, width, x.ne[1], n_tokens, x.ne[3])
        check_argument(can_tile_shape(x.ne, v.ne), op, f"{x!r} cannot be broadcast to {v!r}")
    _check_shape(op, gate, 1 if gate.ne[0] == 1 else width, heads, n_tokens, n_seqs)
    _check_shape(op, beta, 1, heads, n_tokens, n_seqs)
    _check_shape(op, state, width, width, heads, n_seqs)
    check_argument(n_states >= 1, op, f"n_states must be at least 1, not {n_states}")
    ne = (width * heads, (n_tokens + n_states * width) * n_seqs)
    return node(op, F32, ne, q, k, v, gate, beta, state, n_states=n_states)


def rwkv_wkv6(k: Tensor, v: Tensor, r: Tensor, bonus: Tensor, decay: Tensor, state: Tensor) -> Tensor:
    """Run the RWKV 6 recurrence on operands of [head size, heads, tokens of all sequences].

    `bonus` has no token dimension, and `state` has one row per sequence.
    """
    check_argument(
        bonus.size == multiply_dims(k.ne[:2]),
        "RWKV_WKV6",
        f"bonus ({bonus!r}) must have one value per channel of {k!r}",
    )
    return node(
        "RWKV_WKV6", F32, _compute_result_shape("RWKV_WKV6", state, k, v, r, decay), k, v, r, bonus, decay, state
    )


def rwkv_wkv7(r: Tensor, decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """Run the RWKV 7 recurrence. The shapes are those of `rwkv_wkv6`."""
    return node(
        "RWKV_WKV7", F32, _compute_result_shape("RWKV_WKV7", state, r, decay, k, v, a, b), r, decay, k, v, a, b, state
    )


def gated_linear_attn(k: Tensor, v: Tensor, q: Tensor, decay: Tensor, state: Tensor, scale: float) -> Tensor:
    """Run gated linear attention. The shapes are those of `rwkv_wkv6`."""
    ne = _compute_result_shape("GATED_LINEAR_ATTN", state, k, v, q, decay)
    return node("GATED_LINEAR_ATTN", F32, ne, k, v, q, decay, state, scale=scale)


def solve_tri(a: Tensor, b: Tensor) -> Tensor:
    """Solve `a x = b` for `x`, using the lower triangle of `a`. ggml implements only this variant."""
    _check_shape("SOLVE_TRI", a, b.ne[1], *b.ne[1:])
    return node("SOLVE_TRI", F32, b.ne, a, b)


def _compute_result_shape(op: str, state: Tensor, *operands: Tensor) -> tuple[Dim, Dim]:
    """Validate the operands, which hold the tokens of all sequences in one dimension, and return the result's `ne`."""
    width, heads, n_tokens, _ = operands[0].ne
    n_seqs = state.ne[1]
    for x in operands:
        _check_shape(op, x, width, heads, n_tokens)
    check_argument(
        state.size == width * width * heads * n_seqs,
        op,
        f"the size of state ({state!r}) does not match {operands[0]!r}",
    )
    check_argument(
        divide_dims(n_tokens, n_seqs) is not None,
        op,
        f"the token count {n_tokens} is not a multiple of the sequence count {n_seqs}",
    )
    return width * heads, n_tokens + width * n_seqs


def _check_shape(op: str, x: Tensor, *ne: Dim) -> None:
    check_argument(x.ne == (*ne, 1, 1, 1)[:4], op, f"{x!r} must have ne = {list(ne)}")
