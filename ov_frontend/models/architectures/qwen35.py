"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention every `full_attention_interval` layers."""

from functools import partial

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, is_last_in_period
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn
from ov_frontend.models.recurrent import build_delta_net_layer
from ov_frontend.models.rope import rope
from ov_frontend.models.weights import Weights


def build_qwen35(builder: Builder, is_qwen3next: bool = False) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX if is_qwen3next else RopeMode.IMROPE)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if _is_recurrent_layer(builder, weights):
            h = build_delta_net_layer(builder, h, weights, grouped_by_key_head=is_qwen3next)
        else:
            h = attention(builder, h, weights, rotary, qk_norm=builder.rms_norm, gated_queries=True)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_ffn(builder, builder.rms_norm(x, weights, "post_attention_norm"), weights)
    return builder.logits(x)


build_qwen3next = partial(build_qwen35, is_qwen3next=True)


def _is_recurrent_layer(builder: Builder, weights: Weights) -> bool:
    if weights.layer == builder.n_layers:  # the draft head
        return False
    default = not is_last_in_period(weights, builder.hparams.get_size("full_attention_interval", 4))
    return builder.hparams.get_size("attention.recurrent_layers", default, weights.layer, minimum=0) > 0
