"""What differs between instruction sets: the vector width, and the dot product of four pairs of bytes.

Each 32-bit lane of a weight vector holds four codes of one matrix row. A step multiplies them by four activation codes,
which are broadcast to every lane, so no horizontal sum is needed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, reduce

from llvmlite import ir

from op_table.kernels.codegen import I8, I16, I32, FunctionBuilder, IRValue, fill_vector
from op_table.kernels.machine_code import get_host_features

MAX_ACTIVATION_CODE = 127
_MAX_I16 = 2**15 - 1


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lane_count: int  # 32-bit lanes in a vector
    tile_token_count: int  # the tokens whose sums fit in the registers
    has_vnni: bool
    features: tuple[str, ...]  # as LLVM names them
    is_portable: bool = False  # emit generic IR in place of the intrinsics, so that any CPU can test this variant

    def create_dot_product(self, min_code: int, max_code: int, step_count: int) -> DotProduct:
        """Return the fastest dot product that is exact for `step_count` steps over codes in this range."""
        if self.has_vnni:
            return VnniDotProduct(self, -min_code)
        if 2 * step_count * MAX_ACTIVATION_CODE * max(-min_code, max_code) <= _MAX_I16:
            return NarrowDotProduct(self, -min_code)
        return SignedDotProduct(self, 0)

    def lookup_bytes(self, builder: FunctionBuilder, table: list[int], indices: IRValue) -> IRValue:
        """Return `table[index]` for each byte of `indices`. The table has 16 entries."""
        table_vector = indices.type(table * (self.lane_count // 4))
        if self.is_portable:
            return builder.call_outlined(_lookup_each_byte, indices.type, table_vector, indices)
        name = "llvm.x86.avx512.pshuf.b.512" if self.lane_count == 16 else "llvm.x86.avx2.pshuf.b"
        return builder.call_intrinsic(name, indices.type, table_vector, indices)

    def multiply_pairs(self, builder: FunctionBuilder, a: IRValue, b: IRValue) -> IRValue:
        """Return the sums of adjacent products in elements twice as wide. Bytes of `a` are unsigned."""
        is_bytes = a.type.element == I8
        result_type = ir.VectorType(I16 if is_bytes else I32, a.type.count // 2)
        if self.is_portable:
            return builder.call_outlined(_sum_adjacent_products, result_type, a, b)
        return builder.call_intrinsic(f"llvm.x86.avx2.pmadd.{'ub.sw' if is_bytes else 'wd'}", result_type, a, b)

    def pin_order(self, builder: FunctionBuilder, value: IRValue) -> IRValue:
        """Return `value` through an empty `asm`. Otherwise LLVM reorders the sums, and spills their terms."""
        if self.is_portable:
            return value
        return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


_AVX2_FEATURES = ("avx2", "fma", "f16c")
INSTRUCTION_SETS = (  # fastest first
    InstructionSet("avx512_vnni", 16, 6, True, (*_AVX2_FEATURES, "avx512bw", "avx512vl", "avx512vnni")),
    InstructionSet("avx_vnni", 8, 4, True, (*_AVX2_FEATURES, "avxvnni")),
    InstructionSet("avx2", 8, 4, False, _AVX2_FEATURES),
)


@cache
def detect_instruction_set() -> InstructionSet | None:
    """Return the host's fastest instruction set. A CPU with AMX gets none: the plugin's kernels may be faster there."""
    if "amx-int8" in (features := get_host_features()):
        return None
    return next((candidate for candidate in INSTRUCTION_SETS if features.issuperset(candidate.features)), None)


@dataclass(frozen=True)
class DotProduct(ABC):
    """The instructions multiply unsigned weights, so each code has `bias` added, and a sum starts from a correction."""

    isa: InstructionSet
    bias: int

    def compute_correction(self, builder: FunctionBuilder, codes: IRValue) -> IRValue:
        """Return the 32 bits that cancel the bias for a group of activation `codes`, which are i32."""
        return builder.mul(sum_lanes(builder, codes), I32(-self.bias))

    def start_sum(self, builder: FunctionBuilder, correction: IRValue) -> IRValue:
        return builder.broadcast_scalar(correction, self.isa.lane_count)

    @abstractmethod
    def add_products(self, builder: FunctionBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
        """Return `total` plus one step. `weights` and `activations` are vectors of bytes."""

    def finish_sum(self, builder: FunctionBuilder, total: IRValue) -> IRValue:
        """Return one i32 for each row."""
        return total


class VnniDotProduct(DotProduct):
    def add_products(self, builder: FunctionBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
        if self.isa.is_portable:
            return builder.add(total, builder.call_outlined(_sum_adjacent_products, total.type, weights, activations))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.isa.lane_count}"  # LLVM also selects AVX-VNNI's encoding for it
        return builder.call_intrinsic(name, total.type, total, weights, activations)


class NarrowDotProduct(DotProduct):
    """Accumulates two 16-bit sums for each row, and widens once per group. They may wrap before the last step."""

    def compute_correction(self, builder: FunctionBuilder, codes: IRValue) -> IRValue:
        pair = ir.VectorType(I16, 2)(ir.Undefined)
        for half in range(2):
            half_codes = builder.select_lanes(codes, [i for i in range(codes.type.count) if i // 2 % 2 == half])
            correction = builder.trunc(super().compute_correction(builder, half_codes), I16)
            pair = builder.insert_element(pair, correction, I32(half))
        return builder.bitcast(pair, I32)

    def start_sum(self, builder: FunctionBuilder, correction: IRValue) -> IRValue:
        return builder.bitcast(super().start_sum(builder, correction), ir.VectorType(I16, 2 * self.isa.lane_count))

    def add_products(self, builder: FunctionBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
        return builder.add(total, self.isa.multiply_pairs(builder, weights, activations))

    def finish_sum(self, builder: FunctionBuilder, total: IRValue) -> IRValue:
        return self.isa.multiply_pairs(builder, total, fill_vector(I16, total.type.count, 1))


class SignedDotProduct(DotProduct):
    """For 8-bit codes, whose unsigned products would saturate 16 bits. Each weight's sign moves to its activation."""

    def add_products(self, builder: FunctionBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
        magnitudes = builder.call_intrinsic(
            f"llvm.abs.v{weights.type.count}i8", weights.type, weights, ir.IntType(1)(0)
        )
        if self.isa.is_portable:
            is_negative = builder.icmp_signed("<", weights, weights.type(None))
            signed = builder.select(is_negative, builder.sub(weights.type(None), activations), activations)
        else:
            signed = builder.call_intrinsic("llvm.x86.avx2.psign.b", weights.type, activations, weights)
        pairs = self.isa.multiply_pairs(builder, magnitudes, signed)
        return builder.add(total, self.isa.multiply_pairs(builder, pairs, fill_vector(I16, pairs.type.count, 1)))


def sum_lanes(builder: FunctionBuilder, vector: IRValue) -> IRValue:
    return builder.call_intrinsic(f"llvm.vector.reduce.add.v{vector.type.count}i32", I32, vector)


def _lookup_each_byte(builder: FunctionBuilder, table: IRValue, indices: IRValue) -> IRValue:
    """The portable definition of pshufb, for indices below 16."""
    result = builder.create_variable(indices)
    with builder.emit_loop(0, indices.type.count) as lane:
        value = builder.extract_element(table, builder.extract_element(indices, lane))
        builder.store(builder.insert_element(builder.load(result), value, lane), result)
    return builder.load(result)


def _sum_adjacent_products(builder: FunctionBuilder, a: IRValue, b: IRValue) -> IRValue:
    """The portable definition of pmaddubsw, pmaddwd and vpdpbusd, for operands that do not saturate them."""
    result_type = builder.function.return_value.type
    extend_a = builder.zext if a.type.element == I8 else builder.sext
    stride = a.type.count // result_type.count
    products = []
    for first in range(stride):
        a_lanes, b_lanes = (builder.select_lanes(operand, range(first, a.type.count, stride)) for operand in (a, b))
        products.append(builder.mul(extend_a(a_lanes, result_type), builder.sext(b_lanes, result_type)))
    return reduce(builder.add, products)
