"""Softmax and attention."""

import math

import numpy as np

from op_table.context import Op
from op_table.emit import concat, gather, matmul, maximum, reduce, repeat_interleave, softmax, tanh, tile_to, where
from op_table.ggml.blocks import Array
from op_table.ggml.dims import Shape, to_int
from op_table.registry import translates
from op_table.value import Value, constant, node


@translates("SOFT_MAX")
def soft_max(op: Op) -> Value:
    """Compute the softmax of each row, with a scale, a mask, ALiBi and attention sinks."""
    scores = op.input(0) * op.params.scale
    if op.has_input(1):
        scores = scores + _emit_attention_bias(op.input(1), scores.shape, op.params.max_bias)
    return _emit_attention_weights(scores, op.get_optional_input(2))


@translates("FLASH_ATTN_EXT")
def flash_attn_ext(op: Op) -> Value:
    """Compute grouped-query attention, with a mask, ALiBi, a logit soft cap, sinks and per-token KV row indices."""
    params = op.params
    q = op.input(0)
    k = op.input(1)
    v = op.input(2)
    mask = op.get_optional_input(3)
    sinks = op.get_optional_input(4)
    batch, n_heads, n_tokens, _ = q.shape
    if mask:
        mask = _emit_attention_bias(mask, (batch, n_heads, n_tokens, mask.shape[-1]), params.max_bias)
    if op.has_input(5):
        kv_rows = op.input(5)[0, 0]
        k, v = (gather(x[0], maximum(kv_rows, 0), 1).swapaxes(0, 1) for x in (k, v))
        mask = where(kv_rows[:, None, None] < 0, -math.inf, mask or 0)
    k, v = (repeat_interleave(repeat_interleave(x, 1, n_heads), 0, batch) for x in (k, v))

    # ggml outputs zeros for a fully masked token. With an append cache, a token always attends to itself.
    is_fully_masked = None
    if mask and op.src(1).owner.cache != "append":
        # If the transpose follows the reduction, the GPU plugin confuses the head and token axes.
        is_fully_masked = _find_fully_masked_rows(mask.swapaxes(1, 2))
        mask = where(_find_fully_masked_rows(mask), 0, mask) if not sinks else mask
    if params.logit_softcap or sinks:
        scores = matmul(q * params.scale, k, transpose_b=True)
        scores = tanh(scores / params.logit_softcap) * params.logit_softcap if params.logit_softcap else scores
        result = matmul(_emit_attention_weights(scores + mask if mask else scores, sinks), v)
    else:
        q, scale = (
            (q * params.scale, 1) if op.target.f16_safe else (q, params.scale)
        )  # unscaled scores may overflow f16
        operands = (q, k, v, mask or constant(np.zeros((1, 1)), "f32"), constant(scale, "f32"))
        result = node("ScaledDotProductAttention", *operands, shape=(*q.shape[:3], v.shape[3]), causal=False)
    # Select after the transpose: the CPU plugin would fuse a per-row value into attention and miscompute most rows.
    return where(is_fully_masked, 0, result.swapaxes(1, 2)) if is_fully_masked else result.swapaxes(1, 2)


def _find_fully_masked_rows(mask: Value) -> Value:
    return reduce("LogicalAnd", mask.equals(-math.inf))


def _emit_attention_bias(mask: Value, shape: Shape, max_bias: float) -> Value:
    """Return the bias that `mask` adds to scores of `shape`: its padding rows are dropped, and ALiBi scales it."""
    mask = tile_to(mask[:, :, : shape[2]], shape)
    return mask * compute_alibi_slopes(to_int(shape[1]), max_bias).reshape(-1, 1, 1) if max_bias > 0 else mask


def compute_alibi_slopes(n_heads: int, max_bias: float) -> Array:
    head = np.arange(n_heads)
    power_of_two = 1 << int(math.log2(n_heads))
    exponent = np.where(head < power_of_two, head + 1, head - power_of_two + 0.5)
    return 2.0 ** (-max_bias * exponent / power_of_two)


def _emit_attention_weights(scores: Value, sinks: Value | None) -> Value:
    """Return the attention weights. A sink is an extra score per head that joins the softmax but has no value."""
    if not sinks:
        return softmax(scores)
    column = sinks.reshape(1, -1, 1, 1).broadcast_to(*scores.shape[:3], 1)
    return softmax(concat([scores, column]))[..., : scores.shape[-1]]
