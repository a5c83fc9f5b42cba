"""Llama 4: chunked attention, except that every fourth layer has global attention and no RoPE."""

from op_table import ggml
from op_table.errors import UnsupportedError
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import (
    compute_attention,
    compute_query_scale,
    is_last_in_period,
    is_local_layer,
    project_output,
    project_qkv,
)
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_ffn
from ov_frontend.models.inputs import CausalMask
from ov_frontend.models.rope import rope

_CHUNK_LENGTH = 8192  # independent of the metadata, as in llama.cpp


def build_llama4(builder: Builder) -> Tensor:
    hparams = builder.hparams
    if hparams.get_size("attention.sliding_window", _CHUNK_LENGTH, minimum=0) == 0:
        raise UnsupportedError(f"{hparams.file.path}: llama4.attention.sliding_window = 0 is not supported")
    global_rope = rope(builder, RopeMode.NORMAL)
    local_rope = global_rope.to_local(keep_scaling=True)
    query_scale = compute_query_scale(builder, 0.1, _CHUNK_LENGTH, offset=1)
    local_mask = CausalMask(chunk=_CHUNK_LENGTH if builder.context > _CHUNK_LENGTH else 0)
    is_maverick = hparams.get_size("expert_count") == 128
    x = builder.embed()
    for weights in builder.layers():
        is_local = is_local_layer(builder, weights, 4)
        rotary = local_rope if is_local else global_rope
        q, k, v = project_qkv(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        if is_last_in_period(weights, 4):
            q = q * query_scale
        else:
            q, k = (rotary(heads) if is_maverick else builder.normalize_rms(rotary(heads)) for heads in (q, k))
        heads = compute_attention(builder, q, (k, v), weights, local_mask if is_local else CausalMask())
        x = builder.drop_unwanted(x + project_output(builder, heads, weights), weights)
        h = builder.rms_norm(x, weights, "ffn_norm")
        x = x + build_ffn(builder, h, weights, gating=ggml.sigmoid, normalize=False, scale_inputs=True)
    return builder.logits(x)
