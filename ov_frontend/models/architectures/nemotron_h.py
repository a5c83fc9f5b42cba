"""Nemotron-H: each layer is Mamba 2, attention without position encoding, or a feed-forward network."""

from op_table import ggml
from op_table.ggml import Tensor
from ov_frontend.models.attention import attention, has_attention
from ov_frontend.models.blocks import linear, plain_ffn, squared_relu
from ov_frontend.models.builder import LAYER_NORM_EPS_KEY, Builder
from ov_frontend.models.experts import build_moe, has_experts
from ov_frontend.models.recurrent import build_mamba2_layer
from ov_frontend.models.weights import Weights


def build_nemotron_h(builder: Builder) -> Tensor:
    _select_eps_key(builder)
    x = builder.embed()
    for weights in builder.layers():
        h = builder.rms_norm(x, weights, "attn_norm")
        if builder.hparams.get_size("feed_forward_length", 0, weights.layer, minimum=0):
            h = _build_ffn(builder, h, weights)
        elif has_attention(builder, weights):
            h = attention(builder, h, weights)
        else:
            h = build_mamba2_layer(builder, h, weights)
        x = builder.drop_unwanted(x + h, weights)
    return builder.logits(x)


def build_nemotron_h_draft_head(builder: Builder) -> Tensor:
    """Unlike the other layers, it has both attention and a feed-forward network."""
    _select_eps_key(builder)
    x = builder.embed()
    (weights,) = builder.layers()
    x = builder.drop_unwanted(x + attention(builder, builder.rms_norm(x, weights, "attn_norm"), weights), weights)
    x = x + _build_ffn(builder, builder.rms_norm(x, weights, "post_attention_norm"), weights)
    return builder.logits(x, use_layer_norm=True)


def _select_eps_key(builder: Builder) -> None:
    if builder.rms_eps_key not in builder.hparams:
        builder.rms_eps_key = LAYER_NORM_EPS_KEY


def _build_ffn(builder: Builder, x: Tensor, weights: Weights) -> Tensor:
    dense = plain_ffn(x, weights, "_shexp" if has_experts(weights) else "", squared_relu)
    return _build_routed_experts(builder, x, weights) + dense if has_experts(weights) else dense


def _build_routed_experts(builder: Builder, x: Tensor, weights: Weights) -> Tensor:
    is_latent = "ffn_latent_down.weight" in weights
    normalize = builder.hparams.get_value("expert_weights_norm", False)
    h = linear(x, weights, "ffn_latent_down") if is_latent else x
    router_logits = linear(x, weights, "ffn_gate_inp")
    h = build_moe(builder, h, weights, gating=ggml.sigmoid, normalize=normalize, glu=None, router_logits=router_logits)
    h = ggml.scale(h, builder.hparams.get_float("expert_weights_scale", 0) or 1)
    return linear(h, weights, "ffn_latent_up", builder.n_embd) if is_latent else h
