"""Gated linear units."""

from op_table.context import Op
from op_table.emit import clip, minimum, sigmoid, silu
from op_table.ops.unary import UNARY_FUNCTIONS
from op_table.registry import translates
from op_table.value import Value

_ACTIVATIONS = {
    "REGLU": "RELU",
    "SWIGLU": "SILU",
    "GEGLU": "GELU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
}


@translates(*_ACTIVATIONS)
def glu(op: Op) -> Value:
    """Compute `activation(gate) * up`, from two tensors or from the halves of one."""
    gate, up = _get_operands(op)
    return UNARY_FUNCTIONS[_ACTIVATIONS[op.node.op]](gate) * up


@translates("SWIGLU_CLAMP")
def swiglu_clamp(op: Op) -> Value:
    """Compute SwiGLU of clamped operands."""
    gate, up = _clamp_operands(op)
    return silu(gate) * up


@translates("SWIGLU_OAI")
def swiglu_oai(op: Op) -> Value:
    """Compute GPT-OSS's SwiGLU of clamped operands: `gate * sigmoid(alpha * gate) * (up + 1)`."""
    gate, up = _clamp_operands(op)
    return gate * sigmoid(gate * op.params.alpha) * (up + 1)


def _get_operands(op: Op) -> tuple[Value, Value]:
    x = op.get_squeezed_input(0)
    width = op.shape[-1]
    if op.has_input(1):
        return x, op.get_squeezed_input(1)
    first = x[..., :width]
    second = x[..., width : 2 * width]
    return (second, first) if op.params.swapped else (first, second)


def _clamp_operands(op: Op) -> tuple[Value, Value]:
    gate, up = _get_operands(op)
    limit = op.params.limit
    return minimum(gate, limit), clip(up, -limit, limit)
