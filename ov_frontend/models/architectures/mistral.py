"""Mistral 3: Llama with queries that are scaled up beyond the original context length."""

from dataclasses import replace

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import compute_attention, compute_query_scale, project_output, project_qkv
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn
from ov_frontend.models.rope import read_original_context, rope


def build_mistral3(builder: Builder) -> Tensor:
    hparams = builder.hparams
    rotary = replace(
        rope(builder, RopeMode.NORMAL, hparams.get_float("rope.scaling.yarn_log_multiplier", 0)),
        beta_fast=hparams.get_float("rope.scaling.yarn_beta_fast", 32, positive=True),
        beta_slow=hparams.get_float("rope.scaling.yarn_beta_slow", 1, positive=True),
    )
    temperature_scale = hparams.get_float("attention.temperature_scale", 0)
    query_scale = compute_query_scale(builder, temperature_scale, read_original_context(builder))
    x = builder.embed()
    for weights in builder.layers():
        q, k, v = project_qkv(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        q = rotary(q) * query_scale if temperature_scale else rotary(q)
        heads = compute_attention(builder, q, (rotary(k), v), weights)
        x = builder.drop_unwanted(x + project_output(builder, heads, weights), weights)
        x = x + build_ffn(builder, builder.rms_norm(x, weights, "ffn_norm"), weights)
    return builder.logits(x)
