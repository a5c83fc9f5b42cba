"""Cohere's Command and StableLM: layer norms, and attention that may be parallel to the feed-forward network."""

from collections.abc import Callable
from dataclasses import replace

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, is_local_layer
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import LAYER_NORM_EPS_KEY, Builder
from ov_frontend.models.rope import Rope, rope
from ov_frontend.models.weights import Weights


def build_command_r(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NORMAL)
    return _build_command(builder, lambda x, weights: _build_normalized_attention(builder, x, weights, rotary))


def build_cohere2(builder: Builder) -> Tensor:
    """Build Cohere 2, in which only the sliding-window layers use RoPE."""
    global_rope = rope(builder, RopeMode.NORMAL)
    window = builder.hparams.get_size("attention.sliding_window")
    local_rope = replace(global_rope.to_local(keep_scaling=True), freq_base=global_rope.freq_base)

    def build_attention(x: Tensor, weights: Weights) -> Tensor:
        if is_local_layer(builder, weights, 4):
            return attention(builder, x, weights, local_rope, window=window)
        return attention(builder, x, weights)

    return _build_command(builder, build_attention)


def build_stablelm(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.layer_norm(x, weights, "attn_norm")
        x = builder.drop_unwanted(x + _build_normalized_attention(builder, h, weights, rotary), weights)
        if "ffn_norm.weight" in weights:
            h = builder.layer_norm(x, weights, "ffn_norm")
        else:
            h = builder.drop_unwanted(h, weights)
        x = x + build_gated_ffn(h, weights)
    return builder.logits(x, use_layer_norm=True)


def _build_command(builder: Builder, build_attention: Callable[[Tensor, Weights], Tensor]) -> Tensor:
    x = builder.embed()
    for weights in builder.layers():
        h = builder.layer_norm(x, weights, "attn_norm")
        x = builder.drop_unwanted(x + build_attention(h, weights), weights)
        x = x + build_gated_ffn(builder.drop_unwanted(h, weights), weights)
    return builder.logits(x, use_layer_norm=True, scale=builder.hparams.get_float("logit_scale", 0) or 1)


def _build_normalized_attention(builder: Builder, x: Tensor, weights: Weights, rotary: Rope) -> Tensor:
    def normalize_heads(heads: Tensor, weights: Weights, name: str) -> Tensor:
        """Apply a layer norm with separate gains per head, which only the larger models have."""
        gains = weights.get_optional(f"{name}.weight", *heads.ne[:2])
        return ggml.norm(heads, builder.hparams.get_float(LAYER_NORM_EPS_KEY)) * gains if gains else heads

    return attention(builder, x, weights, rotary, qk_norm=normalize_heads)
