"""DeepSeek V4's hyper-connections, which expand the residual into several streams: [width, streams, tokens]."""

import math

from op_table.ggml.dims import is_at_most, to_int
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, node
from op_table.ggml.types import F32

__all__ = ["dsv4_hc_comb", "dsv4_hc_post", "dsv4_hc_pre", "dsv4_hc_pre_gated"]

declare("DSV4_HC_COMB", "eps:f n_iter")
declare("DSV4_HC_PRE", "scale:f gated")


def dsv4_hc_comb(mixes: Tensor, scale: Tensor, base: Tensor, eps: float, n_iter: int) -> Tensor:
    """Return each token's mixing matrix, [to, from, tokens]. A row of `mixes` has (2 + streams) * streams values."""
    width = to_int(mixes.ne[0])
    n_tokens = mixes.ne[1]
    n_streams = math.isqrt(width + 1) - 1
    is_valid = mixes.ne == ((2 + n_streams) * n_streams, n_tokens, 1, 1) and base.ne == (width, 1, 1, 1)
    check_argument(
        is_valid and is_at_most(3, scale.ne[0]),
        "DSV4_HC_COMB",
        f"mixes ({mixes!r}), scale ({scale!r}) and base ({base!r}) have incompatible shapes",
    )
    check_argument(n_iter > 0, "DSV4_HC_COMB", f"at least one iteration is required, but n_iter = {n_iter}")
    return node("DSV4_HC_COMB", F32, (n_streams, n_streams, n_tokens), mixes, scale, base, eps=eps, n_iter=n_iter)


def dsv4_hc_pre(x: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of the streams of `x`, weighted by `weights`, [streams, tokens]."""
    check_argument(
        weights.ne == (*x.ne[1:3], 1, 1) and x.ne[3] == 1,
        "DSV4_HC_PRE",
        f"weights ({weights!r}) and x ({x!r}) have incompatible shapes",
    )
    return node("DSV4_HC_PRE", F32, x.ne[::2], x, weights, scale=1)


def dsv4_hc_pre_gated(x: Tensor, gate: Tensor, scale: float) -> Tensor:
    """Return the sum of the streams of `x`, with each value weighted by the sigmoid of its `gate`."""
    check_argument(
        gate.ne == x.ne and x.ne[3] == 1, "DSV4_HC_PRE", f"gate ({gate!r}) and x ({x!r}) have incompatible shapes"
    )
    return node("DSV4_HC_PRE", F32, x.ne[::2], x, gate, scale=scale, gated=True)


def dsv4_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """Return the streams of `residual` mixed by `comb`, plus the layer output `x` weighted per stream by `post`."""
    width, n_streams, n_tokens, batch = residual.ne
    is_valid = x.ne == (width, n_tokens, 1, 1) and post.ne == (n_streams, n_tokens, 1, 1) and batch == 1
    check_argument(
        is_valid, "DSV4_HC_POST", f"post ({post!r}), x ({x!r}) and residual ({residual!r}) have incompatible shapes"
    )
    check_argument(
        not comb or comb.ne == (n_streams, n_streams, n_tokens, 1),
        "DSV4_HC_POST",
        f"comb ({comb!r}) and residual ({residual!r}) have incompatible shapes",
    )
    return node("DSV4_HC_POST", F32, residual.ne, x, residual, post, comb)
