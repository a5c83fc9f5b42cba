"""Llama, and the families that differ from it only in options."""

from functools import partial
from typing import Any

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, is_last_in_period
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn, read_routing_config
from ov_frontend.models.rope import detect_rope_mode, rope


def build_llama(
    builder: Builder,
    rope_mode: RopeMode = RopeMode.NORMAL,
    has_qk_norm: bool = False,
    ffn_norm_name: str = "ffn_norm",
    **routing: Any,
) -> Tensor:
    rotary = rope(builder, rope_mode)
    qk_norm = builder.rms_norm if has_qk_norm else None
    x = builder.embed()
    for weights in builder.layers():
        h = attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights, rotary, qk_norm=qk_norm)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_ffn(builder, builder.rms_norm(x, weights, ffn_norm_name), weights, **routing)
    return builder.logits(x)


build_qwen2 = partial(build_llama, rope_mode=RopeMode.NEOX)
build_qwen2moe = partial(build_qwen2, normalize=False)
build_qwen3 = partial(build_qwen2, has_qk_norm=True)
build_qwen3vl = partial(build_qwen3, rope_mode=RopeMode.IMROPE)
build_seed_oss = partial(build_qwen2, ffn_norm_name="post_attention_norm")


def build_qwen2vl(builder: Builder) -> Tensor:
    builder.weights.ignore_tensors("output.bias")  # llama.cpp loads but does not use it
    return build_llama(builder, RopeMode.MROPE)


def build_ernie4_5(builder: Builder) -> Tensor:
    builder.weights.ignore_tensors("attn_output.bias")  # llama.cpp loads but does not use it
    return build_llama(builder)


def build_glm4moe(builder: Builder) -> Tensor:
    rope_mode = detect_rope_mode(builder, RopeMode.NEOX)
    has_qk_norm = "blk.0.attn_q_norm.weight" in builder.weights
    routing = read_routing_config(builder, ggml.sigmoid)
    return build_llama(builder, rope_mode, has_qk_norm, "post_attention_norm", **routing)


def build_smollm3(builder: Builder) -> Tensor:
    rotary = rope(builder, RopeMode.NORMAL)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        h = attention(builder, h, weights, None if is_last_in_period(weights, 4) else rotary)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights)
    return builder.logits(x)
