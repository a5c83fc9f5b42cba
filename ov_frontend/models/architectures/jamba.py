"""Jamba: Mamba layers interleaved with attention layers that have no position encoding, and experts in some layers."""

from op_table.ggml import Tensor
from ov_frontend.models.attention import attention, has_attention
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe, has_experts
from ov_frontend.models.recurrent import build_mamba_layer


def build_jamba(builder: Builder) -> Tensor:
    x = builder.embed()
    for weights in builder.layers():
        build_mixer = attention if has_attention(builder, weights) else build_mamba_layer
        h = build_mixer(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        x = builder.drop_unwanted(x + h, weights)
        h = builder.rms_norm(x, weights, "ffn_norm")
        h = build_moe(builder, h, weights, normalize=False) if has_experts(weights) else build_gated_ffn(h, weights)
        x = x + h
    return builder.logits(x)
