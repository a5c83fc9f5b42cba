"""GLM-4: a norm before and after each block, and a fused gate and up projection."""

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention
from ov_frontend.models.blocks import plain_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.rope import detect_rope_mode, rope


def build_glm4(builder: Builder) -> Tensor:
    rotary = rope(builder, detect_rope_mode(builder, RopeMode.NORMAL))
    x = builder.embed()
    for weights in builder.layers():
        h = attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights, rotary)
        x = builder.drop_unwanted(x + builder.rms_norm(h, weights, "post_attention_norm"), weights)
        h = plain_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights, activation=ggml.swiglu)
        x = x + builder.rms_norm(h, weights, "post_ffw_norm")
    return builder.logits(x)
