"""Falcon-H1: attention and Mamba 2 in parallel in every layer."""

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.recurrent import build_mamba2_layer
from ov_frontend.models.rope import rope


def build_falcon_h1(builder: Builder) -> Tensor:
    builder.weights.ignore_tensors("rope_freqs.weight", "attn_output.bias")  # llama.cpp loads but does not use them
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        x = x + attention(builder, h, weights, rotary) + build_mamba2_layer(builder, h, weights)
        x = builder.drop_unwanted(x, weights)
        x = x + build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights)
    return builder.logits(x)
