"""Helpers for writing LLVM IR."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir

type IRValue = Any
type IRType = Any

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
POINTER = ir.PointerType()
VOID = ir.VoidType()


class FunctionBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Builds one function. Wherever a method takes an offset or a bound, a Python int stands for an i64."""

    def __init__(self, module: ir.Module, name: str, *parameter_types: IRType, return_type: IRType = VOID) -> None:
        super().__init__(ir.Function(module, ir.FunctionType(return_type, parameter_types), name).append_basic_block())

    def allocate_local(self, type_: IRType) -> IRValue:
        """Return uninitialized stack memory. Windows needs a library call in a function that has 4 KiB of it."""
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        address = self.alloca(type_)
        self.position_at_end(block)
        return address

    def create_variable(self, initial_value: IRValue) -> IRValue:
        """Return the address of a local variable, which LLVM promotes to a register."""
        self.store(initial_value, address := self.allocate_local(initial_value.type))
        return address

    def compute_address(self, pointer: IRValue, *byte_offsets: IRValue) -> IRValue:
        for offset in byte_offsets:
            pointer = self.gep(pointer, [_to_i64(offset)], source_etype=I8)
        return pointer

    def load_value(self, type_: IRType, pointer: IRValue, *byte_offsets: IRValue) -> IRValue:
        return self.load(self.compute_address(pointer, *byte_offsets), typ=type_, align=1)

    def index_array(self, pointer: IRValue, index: IRValue, *size_factors: IRValue) -> IRValue:
        """Return the address of an item whose size in bytes is the product of `size_factors`."""
        return self.compute_address(pointer, self.multiply_sizes(index, *size_factors))

    def load_fields(self, record: IRValue, dtype: np.dtype[Any]) -> SimpleNamespace:
        """Return the int64 fields of a record. LLVM removes the loads of those that are not used."""
        names = [name for name in dtype.names or () if dtype[name] == np.int64]
        return SimpleNamespace({name: self.load_value(I64, record, get_field_offset(dtype, name)) for name in names})

    def store_value(self, value: IRValue, pointer: IRValue, *byte_offsets: IRValue) -> None:
        self.store(value, self.compute_address(pointer, *byte_offsets), align=1)

    def store_words(self, pointer: IRValue, *values: IRValue) -> None:
        for index, value in enumerate(values):
            self.store_value(value, pointer, 8 * index)

    def increment_counter(self, address: IRValue, amount: IRValue = 1) -> IRValue:
        """Return the previous value of the i64 at `address`."""
        previous = self.load(address, typ=I64, align=1)
        self.store(self.add(previous, _to_i64(amount)), address, align=1)
        return previous

    def store_masked(self, floats: IRValue, address: IRValue, mask: IRValue) -> None:
        self.call_intrinsic(f"llvm.masked.store.v{floats.type.count}f32.p0", VOID, floats, address, mask)

    def multiply_sizes(self, first: IRValue, *others: IRValue) -> IRValue:
        for other in others:
            first = self.mul(first, _to_i64(other))
        return first

    def select_min(self, a: IRValue, b: IRValue) -> IRValue:
        return self.call_intrinsic("llvm.smin.i64", I64, _to_i64(a), _to_i64(b))

    def select_max(self, a: IRValue, b: IRValue) -> IRValue:
        return self.call_intrinsic("llvm.smax.i64", I64, _to_i64(a), _to_i64(b))

    def divide_rounding_up(self, a: IRValue, b: IRValue) -> IRValue:
        return self.udiv(self.add(a, self.sub(_to_i64(b), I64(1))), _to_i64(b))

    def prefetch_address(self, address: IRValue) -> None:
        """This cannot fault."""
        self.call_intrinsic("llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))

    def multiply_add(self, a: IRValue, b: IRValue, addend: IRValue) -> IRValue:
        return self.call_intrinsic(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, addend)

    def broadcast_scalar(self, scalar: IRValue, lane_count: int) -> IRValue:
        vector = self.insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, I32(0))
        return self.select_lanes(vector, [0] * lane_count)

    def select_lanes(self, vector: IRValue, indices: Sequence[int]) -> IRValue:
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(indices))(list(indices)))

    def mask_first_lanes(self, count: IRValue, lane_count: int) -> IRValue:
        """`count` is an i64, and may be negative or above `lane_count`."""
        limit = self.broadcast_scalar(self.trunc(self.select_min(count, lane_count), I32), lane_count)
        return self.icmp_signed("<", limit.type(list(range(lane_count))), limit)

    def call_address(self, address: IRValue, return_type: IRType, *arguments: IRValue) -> IRValue:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.call(self.inttoptr(_to_i64(address), signature.as_pointer()), arguments)

    def call_intrinsic(self, name: str, return_type: IRType, *arguments: IRValue) -> IRValue:
        """`name` may also be an external symbol."""
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    def call_outlined(self, emit_body: Callable[..., IRValue], return_type: IRType, *arguments: IRValue) -> IRValue:
        """Return `emit_body(builder, *arguments)` as a call to one shared function, which keeps compilation short."""
        name = f"{emit_body.__name__} {return_type} {arguments[0].type}"
        if name not in self.module.globals:
            builder = FunctionBuilder(self.module, name, *(value.type for value in arguments), return_type=return_type)
            builder.function.attributes.add("noinline")
            builder.ret(emit_body(builder, *builder.function.args))
        return self.call(self.module.globals[name], arguments)

    @contextmanager
    def emit_loop(self, start: IRValue, stop: IRValue, step: int = 1) -> Iterator[IRValue]:
        """Run the body of the `with` block for each index of `range(start, stop, step)`."""
        counter = self.create_variable(_to_i64(start))
        condition, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(condition)
        self.position_at_end(condition)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, _to_i64(stop)), body, end)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, I64(step)), counter)
        self.branch(condition)
        self.position_at_end(end)


def fill_vector(element_type: IRType, lane_count: int, value: float) -> IRValue:
    return ir.VectorType(element_type, lane_count)([value] * lane_count)


def find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def get_field_offset(dtype: np.dtype[Any], name: str) -> int:
    assert dtype.fields
    return dtype.fields[name][1]


def _to_i64(value: IRValue) -> IRValue:
    return I64(value) if isinstance(value, int) else value
