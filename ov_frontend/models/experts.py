"""Mixture-of-experts (MoE) layers."""

import math
from typing import Any

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim, to_int
from ov_frontend.models.blocks import GLU, Activation, apply_scale, build_gated_ffn, linear, squared_relu
from ov_frontend.models.builder import Builder
from ov_frontend.models.weights import Weights

_MIN_WEIGHT_SUM = 2.0**-14  # llama.cpp's lower bound on the sum of a token's routing weights


def build_ffn(builder: Builder, x: Tensor, weights: Weights, **routing: Any) -> Tensor:
    """Build a dense gated network, or a MoE with an optional shared expert, according to the layer's tensors."""
    if not has_experts(weights):
        return build_gated_ffn(x, weights)
    routed = build_moe(builder, x, weights, **routing)
    if "ffn_up_shexp.weight" not in weights:
        return routed
    shared = build_gated_ffn(x, weights, "_shexp")
    if "ffn_gate_inp_shexp.weight" in weights:
        shared = shared * ggml.sigmoid(linear(x, weights, "ffn_gate_inp_shexp", 1))
    return routed + shared


def build_moe(
    builder: Builder,
    x: Tensor,
    weights: Weights,
    *,
    gating: Activation = ggml.soft_max,
    normalize: bool = True,
    scale: float = 1,
    glu: GLU | None = ggml.swiglu,  # None selects ungated experts with a squared ReLU
    router_logits: Tensor | None = None,  # for a router whose input is not `x`
    scale_inputs: bool = False,  # apply the routing weights to the experts' inputs instead of their outputs
) -> Tensor:
    """Route each token of `x` to its top-k experts, and return the weighted sum of their outputs."""
    n_rows = x.size // x.ne[0]
    router_logits = router_logits or linear(x, weights, "ffn_gate_inp")
    n_experts = router_logits.ne[0]
    router_logits = ggml.reshape(router_logits, n_experts, n_rows)
    expert_ids, routing_weights = _route_tokens(builder, router_logits, weights, gating, normalize)
    routing_weights = ggml.reshape(apply_scale(routing_weights, scale), 1, *expert_ids.ne[:2])

    def project_by_expert(h: Tensor, name: str, width: Dim | None = None) -> Tensor:
        matrices = weights(f"{name}.weight", h.ne[0], width, n_experts)
        y = ggml.mul_mat_id(matrices, h, expert_ids).named(weights.qualify_name(name))
        if scales := weights.get_optional(f"{name}.scale", n_experts):
            scales = ggml.get_rows(ggml.reshape(scales, 1, n_experts), ggml.reshape(expert_ids, expert_ids.size))
            y = y * ggml.reshape(scales, *routing_weights.ne)
        if lora_factors := weights.get_lora_factors(f"{name}.weight"):
            down, up = lora_factors
            y = y + ggml.mul_mat_id(up, ggml.mul_mat_id(down, h, expert_ids), expert_ids)
        biases = weights.get_optional(f"{name}.bias", y.ne[0], n_experts)
        return ggml.add_id(y, biases, expert_ids) if biases else y

    h = ggml.reshape(x, x.ne[0], 1, n_rows)
    if scale_inputs:
        h = ggml.repeat(h, x.ne[0], *expert_ids.ne[:2]) * routing_weights
        routing_weights = ggml.fill(routing_weights, 1)
    if not glu:
        h = squared_relu(project_by_expert(h, "ffn_up_exps"))
    elif "ffn_gate_up_exps.weight" in weights:
        h = glu(project_by_expert(h, "ffn_gate_up_exps"), None)
    else:
        gate = project_by_expert(h, "ffn_gate_exps")
        h = glu(gate, project_by_expert(h, "ffn_up_exps", gate.ne[0]))
    return ggml.reshape(ggml.out_prod(project_by_expert(h, "ffn_down_exps", x.ne[0]), routing_weights), *x.ne)


def has_experts(weights: Weights) -> bool:
    return "ffn_gate_inp.weight" in weights


def read_gating_function(builder: Builder, default: Activation) -> Activation:
    return (default, ggml.soft_max, ggml.sigmoid)[builder.hparams.get_choice("expert_gating_func", 0, 1, 2)]


def read_routing_config(builder: Builder, default_gating: Activation) -> dict[str, Any]:
    """Return keyword arguments for `build_moe`, for families that store them in the metadata."""
    return {
        "gating": read_gating_function(builder, default_gating),
        "normalize": builder.hparams.get_value("expert_weights_norm", False),
        "scale": builder.hparams.get_float("expert_weights_scale", 0) or 1,
    }


def _route_tokens(
    builder: Builder, router_logits: Tensor, weights: Weights, gating: Activation, normalize: bool
) -> tuple[Tensor, Tensor]:
    """Return each token's expert ids and routing weights, both [experts used, tokens]."""
    hparams = builder.hparams
    n_experts = to_int(router_logits.ne[0])
    n_used = hparams.get_size("expert_used_count", layer=weights.layer)
    n_groups = hparams.get_size("expert_group_count", 0, minimum=0)
    if n_used > n_experts:
        raise FormatError(f"{hparams.file.path}: expert_used_count is {n_used}, but there are {n_experts} experts")
    probabilities = gating(router_logits)
    bias = weights.get_optional("exp_probs_b.bias", n_experts)  # affects the selection, not the routing weights
    routing_scores = probabilities + bias if bias else probabilities
    if n_groups > 1:
        routing_scores = _mask_unselected_groups(builder, routing_scores, n_groups)
    elif not bias:
        routing_scores = router_logits  # the same order, without the ties of a saturated sigmoid
    expert_ids = ggml.top_k(routing_scores, n_used)
    if normalize and gating is ggml.soft_max and routing_scores is router_logits:
        # The unselected logits cancel in the normalization, and the sum is far above _MIN_WEIGHT_SUM.
        return expert_ids, ggml.soft_max(_gather_elements(router_logits, expert_ids))
    routing_weights = _gather_elements(probabilities, expert_ids)
    if normalize:
        routing_weights = routing_weights / ggml.clamp(ggml.sum_rows(routing_weights), _MIN_WEIGHT_SUM, math.inf)
    return expert_ids, routing_weights


def _mask_unselected_groups(builder: Builder, routing_scores: Tensor, n_groups: int) -> Tensor:
    """Set `routing_scores` to -inf outside the top groups. A group's score is the sum of its two highest."""
    n_experts = to_int(routing_scores.ne[0])
    n_rows = routing_scores.ne[1]
    n_used_groups = builder.hparams.get_size("expert_group_used_count")
    if n_experts % n_groups or n_experts < 2 * n_groups or n_used_groups > n_groups:
        raise FormatError(
            f"{builder.hparams.file.path}: expert_group_count = {n_groups} and "
            f"expert_group_used_count = {n_used_groups} are invalid for {n_experts} experts"
        )
    groups = ggml.reshape(routing_scores, n_experts // n_groups, n_groups * n_rows)
    group_scores = ggml.reshape(ggml.sum_rows(_gather_elements(groups, ggml.top_k(groups, 2))), n_groups, n_rows)
    groups = ggml.reshape(groups, groups.ne[0], n_groups, n_rows)
    group_ids = ggml.top_k(group_scores, n_used_groups)
    masked = ggml.set_rows(ggml.fill(groups, -math.inf), ggml.get_rows(groups, group_ids), group_ids)
    return ggml.reshape(masked, *routing_scores.ne)


def _gather_elements(rows: Tensor, indices: Tensor) -> Tensor:
    return ggml.reshape(ggml.get_rows(ggml.reshape(rows, 1, *rows.ne[:2]), indices), *indices.ne)
