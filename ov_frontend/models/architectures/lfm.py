"""Liquid's LFM2 and LFM3: gated short convolutions interleaved with attention layers."""

from op_table import ggml
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention, has_attention
from ov_frontend.models.blocks import build_gated_ffn, linear, split_features
from ov_frontend.models.builder import Builder
from ov_frontend.models.experts import build_moe, has_experts, read_gating_function
from ov_frontend.models.recurrent import build_causal_conv
from ov_frontend.models.rope import rope
from ov_frontend.models.weights import Weights


def build_lfm2(builder: Builder) -> Tensor:
    return _build_lfm2_layers(builder, builder.hparams.get_size("attention.sliding_window", 0, minimum=0))


def build_lfm2moe(builder: Builder) -> Tensor:
    return _build_lfm2_layers(builder, window=0)


def build_lfm3(builder: Builder) -> Tensor:
    hparams = builder.hparams
    global_rope = rope(builder, RopeMode.NEOX)
    local_rope = global_rope.to_local()

    def apply_optional_norm(h: Tensor, weights: Weights, name: str) -> Tensor:
        return builder.rms_norm(h, weights, name) if f"{name}.weight" in weights else h

    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if has_attention(builder, weights):
            is_local = hparams.get_size("attention.sliding_window_pattern", layer=weights.layer, minimum=0) > 0
            rotary = local_rope if is_local else global_rope
            window = hparams.get_size("attention.sliding_window") if is_local else 0
            h = attention(builder, h, weights, rotary, qk_norm=builder.rms_norm, gated_heads=True, window=window)
        else:
            h = _build_short_conv(builder, h, weights)
        x = builder.drop_unwanted(x + apply_optional_norm(h, weights, "post_attention_norm"), weights)
        h = build_gated_ffn(builder.rms_norm(x, weights, "ffn_norm"), weights)
        x = x + apply_optional_norm(h, weights, "post_ffw_norm")
    return builder.logits(x)


def _build_lfm2_layers(builder: Builder, window: int) -> Tensor:
    rotary = rope(builder, RopeMode.NEOX)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if has_attention(builder, weights):
            h = attention(builder, h, weights, rotary, qk_norm=builder.rms_norm, window=window)
        else:
            h = _build_short_conv(builder, h, weights)
        x = builder.drop_unwanted(x + h, weights)
        h = builder.rms_norm(x, weights, "ffn_norm")
        if has_experts(weights):
            x = x + build_moe(builder, h, weights, gating=read_gating_function(builder, ggml.sigmoid))
        else:
            x = x + build_gated_ffn(h, weights)
    return builder.logits(x, "token_embd_norm")


def _build_short_conv(builder: Builder, x: Tensor, weights: Weights) -> Tensor:
    n_embd = builder.n_embd
    input_gate, output_gate, x = split_features(linear(x, weights, "shortconv.in_proj", 3 * n_embd), *[n_embd] * 3)
    y = build_causal_conv(builder, input_gate * x, weights, "shortconv.conv")
    return linear(output_gate * y, weights, "shortconv.out_proj", n_embd)
