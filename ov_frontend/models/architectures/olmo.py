"""OLMo 2 and 3, which normalize each block's output instead of its input, and OLMoE."""

from dataclasses import replace

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, create_cross_head_norm, is_local_layer
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe
from ov_frontend.models.rope import rope


def build_olmo2(builder: Builder) -> Tensor:
    global_rope = rope(builder, RopeMode.NEOX)
    window = builder.hparams.get_size("attention.sliding_window", 0, minimum=0)
    local_rope = replace(global_rope.to_local(), freq_base=global_rope.freq_base, attn_factor=1)
    qk_norm = create_cross_head_norm(builder, builder.rms_norm)
    x = builder.embed()
    for weights in builder.layers():
        if window and is_local_layer(builder, weights, 4):
            h = attention(builder, x, weights, local_rope, qk_norm=qk_norm, window=window)
        else:
            h = attention(builder, x, weights, global_rope, qk_norm=qk_norm)
        x = builder.drop_unwanted(x + builder.rms_norm(h, weights, "post_attention_norm"), weights)
        x = x + builder.rms_norm(build_gated_ffn(x, weights), weights, "post_ffw_norm")
    return builder.logits(x)


def build_olmoe(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX)
    qk_norm = create_cross_head_norm(builder, builder.rms_norm)
    x = builder.embed()
    for weights in builder.layers():
        h = attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights, rotary, qk_norm=qk_norm)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_moe(builder, builder.rms_norm(x, weights, "ffn_norm"), weights, normalize=False)
    return builder.logits(x)
