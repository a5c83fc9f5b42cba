"""Arithmetic on vectors of f32 in LLVM IR, with Python's operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

from llvmlite import ir

from op_table.kernels.codegen import F32, I32, I64, POINTER, FunctionBuilder, IRValue, fill_vector

LANE_COUNT = 8
_VECTOR = ir.VectorType(F32, LANE_COUNT)
_INTEGERS = ir.VectorType(I32, LANE_COUNT)
_EXPONENT_RANGE = -87.0, 88.0  # within which exp gives a normal f32
_MIN_SIGNIFICANT_EXPONENT = -60.0
_ROUNDING_ADDEND = 1.5 * 2**23  # after adding it, the low bits of a float are its nearest integer
_LN2_HIGH = 355 / 512  # its product with an exponent is exact
# Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions. Highest degree first.
_ERFC_ARGUMENT_SCALE = 0.3275911
_ERFC_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


@dataclass(frozen=True)
class Floats:
    builder: FunctionBuilder
    value: IRValue

    def __add__(self, other: Floats | float) -> Floats:
        return self._apply_instruction(self.builder.fadd, other)

    def __sub__(self, other: Floats | float) -> Floats:
        return self._apply_instruction(self.builder.fsub, other)

    def __mul__(self, other: Floats | float) -> Floats:
        return self._apply_instruction(self.builder.fmul, other)

    def __truediv__(self, other: Floats | float) -> Floats:
        return self._apply_instruction(self.builder.fdiv, other)

    def __rtruediv__(self, other: float) -> Floats:
        return fill_floats(self.builder, other) / self

    def __neg__(self) -> Floats:
        return Floats(self.builder, self.builder.fneg(self.value))

    def clamp_below(self, low: Floats | float) -> Floats:
        """Like `clamp_above`, this keeps a NaN."""
        return self._replace_where("<", low)

    def clamp_above(self, high: Floats | float) -> Floats:
        return self._replace_where(">", high)

    def sqrt(self) -> Floats:
        return Floats(self.builder, self.builder.call_intrinsic(f"llvm.sqrt.v{LANE_COUNT}f32", _VECTOR, self.value))

    def exp(self) -> Floats:
        """Return `2**n * exp(r)`, where `r` is small enough for a Taylor series of degree 6."""
        builder = self.builder
        x = self.clamp_below(_EXPONENT_RANGE[0]).clamp_above(_EXPONENT_RANGE[1])
        shifted = x * (1 / math.log(2)) + _ROUNDING_ADDEND
        n = shifted - _ROUNDING_ADDEND
        r = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
        series = fill_floats(builder, 1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = series * r + 1 / math.factorial(degree)
        biased_exponent = builder.add(builder.bitcast(shifted.value, _INTEGERS), fill_vector(I32, LANE_COUNT, 127))
        power = builder.bitcast(builder.shl(biased_exponent, fill_vector(I32, LANE_COUNT, 23)), _VECTOR)
        return series * Floats(builder, power)

    def exp_or_zero(self) -> Floats:
        """Return 0 where `exp` is negligible, since its products could be denormal, which is slow. This keeps a NaN."""
        is_significant = self.builder.fcmp_unordered(">", self.value, self._to_value(_MIN_SIGNIFICANT_EXPONENT))
        return self.exp().keep_lanes(is_significant, 0)

    def softplus(self) -> Floats:
        """Return `max(x, 0) + log(1 + e)` for `e = exp(-|x|)`. The logarithm is `2 atanh(e / (e + 2))`."""
        e = self.clamp_above(-self).exp()
        z = e / (e + 2)
        series = fill_floats(self.builder, 0)
        for degree in range(13, 0, -2):
            series = series * (z * z) + 2 / degree
        return self.clamp_below(0) + series * z

    def erfc(self) -> Floats:
        """The argument must not be negative. The formula's absolute error is at most 1.5e-7."""
        t = 1 / (self * _ERFC_ARGUMENT_SCALE + 1)
        series = fill_floats(self.builder, _ERFC_COEFFICIENTS[0])
        for coefficient in _ERFC_COEFFICIENTS[1:]:
            series = series * t + coefficient
        return series * t * (-self * self).exp_or_zero()

    def keep_lanes(self, mask: IRValue, fill_value: float) -> Floats:
        return Floats(self.builder, self.builder.select(mask, self.value, self._to_value(fill_value)))

    def reduce_lanes(self, combine: Callable[[Floats, Floats], Floats]) -> Floats:
        """Return the result in every lane."""
        result = self
        for distance in (4, 2, 1):
            swapped = self.builder.select_lanes(result.value, [i ^ distance for i in range(LANE_COUNT)])
            result = combine(result, Floats(self.builder, swapped))
        return result

    def sum_lanes(self) -> Floats:
        return self.reduce_lanes(Floats.__add__)

    def store_at(self, address: IRValue, *byte_offsets: IRValue) -> None:
        self.builder.store_value(self.value, address, *byte_offsets)

    def store_first_lane(self, address: IRValue) -> None:
        self.builder.store_value(self.builder.extract_element(self.value, I32(0)), address)

    def create_variable(self) -> IRValue:
        return self.builder.create_variable(self.value)

    def _apply_instruction(self, instruction: Callable[..., IRValue], other: Floats | float) -> Floats:
        return Floats(self.builder, instruction(self.value, self._to_value(other), flags=("contract",)))

    def _replace_where(self, comparison: str, bound: Floats | float) -> Floats:
        value = self._to_value(bound)
        is_replaced = self.builder.fcmp_ordered(comparison, self.value, value)
        return Floats(self.builder, self.builder.select(is_replaced, value, self.value))

    def _to_value(self, operand: Floats | float) -> IRValue:
        return (operand if isinstance(operand, Floats) else fill_floats(self.builder, operand)).value


