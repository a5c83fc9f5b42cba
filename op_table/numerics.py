"""Conversions between a tensor's storage type and the type that ops compute in."""

import math

from op_table.emit import absolute, floor, where
from op_table.ggml.types import Type
from op_table.value import Value, emit_elementwise

DECOMPRESSION_KEY = "decompression_0"  # the rt_info key that marks a Convert of 16-bit weights

# Significand bits, the smallest normal number, and the smallest magnitude that rounds to infinity.
_HALF_FLOATS = {"f16": (11, 2.0**-14, 65520.0), "bf16": (8, 0.0, math.inf)}


def get_port_type(type_: Type) -> str:
    """Return the OpenVINO type that holds a tensor of `type_` between ops and at a model's ports."""
    return "f32" if type_.is_quantized else type_.name


def to_compute_type(value: Value) -> Value:
    """Convert `value` to its compute type: f32 for floats, and i32 for i8 and i16."""
    if value.dtype in ("f32", "i32", "i64"):
        return value
    converted = value.astype("i32" if value.dtype in ("i8", "i16") else "f32")
    if value.output.get_node().get_type_name() == "Constant" and converted.dtype == "f32":
        # Without this mark, a plugin constant-folds the Convert, and the weights double in size.
        converted.output.get_node().get_rt_info()[DECOMPRESSION_KEY] = ""
    return converted


def to_storage_type(value: Value, type_: Type, exact: bool) -> Value:
    """Convert `value` to the port type of `type_`. With `exact`, round to f16 and bf16 explicitly."""
    dtype = get_port_type(type_)
    if value.dtype == dtype:
        return value
    value = to_compute_type(value)
    if type_.is_integer and value.dtype == "f32":
        value = trunc(value)
    elif exact and dtype in _HALF_FLOATS:
        value = _round_significand(value.astype("f32"), *_HALF_FLOATS[dtype])
    return value.astype(dtype)


def trunc(x: Value) -> Value:
    return where(x < 0, -floor(-x), floor(x))


def _round_significand(x: Value, significand_bits: int, min_normal: float, overflow_threshold: float) -> Value:
    """Round `x` to `significand_bits` in f32 arithmetic.

    A plugin that computes in f32 eliminates a Convert to 16 bits and back.
    """
    magnitude = absolute(x)
    # Veltkamp's splitting rounds to nearest even. It would overflow near the f32 maximum, so such values are prescaled.
    prescale = where(magnitude < 2.0**100, 1.0, 2.0**-32)
    prescaled = x * prescale
    split = prescaled * (2.0 ** (24 - significand_bits) + 1)
    rounded = where(magnitude < math.inf, (split + (prescaled - split)) / prescale, x)
    if min_normal:
        subnormal_step = min_normal * 2.0 ** (1 - significand_bits)
        rounded = where(
            magnitude < min_normal,
            emit_elementwise("Round", x * (1 / subnormal_step), mode="half_to_even") * subnormal_step,
            rounded,
        )
        rounded = where(magnitude >= overflow_threshold, x * math.inf, rounded)
    return rounded
