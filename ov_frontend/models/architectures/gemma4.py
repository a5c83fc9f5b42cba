"""Gemma 4: per-layer embeddings, KV caches shared between layers, and experts in parallel with a dense network."""

import math

from op_table import ggml
from op_table.errors import UnsupportedError
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import compute_attention, is_local_layer, project_output, project_qkv
from ov_frontend.models.blocks import build_gated_ffn, linear
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe, has_experts
from ov_frontend.models.inputs import CausalMask
from ov_frontend.models.rope import Rope, rope
from ov_frontend.models.weights import Weights


def build_gemma4(builder: Builder) -> Tensor:
    global_rope = rope(builder, RopeMode.NEOX)
    local_rope = global_rope.to_local()
    x = builder.embed(math.sqrt(builder.n_embd))
    layer_embeddings = _build_layer_embeddings(builder, x)
    for layer, weights in enumerate(builder.layers()):
        h = builder.rms_norm(x, weights, "attn_norm")
        rotary = local_rope if is_local_layer(builder, weights) else global_rope
        h = _build_attention(builder, h, weights, rotary, _find_cache_layer(builder, layer))
        x = builder.drop_unwanted(x + builder.rms_norm(h, weights, "post_attention_norm"), weights)
        x = x + builder.rms_norm(_build_ffn(builder, x, weights), weights, "post_ffw_norm")
        if layer_embeddings:
            embedding = builder.drop_unwanted(ggml.cont(layer_embeddings[layer]), weights)
            h = ggml.geglu(linear(x, weights, "inp_gate", embedding.ne[0]), embedding)
            x = x + builder.rms_norm(linear(h, weights, "proj", builder.n_embd), weights, "post_norm")
        if scale := weights.get_optional("layer_output_scale.weight", 1):
            x = x * scale
    return builder.logits(x, softcap=builder.hparams.get_float("final_logit_softcapping", 30))


def _build_layer_embeddings(builder: Builder, x: Tensor) -> list[Tensor]:
    """Return each layer's embedding: a scaled sum of a second table's row and a projection of the embedding `x`."""
    weights = builder.weights
    size = builder.hparams.get_size("embedding_length_per_layer_input", minimum=0)
    if not size:
        return []
    width = size * builder.n_layers
    table = weights("per_layer_token_embd.weight", width, builder.n_vocab)
    table_rows = builder.to_batch_shape(ggml.get_rows(table, builder.input_ids))
    projected = ggml.scale(linear(x, weights, "per_layer_model_proj", width), builder.n_embd**-0.5)
    projected = ggml.reshape(projected, size, builder.n_layers, *builder.batch_shape)
    projected = builder.to_batch_shape(builder.rms_norm(projected, weights, "per_layer_proj_norm"))
    embeddings = ggml.scale(projected + ggml.scale(table_rows, math.sqrt(size)), math.sqrt(0.5))
    return ggml.split(embeddings, *[size] * builder.n_layers)


def _find_cache_layer(builder: Builder, layer: int) -> int:
    """Return the index of the layer whose KV cache `layer` reads.

    The last two layers with a cache are a local and a global one. A later layer reads the one of its attention type.
    """
    n_shared = builder.hparams.get_size("attention.shared_kv_layers", 0, minimum=0)
    n_caches = builder.hparams.get_size("block_count") - n_shared
    if layer < n_caches:
        return layer
    is_local = is_local_layer(builder, builder.weights.select_layer(layer))
    cache_layer = n_caches - (2 if is_local else 1)
    if cache_layer < 0 or is_local_layer(builder, builder.weights.select_layer(cache_layer)) != is_local:
        raise UnsupportedError(
            f"{builder.hparams.file.path}: with attention.shared_kv_layers = {n_shared}, "
            f"layer {layer} has no {'local' if is_local else 'global'} KV cache to share"
        )
    return cache_layer


def _build_attention(builder: Builder, x: Tensor, weights: Weights, rotary: Rope, cache_layer: int) -> Tensor:
    is_local = is_local_layer(builder, weights)
    kv: tuple[Tensor, Tensor] | int = cache_layer
    if cache_layer == weights.layer:
        has_values = "attn_v.weight" in weights or "attn_qkv.weight" in weights  # otherwise the keys are the values
        q, k, *v = project_qkv(builder, x, weights, "qkv" if has_values else "qk", is_local=is_local)
        kv = rotary(builder.rms_norm(k, weights, "attn_k_norm")), builder.normalize_rms(v[0] if v else k)
    else:
        for name in map(weights.qualify_name, ("attn_k", "attn_v", "attn_k_norm")):
            weights.ignore_tensors(f"{name}.weight", f"{name}.scale")
        (q,) = project_qkv(builder, x, weights, "q", is_local=is_local)
    mask = CausalMask(builder.hparams.get_size("attention.sliding_window") if is_local else 0)
    q = rotary(builder.rms_norm(q, weights, "attn_q_norm"))
    return project_output(builder, compute_attention(builder, q, kv, weights, mask, scale=1), weights)


def _build_ffn(builder: Builder, x: Tensor, weights: Weights) -> Tensor:
    dense = build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights, glu=ggml.geglu)
    if not has_experts(weights):
        return dense
    # `ffn_gate_inp.scale` holds the gains of the router's input norm, so `linear` must not apply it as a scale.
    router_input = ggml.scale(builder.rms_norm(x, weights, "ffn_gate_inp.scale"), builder.n_embd**-0.5)
    weights.ignore_tensors(weights.qualify_name("ffn_gate_inp.scale"))
    h = builder.rms_norm(x, weights, "pre_ffw_norm_2")
    routed = build_moe(builder, h, weights, glu=ggml.geglu, router_logits=linear(router_input, weights, "ffn_gate_inp"))
    return builder.rms_norm(dense, weights, "post_ffw_norm_1") + builder.rms_norm(routed, weights, "post_ffw_norm_2")
