"""The argument of a translator: one node, and its operands as OpenVINO values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Protocol

from op_table.ggml.blocks import Array
from op_table.ggml.dims import Shape
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import Type
from op_table.kernels.matrix import KernelMatrix
from op_table.numerics import to_compute_type, to_storage_type
from op_table.target import Target
from op_table.value import Value
from op_table.weights.decompression import PackedWeight


class TensorReader(Protocol):
    shared_values: dict[Hashable, Any]

    def read_tensor(self, tensor: Tensor) -> Value:
        """Return the current values of `tensor`, in its storage type and in any shape."""

    def get_packed_weight(self, tensor: Tensor) -> PackedWeight | None: ...

    def has_kernel(self, node: Tensor) -> bool: ...

    def get_kernel_matrix(self, weight: Tensor) -> KernelMatrix: ...

    def get_float_array(self, weight: Tensor) -> Array: ...

    def keep_alive(self, owner: object) -> None: ...


@dataclass(frozen=True)
class Op:
    node: Tensor
    target: Target
    _memory: TensorReader

    @cached_property
    def params(self) -> SimpleNamespace:
        return self.node.params

    @property
    def shape(self) -> Shape:
        """The result's four sizes, in NumPy's order."""
        return self.node.shape

    def has_input(self, index: int) -> bool:
        return index < len(self.node.src) and self.node.src[index] is not None

    def src(self, index: int) -> Tensor:
        if index >= len(self.node.src) or (source := self.node.src[index]) is None:
            raise ValueError(f"operand {index} is missing")
        return source

    def input(self, index: int) -> Value:
        """Return operand `index` with four axes, as f32 or as integers, regardless of its type and strides."""
        return to_compute_type(self._memory.read_tensor(self.src(index))).reshape(*self.src(index).shape)

    def get_validated_inputs(self, build_node: Callable[..., Tensor], count: int) -> list[Value]:
        """Return the first `count` inputs, after `build_node`, the op's graph-building function, validates them."""
        rebuilt = build_node(*map(self.src, range(count)), **vars(self.params))
        if rebuilt.size != self.node.size:
            raise ValueError(f"the operands produce {rebuilt.size} elements; expected {self.node.size}")
        return [self.input(index) for index in range(count)]

    def get_optional_input(self, index: int) -> Value | None:
        return self.input(index) if self.has_input(index) else None

    def get_squeezed_input(self, index: int) -> Value:
        """Return `input(index)` without its first axis if that has size 1: the fastest kernels require three axes."""
        value = self.input(index)
        return value[0] if value.shape[0] == 1 else value

    def get_stored_input(self, index: int) -> Value:
        """Return `input(index)` in the tensor's storage type, for ops that only move values."""
        return self._memory.read_tensor(self.src(index)).reshape(*self.src(index).shape)

    def get_packed_weight(self, index: int) -> PackedWeight | None:
        """Return the constants of operand `index` if it is a quantized weight, otherwise None."""
        return self._memory.get_packed_weight(self.src(index))

    @property
    def has_kernel(self) -> bool:
        """Whether the target has a JIT-compiled kernel for this matmul."""
        return self._memory.has_kernel(self.node)

    def get_kernel_matrix(self, index: int) -> KernelMatrix:
        """Return operand `index`, packed for its JIT-compiled kernel."""
        return self._memory.get_kernel_matrix(self.src(index))

    def get_float_array(self, index: int) -> Array:
        """Return the values of operand `index`, a weight, in f32."""
        return self._memory.get_float_array(self.src(index))

    def keep_alive(self, owner: object) -> None:
        """Keep a reference to `owner` for as long as the converter's constants, which outlive its models."""
        self._memory.keep_alive(owner)

    def get_input_key(self, index: int) -> Hashable:
        """Return a key for `emit_shared_value` that is equal only for operands with the same values."""
        return self.has_input(index) and (self._memory.read_tensor(self.src(index)), self.src(index).shape)

    def emit_shared_value[T](self, key: Hashable, emit_value: Callable[[], T]) -> T:
        """Call `emit_value` once per `key` and share the result between nodes, as all layers share RoPE's angles."""
        if key not in self._memory.shared_values:
            self._memory.shared_values[key] = emit_value()
        return self._memory.shared_values[key]

    def round_to_storage_type(self, value: Value, type_: Type | None = None) -> Value:
        """Round `value` to `type_`, by default the result's. The converter applies this to a translator's result."""
        return to_storage_type(value, type_ or self.node.type, self.target.exact)
