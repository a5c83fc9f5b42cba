"""Causal grouped-query self-attention, as one function and as separate steps for families that customize it."""

from collections.abc import Callable
from dataclasses import replace

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import Tensor
from op_table.ggml.blocks import decode_blocks
from ov_frontend.models.blocks import add_bias, linear, split_features
from ov_frontend.models.builder import BatchLayout, Builder
from ov_frontend.models.inputs import CausalMask
from ov_frontend.models.rope import Rope
from ov_frontend.models.weights import Weights

type Norm = Callable[[Tensor, Weights, str], Tensor]

_FULL_CAUSAL_MASK = CausalMask()


def attention(
    builder: Builder,
    x: Tensor,
    weights: Weights,
    rope: Rope | None = None,
    *,
    qk_norm: Norm | None = None,
    gated_queries: bool = False,  # in the query projection, each head is followed by a gate for its output
    gated_heads: bool = False,  # the `attn_gate` matrix computes one gate per head
    scale: float = 0,
    window: int = 0,
    softcap: float = 0,
) -> Tensor:
    """Build a self-attention block. A `scale` of 0 means 1 / sqrt(head size); 0 disables `window` and `softcap`."""
    q, k, v = project_qkv(builder, x, weights, query_width_factor=2 if gated_queries else 1)
    gate = None
    if gated_queries:
        q, gate = split_features(q, k.ne[0], k.ne[0])
    elif gated_heads:
        gate = ggml.reshape(linear(x, weights, "attn_gate", q.ne[1]), 1, *q.ne[1:])
    if qk_norm:
        q = qk_norm(q, weights, "attn_q_norm")
        k = qk_norm(k, weights, "attn_k_norm")
    if rope:
        q = rope(q)
        k = rope(k)
    heads = compute_attention(builder, q, (k, v), weights, CausalMask(window), scale=scale, softcap=softcap)
    return project_output(builder, heads * ggml.sigmoid(gate) if gate else heads, weights)


def project_qkv(
    builder: Builder,
    x: Tensor,
    weights: Weights,
    roles: str = "qkv",
    *,
    query_width_factor: int = 1,
    is_local: bool = False,  # use the head sizes of sliding-window layers
) -> list[Tensor]:
    """Return the projection of `x` for each letter of `roles`, as [head size, heads, *batch_shape]."""
    hparams = builder.hparams
    n_heads = hparams.get_size("attention.head_count", layer=weights.layer)
    n_kv_heads = hparams.get_size("attention.head_count_kv", n_heads, weights.layer)
    if n_heads % n_kv_heads:
        raise FormatError(f"{hparams.file.path}: {n_heads} attention heads cannot share {n_kv_heads} KV heads")
    suffix = "_swa" if is_local else ""
    key_size = hparams.get_size(f"attention.key_length{suffix}", builder.n_embd // n_heads)
    value_size = hparams.get_size(f"attention.value_length{suffix}", builder.n_embd // n_heads)
    shapes = {"q": (key_size * query_width_factor, n_heads), "k": (key_size, n_kv_heads), "v": (value_size, n_kv_heads)}
    widths = {role: head_size * head_count for role, (head_size, head_count) in shapes.items()}
    if "attn_qkv.weight" in weights:
        fused = linear(x, weights, "attn_qkv", sum(widths.values()))
        projections = dict(zip(widths, split_features(fused, *widths.values()), strict=True))
        if "attn_qkv.bias" not in weights:
            projections = {role: add_bias(projections[role], weights, f"attn_{role}") for role in roles}
    else:
        projections = {role: linear(x, weights, f"attn_{role}", widths[role]) for role in roles}
    return [ggml.reshape(projections[role], *shapes[role], *builder.batch_shape) for role in roles]


def compute_attention(
    builder: Builder,
    q: Tensor,
    kv: tuple[Tensor, Tensor] | int,  # new keys and values, or the index of an earlier layer whose cache is shared
    weights: Weights,
    mask: CausalMask = _FULL_CAUSAL_MASK,
    *,
    scale: float = 0,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return the attention of `q` over the KV cache. Operands and result are [head size, heads, *batch_shape]."""
    if sinks and builder.layout is BatchLayout.PAGED:  # the paged-attention rewrite matches only nodes without sinks
        mask = replace(mask, sinks=tuple(decode_blocks(sinks.type, sinks.read_blocks()).ravel().tolist()))
        sinks = None
    q = swap_heads_and_tokens(q)
    if isinstance(kv, int):
        k, v, mask_leaf = builder.get_kv_cache(kv, mask)
    else:
        k, v = map(swap_heads_and_tokens, kv)
        k, v, mask_leaf = builder.update_kv_cache(k, v, weights, mask)
    scale = scale or ggml.to_int(q.ne[0]) ** -0.5
    heads = ggml.flash_attn_ext(q, k, v, mask_leaf, scale, mask.alibi, softcap, sinks)
    return heads.named(weights.qualify_name("attention"))


def project_output(builder: Builder, heads: Tensor, weights: Weights) -> Tensor:
    return linear(builder.to_batch_shape(heads), weights, "attn_output", builder.n_embd)


def swap_heads_and_tokens(x: Tensor) -> Tensor:
    return ggml.permute(x, 0, 2, 1, 3)


def create_cross_head_norm(builder: Builder, norm: Norm) -> Norm:
    """Return a function that applies `norm` to all heads of a token as one vector."""
    return lambda x, weights, name: ggml.reshape(norm(builder.to_batch_shape(x), weights, name), *x.ne)


def compute_query_scale(builder: Builder, scale: float, period: int, offset: int = 0) -> Tensor:
    """Return each token's attention temperature factor, `1 + scale * log(1 + (position + offset) // period)`."""
    positions = ggml.reshape(ggml.cast(builder.position_ids, "f32"), 1, 1, *builder.batch_shape)
    # Adding 0.5 keeps rounding errors from changing the floor at a multiple of `period`.
    steps = ggml.floor(ggml.scale(positions, 1 / period, 1 + (offset + 0.5) / period))
    return ggml.scale(ggml.log(steps), scale, 1)


def is_local_layer(builder: Builder, weights: Weights, default_period: int | None = None) -> bool:
    """Return whether the layer has local attention. A file has a flag per layer, or the period of global layers."""
    hparams = builder.hparams
    key = "attention.sliding_window_pattern"
    pattern = hparams.get_size(key, default_period, weights.layer, minimum=0)
    if isinstance(hparams.file.metadata.get(hparams.prefix + key), list):
        return bool(pattern)
    return pattern == 0 or not is_last_in_period(weights, pattern)


def is_last_in_period(weights: Weights, period: int) -> bool:
    """Return whether the layer is the last of a group of `period` layers."""
    return ((weights.layer or 0) + 1) % period == 0


def has_attention(builder: Builder, weights: Weights) -> bool:
    """Return whether a hybrid model's layer has attention. Other layers have a `head_count_kv` of 0."""
    return builder.hparams.get_size("attention.head_count_kv", 1, weights.layer, minimum=0) > 0
