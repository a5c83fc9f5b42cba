"""GPT-OSS: attention sinks, a sliding window in alternate layers, and experts with biases."""

from functools import partial

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import compute_attention, is_local_layer, project_output, project_qkv
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe
from ov_frontend.models.inputs import CausalMask
from ov_frontend.models.rope import rope

_GLU = partial(ggml.swiglu_oai, alpha=1.702, limit=7)


def build_gpt_oss(builder: Builder) -> Tensor:
    global_rope = rope(builder, RopeMode.NEOX)
    local_mask = CausalMask(builder.hparams.get_size("attention.sliding_window"))
    local_rope = global_rope.to_local(keep_scaling=True)
    x = builder.embed()
    for weights in builder.layers():
        is_local = is_local_layer(builder, weights, 2)
        rotary = local_rope if is_local else global_rope
        mask = local_mask if is_local else CausalMask()
        q, k, v = project_qkv(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        sinks = weights("attn_sinks.weight", q.ne[1])
        heads = compute_attention(builder, rotary(q), (rotary(k), v), weights, mask, sinks=sinks)
        x = builder.drop_unwanted(x + project_output(builder, heads, weights), weights)
        x = x + build_moe(builder, builder.rms_norm(x, weights, "post_attention_norm"), weights, glu=_GLU)
    return builder.logits(x)
