"""NumPy-like functions for translators. Each emits a few OpenVINO operations."""

from collections.abc import Callable, Sequence
from functools import partial

from op_table.ggml.dims import Dim, Shape, multiply_dims
from op_table.value import Operand, Value, broadcast_shapes, constant, emit_elementwise, emit_vector, node, to_value

type UnaryFunction = Callable[[Value], Value]

absolute: UnaryFunction = partial(emit_elementwise, "Abs")
cos: UnaryFunction = partial(emit_elementwise, "Cos")
exp: UnaryFunction = partial(emit_elementwise, "Exp")
floor: UnaryFunction = partial(emit_elementwise, "Floor")
log: UnaryFunction = partial(emit_elementwise, "Log")
relu: UnaryFunction = partial(emit_elementwise, "Relu")
sigmoid: UnaryFunction = partial(emit_elementwise, "Sigmoid")
silu: UnaryFunction = partial(emit_elementwise, "Swish")
sin: UnaryFunction = partial(emit_elementwise, "Sin")
softplus: UnaryFunction = partial(emit_elementwise, "SoftPlus")
sqrt: UnaryFunction = partial(emit_elementwise, "Sqrt")
tanh: UnaryFunction = partial(emit_elementwise, "Tanh")


def minimum(a: Value, b: Operand) -> Value:
    return emit_elementwise("Minimum", a, b)


def maximum(a: Value, b: Operand) -> Value:
    return emit_elementwise("Maximum", a, b)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Select elementwise by `condition`. If both branches are Python numbers, the result is f32."""
    dtype = next((branch.dtype for branch in (if_true, if_false) if isinstance(branch, Value)), "f32")
    return emit_elementwise("Select", condition, to_value(if_true, dtype), to_value(if_false, dtype))


def full(shape: Sequence[Dim], value: float, dtype: str = "f32") -> Value:
    return constant(value, dtype).broadcast_to(*shape)


def reduce(reduction: str, x: Value, *axes: int) -> Value:
    """Apply `reduction` (Sum, Mean, Max, ...) over `axes`, by default the last. Reduced axes remain, with size 1."""
    reduced = [axis % len(x.shape) for axis in axes or (-1,)]
    shape = [1 if axis in reduced else n for axis, n in enumerate(x.shape)]
    return node(f"Reduce{reduction}", x, constant(axes or (-1,)), shape=shape, keep_dims=True)


def concat(parts: Sequence[Value], axis: int = -1) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return node("Concat", *parts, shape=shape, axis=axis)


def gather(x: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    axis %= len(x.shape)
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    return node("Gather", x, indices, constant(axis), shape=shape, batch_dims=batch_dims)


def scatter(x: Value, indices: Value, update: Value, axis: int) -> Value:
    """Return `x` with `update` written at `indices` along `axis`."""
    return node("ScatterUpdate", x, indices, update, constant(axis), shape=x.shape)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    rows = a.shape[-1 if transpose_a else -2]
    columns = b.shape[-2 if transpose_b else -1]
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
    return node("MatMul", a, b, shape=shape, transpose_a=transpose_a, transpose_b=transpose_b)


def multiply(x: Value, factors: Value) -> Value:
    """Return `x * factors`, as a 2-D Multiply if `x` has an axis of size 2.

    The compiler for NPU 3720 fails to broadcast next to such an axis at any other rank.
    """
    if 2 in x.shape and isinstance(x.size, int) and factors.size != 1 and len(factors.shape) == len(x.shape):
        for split_axis in range(1, len(x.shape)):
            outer_shape = x.shape[:split_axis]
            inner_shape = x.shape[split_axis:]
            if factors.shape in ((*outer_shape, *[1] * len(inner_shape)), (*[1] * split_axis, *inner_shape)):
                flat = factors.reshape(multiply_dims(factors.shape[:split_axis]), -1)
                return (x.reshape(multiply_dims(outer_shape), -1) * flat).reshape(*x.shape)
    return x * factors


def unsqueeze(x: Value, axis: int) -> Value:
    """Insert `axis` with size 1. Indexing would emit a Reshape, which no fusion matches and which may need a symbol."""
    index = axis % (len(x.shape) + 1)
    return node("Unsqueeze", x, constant(axis), shape=(*x.shape[:index], 1, *x.shape[index:]))


def squeeze(x: Value, axis: int) -> Value:
    index = axis % len(x.shape)
    # No fusion matches the Squeeze of opset 15.
    return node("Squeeze", x, constant(axis), shape=(*x.shape[:index], *x.shape[index + 1 :]), opset=13)


def cumulative_sum(x: Value, axis: int) -> Value:
    return node("CumSum", x, constant(axis), shape=x.shape, exclusive=False, reverse=False)


def softmax(x: Value) -> Value:
    return node("Softmax", x, shape=x.shape, axis=-1)


def tile_to(x: Value, shape: Shape) -> Value:
    """Tile `x` to `shape`, as ggml broadcasts. Axes of size 1 are left to OpenVINO's implicit broadcast."""
    counts = [
        1 if size in (1, target_size) else target_size // size
        for size, target_size in zip(x.shape, shape[-len(x.shape) :], strict=True)
    ]
    if all(count == 1 for count in counts):
        return x
    return node("Tile", x, emit_vector(counts), shape=[n * count for n, count in zip(x.shape, counts, strict=True)])


def repeat_interleave(x: Value, axis: int, size: Dim) -> Value:
    """Expand `axis` to `size` by repeating each entry consecutively, as grouped-query heads share their keys."""
    axis %= len(x.shape)
    before = x.shape[:axis]
    count = x.shape[axis]
    after = x.shape[axis + 1 :]
    if count == size:
        return x
    # The paged-attention transformation matches exactly these three operations.
    expanded = node("Unsqueeze", x, constant([axis + 1]), shape=(*before, count, 1, *after))
    return expanded.broadcast_to(*before, count, size // count, *after).reshape(*before, size, *after)


def clip(x: Value, low: float, high: float) -> Value:
    return maximum(minimum(x, high), low)
