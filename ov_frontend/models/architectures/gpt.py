"""GPT-2 and its derivatives: layer norms, and an ungated feed-forward network."""

from collections.abc import Callable
from functools import partial

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import (
    attention,
    compute_attention,
    create_cross_head_norm,
    project_output,
    project_qkv,
)
from ov_frontend.models.blocks import plain_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.inputs import CausalMask
from ov_frontend.models.rope import rope
from ov_frontend.models.weights import Weights


def build_gpt2(builder: Builder) -> Tensor:
    return _build_layers(builder, builder.embed() + builder.embed_positions(), partial(attention, builder))


def build_starcoder2(builder: Builder) -> Tensor:
    return _build_layers(builder, builder.embed(), partial(attention, builder, rope=rope(builder, RopeMode.NEOX)))


def build_gptneox(builder: Builder) -> Tensor:
    parallel_residual = builder.hparams.file.get_metadata("gptneox.use_parallel_residual", bool)
    build_attention = partial(attention, builder, rope=rope(builder, RopeMode.NEOX))
    return _build_layers(builder, builder.embed(), build_attention, parallel_residual)


def build_bloom(builder: Builder) -> Tensor:
    x = builder.layer_norm(builder.embed(), builder.weights, "token_embd_norm")
    return _build_layers(builder, x, partial(_build_alibi_attention, builder, max_bias=8))


def build_mpt(builder: Builder) -> Tensor:
    max_bias = builder.hparams.get_float("attention.max_alibi_bias", 0)
    qkv_limit = builder.hparams.get_float("attention.clamp_kqv", 0)
    x = builder.embed()
    if "position_embd.weight" in builder.weights:
        x = x + builder.embed_positions()
    return _build_layers(builder, x, partial(_build_alibi_attention, builder, max_bias=max_bias, qkv_limit=qkv_limit))


def _build_layers(
    builder: Builder, x: Tensor, build_attention: Callable[[Tensor, Weights], Tensor], parallel_residual: bool = False
) -> Tensor:
    for weights in builder.layers():
        h = build_attention(builder.layer_norm(x, weights, "attn_norm"), weights)
        residual = builder.drop_unwanted(x + h, weights)
        ffn_input = builder.drop_unwanted(x, weights) if parallel_residual else residual
        h = builder.layer_norm(ffn_input, weights, "ffn_norm")
        x = residual + plain_ffn(h, weights, activation=partial(_apply_scaled_gelu, weights=weights))
    return builder.logits(x, use_layer_norm=True)


def _apply_scaled_gelu(x: Tensor, weights: Weights) -> Tensor:
    scales = weights.get_optional("ffn.act.scales", x.ne[0])  # present in AWQ-quantized models
    return ggml.gelu(x) / scales if scales else ggml.gelu(x)


def _build_alibi_attention(
    builder: Builder, x: Tensor, weights: Weights, max_bias: float, qkv_limit: float = 0
) -> Tensor:
    q, k, v = project_qkv(builder, x, weights)
    if qkv_limit:
        q, k, v = (ggml.clamp(heads, -qkv_limit, qkv_limit) for heads in (q, k, v))
    if "attn_q_norm.weight" in weights:
        norm = create_cross_head_norm(builder, builder.layer_norm)
        q = norm(q, weights, "attn_q_norm")
        k = norm(k, weights, "attn_k_norm")
    else:  # llama.cpp normalizes both queries and keys, or neither
        weights.ignore_tensors(weights.qualify_name("attn_k_norm.weight"), weights.qualify_name("attn_k_norm.bias"))
    return project_output(builder, compute_attention(builder, q, (k, v), weights, CausalMask(alibi=max_bias)), weights)
