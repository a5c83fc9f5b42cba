"""Elementwise functions of one tensor."""

import math
from functools import partial

from op_table import emit
from op_table.context import Op
from op_table.emit import UnaryFunction, clip, exp, floor, minimum, sigmoid, where
from op_table.numerics import trunc
from op_table.registry import translates
from op_table.value import Value, emit_elementwise


def _gelu_quick(x: Value) -> Value:
    return x * sigmoid(x * 1.702)


def _hardsigmoid(x: Value) -> Value:
    return clip((x + 3) / 6, 0, 1)


def _exp(x: Value) -> Value:
    """Return `exp(x)` as `exp(x / 2)` squared, because the CPU plugin's Exp overflows slightly before f32 does."""
    root = exp(x * 0.5)
    return root * root


def _expm1(x: Value) -> Value:
    """Return `exp(x) - 1`, using a Taylor series near 0, where the subtraction would lose precision."""
    return where(emit.absolute(x) < 0.05, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), exp(x) - 1)


def _round(x: Value) -> Value:
    """Round half away from zero. The CPU plugin's mode for this also rounds up the largest float below 0.5."""
    truncated = trunc(x)
    return where(emit.absolute(x - truncated) >= 0.5, truncated + where(x < 0, -1, 1), truncated)


UNARY_FUNCTIONS: dict[str, UnaryFunction] = {
    "ABS": emit.absolute,
    "CEIL": lambda x: -floor(-x),
    "COS": emit.cos,
    "ELU": lambda x: where(x > 0, x, _expm1(x)),
    "EXP": _exp,
    "EXPM1": lambda x: _exp(x) - 1,
    "FLOOR": floor,
    "GELU": partial(emit_elementwise, "Gelu", approximation_mode="TANH"),
    "GELU_ERF": partial(emit_elementwise, "Gelu", approximation_mode="ERF"),
    "GELU_QUICK": _gelu_quick,
    "HARDSIGMOID": _hardsigmoid,
    "HARDSWISH": lambda x: x * _hardsigmoid(x),
    "LOG": emit.log,
    "NEG": lambda x: -x,
    "RELU": emit.relu,
    "ROUND": _round,
    "SGN": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "SIGMOID": sigmoid,
    "SILU": emit.silu,
    "SIN": emit.sin,
    "SOFTPLUS": emit.softplus,
    "SQR": lambda x: x * x,
    "SQRT": emit.sqrt,
    "STEP": lambda x: where(x > 0, 1, 0),
    "TANH": emit.tanh,
    "TRUNC": trunc,
}


@translates(*UNARY_FUNCTIONS)
def translate_unary_op(op: Op) -> Value:
    """Apply the function of that name elementwise."""
    return UNARY_FUNCTIONS[op.node.op](op.get_squeezed_input(0))


@translates("SCALE")
def scale(op: Op) -> Value:
    """Compute `x * scale + bias`."""
    scaled = op.get_squeezed_input(0) * op.params.scale
    return scaled + op.params.bias if op.params.bias else scaled


@translates("CLAMP")
def clamp(op: Op) -> Value:
    """Clamp each value to a range."""
    x = op.get_squeezed_input(0)
    low = op.params.min
    high = op.params.max
    x = x if high == math.inf else minimum(x, high)
    return x if low == -math.inf else emit.maximum(x, low)


@translates("LEAKY_RELU")
def leaky_relu(op: Op) -> Value:
    """Multiply the negative values by a slope."""
    x = op.get_squeezed_input(0)
    return where(x > 0, x, x * op.params.negative_slope)


@translates("XIELU")
def xielu(op: Op) -> Value:
    """Apply xIELU, which is quadratic above zero and exponential below."""
    x = op.get_squeezed_input(0)
    params = op.params
    return where(x > 0, params.alpha_p * x * x, (_expm1(minimum(x, params.eps)) - x) * params.alpha_n) + params.beta * x
