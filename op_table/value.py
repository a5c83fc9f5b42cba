"""An OpenVINO output with a symbolic shape and NumPy's operators."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from types import EllipsisType
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike, NDArray
from openvino.utils.node_factory import NodeFactory

from op_table.context_variables import set_context_variable
from op_table.errors import UnsupportedError
from op_table.ggml import dims
from op_table.ggml.dims import Atom, Dim, Expr, Shape, multiply_dims

type Operand = Value | Dim | float | NDArray[Any]
type Index = slice | Dim | EllipsisType | None


@dataclass(frozen=True, eq=False)
class Value:
    """An OpenVINO output. Axes are in NumPy's order, so ggml's dimension 0 is axis -1."""

    output: ov.Output
    shape: Shape
    reshape_source: Value | None = None  # lets a chain of reshapes emit at most one Reshape

    __array_ufunc__ = None  # makes `array * value` call `__rmul__`

    @property
    def dtype(self) -> str:
        return self.output.get_element_type().get_type_name()

    @property
    def size(self) -> Dim:
        return multiply_dims(self.shape)

    def astype(self, dtype: str) -> Value:
        return self if dtype == self.dtype else node("Convert", self, shape=self.shape, destination_type=dtype)

    def reshape(self, *shape: Dim) -> Value:
        """Return the same elements in `shape`, in which one size may be -1."""
        if -1 in shape:
            shape = tuple(self.size // -multiply_dims(shape) if n == -1 else n for n in shape)
        if shape == self.shape:
            return self
        source = self.reshape_source or self
        if shape == source.shape:
            return source
        if multiply_dims(shape) != self.size:
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        # A constant pattern has no runtime cost: 0 copies the input's size, and -1 is inferred.
        pattern = [0 if isinstance(n, Expr) and source.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        if sum(isinstance(n, Expr) for n in pattern) == 1:
            pattern = [-1 if isinstance(n, Expr) else n for n in pattern]
        special_zero = 0 not in shape
        target = emit_vector(pattern if special_zero else shape)
        output = node("Reshape", source, target, shape=shape, special_zero=special_zero).output
        return Value(output, shape, source)

    def transpose(self, *order: int) -> Value:
        shape = tuple(self.shape[axis] for axis in order)
        if list(order) == sorted(order):
            return self
        return node("Transpose", self, emit_vector(order), shape=shape)

    def swapaxes(self, axis1: int = -1, axis2: int = -2) -> Value:
        order = list(range(len(self.shape)))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.transpose(*order)

    def broadcast_to(self, *shape: Dim) -> Value:
        if shape == self.shape:
            return self
        # Only the expanded sizes are specified, so that the others need not be computed at run time.
        pairs = zip_longest(self.shape[::-1], shape[::-1], fillvalue=1)
        target = [1 if size == target_size else target_size for size, target_size in pairs][::-1]
        return node("Broadcast", self, emit_vector(target), shape=shape, mode="bidirectional")

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        axis %= len(self.shape)
        if (start, size) == (0, self.shape[axis]):
            return self
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if isinstance(start, Expr) and isinstance(size, int):
            # Unlike a Slice from a runtime offset, this keeps the shape static.
            return node("Gather", self, arange(size) * step + start, constant(axis), shape=shape, batch_dims=0)
        bounds = (start, start + (size - 1) * step + 1, step, axis)
        return node("Slice", self, *(emit_vector([n]) for n in bounds), shape=shape)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        """Apply NumPy's basic indexing. Steps must be positive, and bounds must lie inside the axis."""
        parts = index if isinstance(index, tuple) else (index,)
        n_ellipsis_axes = len(self.shape) - sum(part is not None and part is not ... for part in parts)
        value = self
        axis = 0
        shape = list[Dim]()
        for part in parts if ... in parts else (*parts, ...):
            if part is None:
                shape.append(1)
            elif isinstance(part, EllipsisType):
                shape += self.shape[axis : axis + n_ellipsis_axes]
                axis += n_ellipsis_axes
            else:
                length = self.shape[axis]
                if isinstance(part, slice):
                    start = _normalize_index(part.start or 0, length)
                    step = part.step or 1
                    stop = length if part.stop is None else _normalize_index(part.stop, length)
                    value = value.slice(axis, start, (stop - start + step - 1) // step, step)
                    shape.append(value.shape[axis])
                else:
                    value = value.slice(axis, _normalize_index(part, length), 1)
                axis += 1
        return value.reshape(*shape)

    def __add__(self, other: Operand) -> Value:
        return emit_elementwise("Add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return emit_elementwise("Add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return emit_elementwise("Subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return emit_elementwise("Subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if isinstance(other, int | float) and other == 1 else emit_elementwise("Multiply", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return emit_elementwise("Divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return emit_elementwise("Divide", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide and round down. The operands must be integers."""
        return emit_elementwise("Divide", self, other, m_pythondiv=True)

    def __rfloordiv__(self, other: Operand) -> Value:
        return emit_elementwise("Divide", other, self, m_pythondiv=True)

    def __pow__(self, other: Operand) -> Value:
        return emit_elementwise("Power", self, other)

    def __neg__(self) -> Value:
        return self * -1

    def __lt__(self, other: Operand) -> Value:
        return emit_elementwise("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return emit_elementwise("LessEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return emit_elementwise("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return emit_elementwise("GreaterEqual", self, other)

    def __and__(self, other: Value) -> Value:
        return emit_elementwise("LogicalAnd", self, other)

    def __or__(self, other: Value) -> Value:
        return emit_elementwise("LogicalOr", self, other)

    def equals(self, other: Operand) -> Value:
        return emit_elementwise("Equal", self, other)


def create_node(op_type: str, *inputs: Value, opset: int = 15, **attributes: Any) -> ov.Node:
    """Create an operation and append it to `created_nodes`. `attributes` use the names of OpenVINO's IR."""
    operation = _get_node_factory(opset).create(op_type, [value.output for value in inputs], attributes)
    record_node(operation)
    return operation


def record_node(operation: ov.Node) -> None:
    if (recorded_nodes := created_nodes.get()) is not None:
        recorded_nodes.append(operation)


def node(op_type: str, *inputs: Value, shape: Sequence[Dim] | None = None, **attributes: Any) -> Value:
    """Emit an operation with one output. If `shape` is None, OpenVINO must be able to infer a static shape."""
    return wrap_output(create_node(op_type, *inputs, **attributes).output(0), shape)


def wrap_output(output: ov.Output, shape: Sequence[Dim] | None = None) -> Value:
    if shape is None:
        if output.get_partial_shape().is_dynamic:
            raise UnsupportedError(
                f"a static shape is required, but the inferred shape is {output.get_partial_shape()}"
            )
        shape = output.get_shape()
    return Value(output, tuple(shape))


def emit_elementwise(op_type: str, *operands: Operand, **attributes: Any) -> Value:
    """Emit a broadcasting operation. Python numbers take the type of the first Value in `operands`."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    values = [to_value(operand, dtype) for operand in operands]
    return node(op_type, *values, shape=broadcast_shapes(*(value.shape for value in values)), **attributes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)[::-1]


def to_value(operand: Operand, dtype: str) -> Value:
    if isinstance(operand, Value):
        return operand
    return emit_scalar(operand).astype(dtype) if isinstance(operand, Expr) else constant(operand, dtype)


def constant(values: ArrayLike, dtype: str = "i32") -> Value:
    if dtype == "bf16":  # NumPy has no such type
        return constant(values, "f32").astype(dtype)
    array = np.array(values, getattr(ov.Type, dtype).to_dtype(), order="C")
    return Value(ov.op.Constant(array).output(0), array.shape)


def parameter(name: str, dtype: str, shape: Sequence[Dim]) -> Value:
    parameter_node = ov.op.Parameter(getattr(ov.Type, dtype), to_partial_shape(shape))
    parameter_node.set_friendly_name(name)
    if name:
        parameter_node.output(0).get_tensor().set_names({name})
    return Value(parameter_node.output(0), tuple(shape))


def to_partial_shape(shape: Sequence[Dim]) -> ov.PartialShape:
    return ov.PartialShape([-1 if isinstance(n, Expr) else n for n in shape])


def emit_scalar(dim: Dim) -> Value:
    """Return the runtime value of `dim`, as an i32 scalar."""
    if not isinstance(dim, Expr):
        return constant(dim)
    resolve_symbol, emitted = _symbol_scope.get()
    if dim not in emitted:
        emitted[dim] = dims.evaluate_dim(dim, resolve_symbol, lambda a, b: emit_elementwise("Minimum", a, b))
    return emitted[dim]


def emit_vector(sizes: Sequence[Dim]) -> Value:
    if not any(isinstance(n, Expr) for n in sizes):
        return constant(sizes)  # type: ignore[arg-type]
    parts = [emit_scalar(n).reshape(1) if isinstance(n, Expr) else constant([n]) for n in sizes]
    return node("Concat", *parts, shape=[len(sizes)], axis=0)


def arange(size: Dim) -> Value:
    if not isinstance(size, Expr):
        return constant(np.arange(size))
    return node("Range", constant(0), emit_scalar(size), constant(1), shape=[size], output_type="i32")


def is_arange(value: Value, size: Dim) -> bool:
    """Return whether `value` is `arange(size)` with a symbolic `size`, in which case a Gather by it is a copy."""
    return value.shape == (size,) and value.output.get_node().get_type_name() == "Range"


def use_symbol_resolver(resolve_symbol: Callable[[Atom], Value]) -> AbstractContextManager[object]:
    """Return a context manager in which `resolve_symbol` supplies each symbol's value, for emitting one model."""
    return set_context_variable(_symbol_scope, (resolve_symbol, {}))


# If this holds a list, `create_node` appends each new operation to it.
created_nodes: ContextVar[list[ov.Node] | None] = ContextVar("created_nodes", default=None)
_symbol_scope: ContextVar[tuple[Callable[[Atom], Value], dict[Expr, Value]]] = ContextVar("symbols")


@cache
def _get_node_factory(opset: int) -> NodeFactory:
    return NodeFactory(f"opset{opset}")


def _normalize_index(index: Dim, length: Dim) -> Dim:
    return length + index if isinstance(index, int) and index < 0 else index
