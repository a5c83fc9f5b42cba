"""DeepSeek 2 and 3: multi-head latent attention (MLA), in which all heads share one latent vector and one RoPE key."""

import math
from functools import partial

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import compute_attention, compute_query_scale, project_output, swap_heads_and_tokens
from ov_frontend.models.blocks import linear, split_features
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn, read_routing_config
from ov_frontend.models.inputs import N_ROWS
from ov_frontend.models.rope import Rope, compute_yarn_mscale, rope
from ov_frontend.models.weights import Weights


def build_deepseek2(builder: Builder, is_mistral: bool = False) -> Tensor:
    hparams = builder.hparams
    log_multiplier = 10 * hparams.get_float("rope.scaling.yarn_log_multiplier", 0)  # files store 0.1 times the value
    # DeepSeek applies all of YaRN's magnitude scale to the attention scores, and none to the rotated vectors.
    rotary = rope(builder, RopeMode.NORMAL, log_multiplier if is_mistral or not log_multiplier else 1)
    mscale = rotary.attn_factor * compute_yarn_mscale(rotary.scaling_factor)
    mscale *= compute_yarn_mscale(rotary.scaling_factor, log_multiplier)
    query_scale = None
    if temperature_scale := hparams.get_float("attention.temperature_scale", 0):
        query_scale = compute_query_scale(builder, temperature_scale, hparams.get_size("attention.temperature_length"))
    is_glm_flash = builder.n_layers in (47, 48) and builder.n_vocab == 154880  # some files lack expert_gating_func
    routing = read_routing_config(builder, ggml.sigmoid if is_glm_flash else ggml.soft_max)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        h = _build_latent_attention(builder, h, weights, rotary, mscale, query_scale)
        x = builder.drop_unwanted(x + h, weights)
        x = x + build_ffn(builder, builder.rms_norm(x, weights, "ffn_norm"), weights, **routing)
    return builder.logits(x)


build_mistral4 = partial(build_deepseek2, is_mistral=True)


def _build_latent_attention(
    builder: Builder, x: Tensor, weights: Weights, rotary: Rope, mscale: float, query_scale: Tensor | None
) -> Tensor:
    hparams = builder.hparams
    # Older files have one matrix, attn_kv_b, that expands the latent vector to keys and values.
    is_absorbed = hparams.get_size("attention.key_length_mla", 0, minimum=0) > 0
    suffix = "_mla" if is_absorbed else ""
    key_size = hparams.get_size(f"attention.key_length{suffix}")
    value_size = hparams.get_size(f"attention.value_length{suffix}")
    n_heads = hparams.get_size("attention.head_count", layer=weights.layer)
    rank = hparams.get_size("attention.kv_lora_rank")
    n_rotated = hparams.get_size("rope.dimension_count")
    n_unrotated = key_size - n_rotated
    if n_unrotated < 1:
        raise FormatError(
            f"{hparams.file.path}: rope.dimension_count is {n_rotated}; it must be less than the head size, {key_size}"
        )

    if "attn_q.weight" in weights:
        q = linear(x, weights, "attn_q", key_size * n_heads)
    else:
        q = builder.rms_norm(linear(x, weights, "attn_q_a"), weights, "attn_q_a_norm")
        q = linear(q, weights, "attn_q_b", key_size * n_heads)
    q = ggml.reshape(q, key_size, n_heads, *builder.batch_shape)
    q, q_rope = split_features(q * query_scale if query_scale else q, n_unrotated, n_rotated)
    latent, k_rope = split_features(linear(x, weights, "attn_kv_a_mqa", rank + n_rotated), rank, n_rotated)
    latent = builder.rms_norm(latent, weights, "attn_kv_a_norm")
    q_rope = rotary(q_rope)
    k_rope = rotary(ggml.reshape(k_rope, n_rotated, 1, *builder.batch_shape))

    if is_absorbed:  # project the queries into the latent space, so that the cache has a single head
        q = _project_per_head(q, weights("attn_k_b.weight", n_unrotated, rank, n_heads))
        k = v = ggml.reshape(latent, rank, 1, *builder.batch_shape)
    else:
        kv = linear(latent, weights, "attn_kv_b", (n_unrotated + value_size) * n_heads)
        kv = ggml.reshape(kv, n_unrotated + value_size, n_heads, *builder.batch_shape)
        k, v = split_features(kv, n_unrotated, value_size)
        k_rope = ggml.repeat(k_rope, *q_rope.ne)
    q = ggml.concat(q, q_rope, 0)
    k = ggml.concat(k, k_rope, 0)
    heads = compute_attention(builder, q, (k, v), weights, scale=mscale**2 / math.sqrt(key_size))
    if is_absorbed:
        heads = _project_per_head(heads, weights("attn_v_b.weight", rank, value_size, n_heads))
    return project_output(builder, heads, weights)


def _project_per_head(heads: Tensor, matrices: Tensor) -> Tensor:
    """Multiply head `i` of `heads` by matrix `i` of `matrices`."""
    projected = ggml.mul_mat(matrices, swap_heads_and_tokens(ggml.reshape(heads, *heads.ne[:2], N_ROWS)))
    return ggml.cont(swap_heads_and_tokens(projected), matrices.ne[1], *heads.ne[1:])
