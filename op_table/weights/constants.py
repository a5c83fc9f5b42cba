"""Allocation of OpenVINO constants."""

import openvino as ov

from op_table.ggml.blocks import Array
from op_table.ggml.dims import Shape
from op_table.value import Value


def allocate_constant(dtype: str, shape: Shape) -> tuple[Value, Array]:
    """Return an uninitialized constant and a writable view of its bytes.

    OpenVINO must own the memory, because a Constant over a Tensor does not keep a NumPy array alive.
    """
    tensor = ov.Tensor(getattr(ov.Type, dtype), ov.Shape(shape))
    return Value(ov.op.Constant(tensor, shared_memory=True).output(0), shape), tensor.data.reshape(-1).view("u1")


def copy_to_constant(array: Array, dtype: str, shape: Shape) -> Value:
    """Return a constant of `dtype` and `shape` that holds a copy of the bytes of `array`."""
    value, memory = allocate_constant(dtype, shape)
    memory.view(array.dtype).reshape(array.shape)[...] = array
    return value


def alias_constant(value: Value) -> Value:
    """Return a second Constant node that shares the memory of `value`."""
    return Value(ov.Model([value.output], []).clone().get_result().input_value(0), value.shape)


def strip_leading_ones(shape: Shape, min_rank: int = 1) -> Shape:
    return strip_leading_ones(shape[1:], min_rank) if len(shape) > min_rank and shape[0] == 1 else shape
