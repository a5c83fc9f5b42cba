"""Mamba and Mamba 2."""

from op_table.ggml import Tensor
from ov_frontend.models.builder import Builder
from ov_frontend.models.recurrent import build_mamba2_layer, build_mamba_layer


def build_mamba(builder: Builder) -> Tensor:
    normalize_dt_b_c = builder.hparams.get_value("ssm.dt_b_c_rms", False)
    x = builder.embed()
    for weights in builder.layers():
        h = build_mamba_layer(builder, builder.rms_norm(x, weights, "attn_norm"), weights, normalize_dt_b_c)
        x = builder.drop_unwanted(x + h, weights)
    return builder.logits(x)


def build_mamba2(builder: Builder) -> Tensor:
    x = builder.embed()
    for weights in builder.layers():
        h = build_mamba2_layer(builder, builder.rms_norm(x, weights, "attn_norm"), weights)
        x = builder.drop_unwanted(x + h, weights)
    return builder.logits(x)
