"""Layers that depend only on weights, and not on a builder."""

from collections.abc import Callable

from op_table import ggml
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim
from ov_frontend.models.weights import Weights

type Activation = Callable[[Tensor], Tensor]
type GLU = Callable[..., Tensor]  # takes the gate and the up projection, as two tensors or as the halves of one


def linear(x: Tensor, weights: Weights, name: str, width: Dim | None = None, matrix: Tensor | None = None) -> Tensor:
    """Project `x` by the matrix `name`, or by `matrix`, with the file's optional scale, LoRA adapter and bias."""
    y = ggml.mul_mat(matrix or weights(f"{name}.weight", x.ne[0], width), x)
    if scale := weights.get_optional(f"{name}.scale", 1):
        y = y * scale
    if lora_factors := weights.get_lora_factors(f"{name}.weight"):
        down, up = lora_factors
        y = y + ggml.mul_mat(up, ggml.mul_mat(down, x))
    return add_bias(y, weights, name).named(weights.qualify_name(name))


def add_bias(x: Tensor, weights: Weights, name: str) -> Tensor:
    """Add the bias of `name` to `x`, if the file has one."""
    bias = weights.get_optional(f"{name}.bias", x.ne[0])
    return x + bias if bias else x


def layer_norm(x: Tensor, weights: Weights, name: str, eps: float) -> Tensor:
    y = ggml.norm(x, eps) * weights(f"{name}.weight", x.ne[0])
    return add_bias(y, weights, name).named(weights.qualify_name(name))


def apply_softcap(x: Tensor, limit: float) -> Tensor:
    """Return `limit * tanh(x / limit)`, or `x` if `limit` is 0."""
    return ggml.scale(ggml.tanh(ggml.scale(x, 1 / limit)), limit) if limit else x


def apply_scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ggml.scale(x, factor)


def split_features(x: Tensor, *widths: Dim) -> list[Tensor]:
    """Split dimension 0 of `x` into contiguous tensors of these `widths`."""
    return [ggml.cont(view) for view in ggml.split(x, *widths)]


def squared_relu(x: Tensor) -> Tensor:
    return ggml.sqr(ggml.relu(x))


def plain_ffn(x: Tensor, weights: Weights, suffix: str = "", activation: Activation = ggml.gelu) -> Tensor:
    """Build a feed-forward network that has no separate gate matrix."""
    h = activation(linear(x, weights, f"ffn_up{suffix}"))
    return linear(h, weights, f"ffn_down{suffix}", x.ne[0])


def build_gated_ffn(x: Tensor, weights: Weights, suffix: str = "", glu: GLU = ggml.swiglu) -> Tensor:
    gate = linear(x, weights, f"ffn_gate{suffix}")
    up = linear(x, weights, f"ffn_up{suffix}", gate.ne[0])
    return linear(glu(gate, up), weights, f"ffn_down{suffix}", x.ne[0])
