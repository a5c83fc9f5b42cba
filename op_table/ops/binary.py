"""Elementwise arithmetic on two tensors."""

from op_table.context import Op
from op_table.emit import multiply, tile_to
from op_table.registry import translates
from op_table.value import Value, emit_elementwise

_OPENVINO_OP_TYPES = {"ADD": "Add", "SUB": "Subtract", "MUL": "Multiply", "DIV": "Divide"}


@translates(*_OPENVINO_OP_TYPES)
def translate_binary_op(op: Op) -> Value:
    """Apply the arithmetic operator elementwise, tiling the second operand to the shape of the first."""
    a = op.get_squeezed_input(0)
    b = tile_to(op.get_squeezed_input(1), op.shape)
    if op.node.op == "MUL" and not op.target.supports_any_broadcast:
        return multiply(a, b)
    return emit_elementwise(_OPENVINO_OP_TYPES[op.node.op], a, b)