@dataclass(frozen=True)
class Lanes:
    """One vector's elements of any row. Lanes after the end of the row read zeros, and are not written."""

    builder: FunctionBuilder
    byte_offset: IRValue
    mask: IRValue | None = None

    def load_floats(self, row: IRValue) -> Floats:
        builder = self.builder
        address = builder.compute_address(row, self.byte_offset)
        if self.mask is None:
            return load_floats(builder, address)
        name = f"llvm.masked.load.v{LANE_COUNT}f32.p0"
        return Floats(builder, builder.call_intrinsic(name, _VECTOR, address, self.mask, _VECTOR(None)))

    def store_floats(self, row: IRValue, values: Floats) -> None:
        address = self.builder.compute_address(row, self.byte_offset)
        if self.mask is None:
            values.store_at(address)
        else:
            self.builder.store_masked(values.value, address, self.mask)


def fill_floats(builder: FunctionBuilder, value: float) -> Floats:
    return Floats(builder, fill_vector(F32, LANE_COUNT, value))


def load_floats(builder: FunctionBuilder, address: IRValue, *byte_offsets: IRValue) -> Floats:
    return Floats(builder, builder.load_value(_VECTOR, address, *byte_offsets))


def allocate_floats(builder: FunctionBuilder, count: int) -> IRValue:
    address = builder.allocate_local(ir.ArrayType(_VECTOR, count // LANE_COUNT))
    address.type = POINTER  # llvmlite gives it a typed pointer, through which no single vector can be stored
    return address


def sum_each_vector(vectors: list[Floats]) -> Floats:
    """Return a vector whose lane `i` is the sum of `vectors[i]`. Only the last level moves values between halves."""
    builder = vectors[0].builder
    within_halves = [0, 2, 8, 10, 4, 6, 12, 14]
    for indices, distance in ((within_halves, 1), (within_halves, 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)):
        masks = [_INTEGERS([index + shift for index in indices]) for shift in (0, distance)]
        pairs = (
            [builder.shuffle_vector(a.value, b.value, mask) for mask in masks]
            for a, b in batched(vectors, 2, strict=True)
        )
        vectors = [Floats(builder, first) + Floats(builder, second) for first, second in pairs]
    return vectors[0]


def broadcast_float(builder: FunctionBuilder, scalar: IRValue) -> Floats:
    return Floats(builder, builder.broadcast_scalar(scalar, LANE_COUNT))


def emit_row_loop(builder: FunctionBuilder, length: IRValue, emit_body: Callable[[Lanes], None]) -> None:
    """Emit `emit_body` for each full vector of a row of `length` elements, and once more for any remainder."""
    remainder = builder.urem(length, I64(LANE_COUNT))
    full_bytes = builder.multiply_sizes(builder.sub(length, remainder), 4)
    with builder.emit_loop(0, full_bytes, 4 * LANE_COUNT) as byte_offset:
        emit_body(Lanes(builder, byte_offset))
    with builder.if_then(builder.icmp_signed(">", remainder, I64(0))):
        emit_body(Lanes(builder, full_bytes, builder.mask_first_lanes(remainder, LANE_COUNT)))


def emit_row_sum(builder: FunctionBuilder, length: IRValue, emit_terms: Callable[[Lanes], Floats]) -> Floats:
    """Return, in every lane, the sum of the terms of a row."""
    total = builder.create_variable(_VECTOR(None))

    def add_terms(lanes: Lanes) -> None:
        terms = emit_terms(lanes) if lanes.mask is None else emit_terms(lanes).keep_lanes(lanes.mask, 0)
        builder.store((terms + Floats(builder, builder.load(total))).value, total)

    emit_row_loop(builder, length, add_terms)
    return Floats(builder, builder.load(total)).sum_lanes()
