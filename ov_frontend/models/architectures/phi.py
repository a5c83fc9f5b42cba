"""Phi-2, whose attention and feed-forward network are parallel, and Phi-3 and 4."""

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention
from ov_frontend.models.blocks import plain_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe, has_experts
from ov_frontend.models.rope import rope


def build_phi2(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.layer_norm(x, weights, "attn_norm")
        x = builder.drop_unwanted(x + attention(builder, h, weights, rotary) + plain_ffn(h, weights), weights)
    return builder.logits(x, use_layer_norm=True)


def build_phi3(builder: Builder) -> Tensor:
    """Build Phi-3. As in llama.cpp, `attention.sliding_window` is ignored."""
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed()
    for weights in builder.layers():
        h = attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights, rotary)
        x = builder.drop_unwanted(x + h, weights)
        h = builder.rms_norm(x, weights, "ffn_norm")
        h = build_moe(builder, h, weights) if has_experts(weights) else plain_ffn(h, weights, activation=ggml.swiglu)
        x = x + h
    return builder.logits(x)
