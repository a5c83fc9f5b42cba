"""Granite: Llama with scale factors. Granite 4 replaces attention with Mamba 2 in most layers."""

from functools import partial

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, has_attention
from ov_frontend.models.blocks import apply_scale
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn
from ov_frontend.models.recurrent import build_mamba2_layer
from ov_frontend.models.rope import rope


def build_granite(builder: Builder, is_hybrid: bool = False, force_rope: bool = False) -> Tensor:
    hparams = builder.hparams
    rotary = rope(builder, RopeMode.NORMAL) if force_rope or hparams.get_value("rope.scaling.finetuned", True) else None
    if not rotary:
        builder.weights.ignore_tensors("rope_freqs.weight")
    embedding_scale = hparams.get_float("embedding_scale", 0) or 1
    residual_scale = hparams.get_float("residual_scale", 0) or 1
    logit_scale = hparams.get_float("logit_scale", 0) or 1
    x = builder.embed(embedding_scale)
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if is_hybrid and not has_attention(builder, weights):
            h = build_mamba2_layer(builder, h, weights)
        else:
            h = attention(builder, h, weights, rotary, scale=hparams.get_float("attention.scale", 0))
        x = builder.drop_unwanted(x + apply_scale(h, residual_scale), weights)
        h = build_ffn(builder, builder.rms_norm(x, weights, "ffn_norm"), weights)
        x = x + apply_scale(h, residual_scale)
    return builder.logits(x, scale=1 / logit_scale)


build_granite_moe = partial(build_granite, force_rope=True)
build_granite_hybrid = partial(build_granite, is_hybrid=True)
