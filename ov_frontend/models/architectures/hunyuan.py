"""Hunyuan: Llama with query and key norms after RoPE."""

from dataclasses import replace
from functools import partial

from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import compute_attention, project_output, project_qkv
from ov_frontend.models.blocks import build_gated_ffn
from ov_frontend.models.builder import Builder
from ov_frontend.models.rope import detect_rope_mode, rope


def build_hunyuan(builder: Builder, is_multimodal: bool = False) -> Tensor:
    hparams = builder.hparams
    rotary = rope(builder, detect_rope_mode(builder, RopeMode.NEOX) if is_multimodal else RopeMode.NEOX)
    if alpha := hparams.get_float("rope.scaling.alpha", 0):  # NTK scaling
        n_heads = hparams.get_size("attention.head_count", layer=0)
        head_size = hparams.get_size("attention.key_length", builder.n_embd // n_heads, minimum=3)
        rotary = replace(rotary, freq_base=rotary.freq_base * alpha ** (head_size / (head_size - 2)))
    x = builder.embed()
    for weights in builder.layers():
        q, k, v = project_qkv(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        q = builder.rms_norm(rotary(q), weights, "attn_q_norm")
        k = builder.rms_norm(rotary(k), weights, "attn_k_norm")
        heads = compute_attention(builder, q, (k, v), weights)
        x = builder.drop_unwanted(x + project_output(builder, heads, weights), weights)
        x = x + build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights)
    return builder.logits(x)


build_hunyuan_vl = partial(build_hunyuan, is_multimodal=True)
