"""Elementwise ops, gated linear units, normalization, reductions and matmuls."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from op_table.ggml.dims import Shape
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, create_broadcast_node, create_node_like, node
from op_table.ggml.types import F32, I64

__all__ = [
    "abs", "add", "ceil", "clamp", "cos", "count_equal", "cumsum", "div", "elu", "exp", "expm1", "floor", "geglu",
    "geglu_erf", "geglu_quick", "gelu", "gelu_erf", "gelu_quick", "group_norm", "hardsigmoid", "hardswish", "l2_norm",
    "leaky_relu", "log", "mean", "mul", "mul_mat", "neg", "norm", "out_prod", "reglu", "relu", "rms_norm", "round",
    "scale", "sgn", "sigmoid", "silu", "sin", "softplus", "sqr", "sqrt", "step", "sub", "sum", "sum_rows", "swiglu",
    "swiglu_clamp", "swiglu_oai", "tanh", "trunc", "xielu",
]  # fmt: skip

# ggml has one op for each of these families, and the first parameter word is the function's index in its list.
_UNARY = """ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_QUICK SILU HARDSWISH HARDSIGMOID EXP EXPM1 SOFTPLUS
    GELU_ERF XIELU FLOOR CEIL ROUND TRUNC"""
_GLU = "REGLU GEGLU SWIGLU SWIGLU_OAI GEGLU_ERF GEGLU_QUICK SWIGLU_CLAMP"
_FUNCTION_INDICES = {op: index for family in (_UNARY, _GLU) for index, op in enumerate(family.split())}

declare("XIELU", "_ alpha_n:f alpha_p:f beta:f eps:f")
declare(_GLU, "_ swapped alpha:f limit:f")
declare("SCALE", "scale:f bias:f")
declare("CLAMP", "min:f max:f")
declare("LEAKY_RELU", "negative_slope:f")
declare("NORM RMS_NORM L2_NORM", "eps:f")
declare("GROUP_NORM", "n_groups eps:f")


def _set_function_index(tensor: Tensor) -> Tensor:
    return replace(tensor, op_params=(_FUNCTION_INDICES.get(tensor.op, 0), *tensor.op_params[1:]))


def _create_unary_builder(op: str) -> Callable[[Tensor], Tensor]:
    return lambda a: _set_function_index(create_node_like(op, a))


def _build_glu(op: str, a: Tensor, b: Tensor | None = None, **values: float) -> Tensor:
    """Gate `b` by `a`. If `b` is None, gate the second half of each row by the first, or the reverse if `swapped`."""
    check_argument(b is None or b.ne == a.ne, op, f"{a!r} and {b!r} differ in shape")
    ne: Shape = a.ne if b else (a.ne[0] // 2, *a.ne[1:])
    return _set_function_index(node(op, a.type, ne, a, b, **values))


add = partial(create_broadcast_node, "ADD")
sub = partial(create_broadcast_node, "SUB")
mul = partial(create_broadcast_node, "MUL")
div = partial(create_broadcast_node, "DIV")
abs = _create_unary_builder("ABS")
sgn = _create_unary_builder("SGN")
neg = _create_unary_builder("NEG")
step = _create_unary_builder("STEP")
sqr = _create_unary_builder("SQR")
sqrt = _create_unary_builder("SQRT")
exp = _create_unary_builder("EXP")
expm1 = _create_unary_builder("EXPM1")
log = _create_unary_builder("LOG")
sin = _create_unary_builder("SIN")
cos = _create_unary_builder("COS")
tanh = _create_unary_builder("TANH")
floor = _create_unary_builder("FLOOR")
ceil = _create_unary_builder("CEIL")
round = _create_unary_builder("ROUND")
trunc = _create_unary_builder("TRUNC")
relu = _create_unary_builder("RELU")
elu = _create_unary_builder("ELU")
sigmoid = _create_unary_builder("SIGMOID")
silu = _create_unary_builder("SILU")
softplus = _create_unary_builder("SOFTPLUS")
gelu = _create_unary_builder("GELU")
gelu_erf = _create_unary_builder("GELU_ERF")
gelu_quick = _create_unary_builder("GELU_QUICK")
hardswish = _create_unary_builder("HARDSWISH")
hardsigmoid = _create_unary_builder("HARDSIGMOID")
cumsum = _create_unary_builder("CUMSUM")
reglu = partial(_build_glu, "REGLU")
swiglu = partial(_build_glu, "SWIGLU")
geglu = partial(_build_glu, "GEGLU")
geglu_erf = partial(_build_glu, "GEGLU_ERF")
geglu_quick = partial(_build_glu, "GEGLU_QUICK")


def swiglu_oai(a: Tensor, b: Tensor | None, alpha: float, limit: float) -> Tensor:
    return _build_glu("SWIGLU_OAI", a, b, alpha=alpha, limit=limit)


def swiglu_clamp(a: Tensor, b: Tensor | None, limit: float) -> Tensor:
    return _build_glu("SWIGLU_CLAMP", a, b, limit=limit)


def xielu(a: Tensor, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
    """Apply xIELU. `alpha_n` and `alpha_p` are the values before softplus, as a checkpoint stores them."""
    negative, positive = (x if x > 20 else math.log1p(math.exp(x)) for x in (alpha_n, alpha_p))
    return _set_function_index(
        create_node_like("XIELU", a, alpha_n=beta + negative, alpha_p=positive, beta=beta, eps=eps)
    )


def scale(a: Tensor, s: float, bias: float = 0) -> Tensor:
    return create_node_like("SCALE", a, scale=s, bias=bias)


def clamp(a: Tensor, min: float, max: float) -> Tensor:
    return create_node_like("CLAMP", a, min=min, max=max)


def leaky_relu(a: Tensor, negative_slope: float) -> Tensor:
    return create_node_like("LEAKY_RELU", a, negative_slope=negative_slope)


def norm(a: Tensor, eps: float) -> Tensor:
    return create_node_like("NORM", a, eps=eps)


def rms_norm(a: Tensor, eps: float) -> Tensor:
    return create_node_like("RMS_NORM", a, eps=eps)


def l2_norm(a: Tensor, eps: float) -> Tensor:
    return create_node_like("L2_NORM", a, eps=eps)


def group_norm(a: Tensor, n_groups: int, eps: float) -> Tensor:
    return create_node_like("GROUP_NORM", a, n_groups=n_groups, eps=eps)


def sum(a: Tensor) -> Tensor:
    return node("SUM", a.type, (), a)


def sum_rows(a: Tensor) -> Tensor:
    return node("SUM_ROWS", a.type, (1, *a.ne[1:]), a)


def mean(a: Tensor) -> Tensor:
    return node("MEAN", F32, (1, *a.ne[1:]), a)


def count_equal(a: Tensor, b: Tensor) -> Tensor:
    check_argument(a.ne == b.ne, "COUNT_EQUAL", f"{a!r} and {b!r} differ in shape")
    return node("COUNT_EQUAL", I64, (), a, b)


def mul_mat(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product of each row of `b` with each row of `a`: `b @ a.T` in NumPy's terms."""
    check_argument(a.ne[0] == b.ne[0] and can_tile_shape(a.ne[2:], b.ne[2:]), "MUL_MAT", f"{a!r} cannot multiply {b!r}")
    return node("MUL_MAT", F32, (a.ne[1], *b.ne[1:]), a, b)


def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """Return `b.T @ a`, in NumPy's terms."""
    check_argument(
        a.ne[1] == b.ne[1] and can_tile_shape(a.ne[2:], b.ne[2:]), "OUT_PROD", f"{a!r} cannot multiply {b!r}"
    )
    return node("OUT_PROD", F32, (a.ne[0], b.ne[0], *b.ne[2:]), a, b)
