"""Gemma 1 to 3: GeGLU. Gemma 2 and 3 add sliding windows, and a norm before and after each block."""

import math
from typing import Any

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, is_local_layer
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.rope import Rope, rope


def build_gemma(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed(math.sqrt(builder.n_embd))
    for weights in builder.layers():
        h = attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights, rotary)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights, glu=ggml.geglu)
    return builder.logits(x)


def build_gemma2(builder: Builder) -> Tensor:
    hparams = builder.hparams
    global_rope = rope(builder, RopeMode.NEOX)
    window = hparams.get_size("attention.sliding_window", 4096)
    softcap = hparams.get_float("attn_logit_softcapping", 50)
    local_rope = global_rope.to_local(keep_scaling=True)
    scale = _compute_attention_scale(builder, n_layers_27b=46)
    x = _build_layers(builder, global_rope, local_rope, window, period=2, scale=scale, softcap=softcap)
    return builder.logits(x, softcap=hparams.get_float("final_logit_softcapping", 30))


def build_gemma3(builder: Builder) -> Tensor:
    hparams = builder.hparams
    global_rope = rope(builder, RopeMode.NEOX)
    window = hparams.get_size("attention.sliding_window", 0, minimum=0)
    local_rope = global_rope.to_local()
    scale = _compute_attention_scale(builder, n_layers_27b=62)
    x = _build_layers(builder, global_rope, local_rope, window, period=6, scale=scale, qk_norm=builder.rms_norm)
    return builder.logits(x, softcap=hparams.get_float("final_logit_softcapping", 0))


def _build_layers(
    builder: Builder, global_rope: Rope, local_rope: Rope, window: int, period: int, **attention_options: Any
) -> Tensor:
    x = builder.embed(math.sqrt(builder.n_embd))
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if window and is_local_layer(builder, weights, period):
            h = attention(builder, h, weights, local_rope, window=window, **attention_options)
        else:
            h = attention(builder, h, weights, global_rope, **attention_options)
        x = builder.drop_unwanted(x + builder.rms_norm(h, weights, "post_attention_norm"), weights)
        h = build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights, glu=ggml.geglu)
        x = x + builder.rms_norm(h, weights, "post_ffw_norm")
    return x


def _compute_attention_scale(builder: Builder, n_layers_27b: int) -> float:
    """Return 1 / sqrt(n_embd / heads) for the 27B model, and otherwise 0, the default. No metadata key stores it."""
    width = builder.n_embd // builder.hparams.get_size("attention.head_count", layer=0)
    return max(width, 1) ** -0.5 if builder.n_layers == n_layers_27b else 0
