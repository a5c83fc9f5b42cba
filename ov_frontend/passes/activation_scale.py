"""Scales down the activations that feed a norm, so that they fit in f16.

A norm is invariant to the scale of its input. The residual stream exceeds 65,504 in Gemma and T5, so this pass divides
the outputs of the last nonlinear ops before it, and its unscaled values are never computed.
"""

from collections import defaultdict

from op_table import ggml
from op_table.ggml.graph import Graph
from op_table.ggml.params import encode_params
from op_table.ggml.tensor import Tensor

_NORM_OPS = ("RMS_NORM", "NORM")
# For each op, the indices of the operands that scale its result if they are all scaled by the same factor.
_LINEAR_OPERANDS = {
    **dict.fromkeys(("RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE", "CONT", "GET_ROWS", "SCALE"), (0,)),
    **dict.fromkeys(("MUL", "DIV", "OUT_PROD", "SUM_ROWS"), (0,)),
    **dict.fromkeys(("MUL_MAT", "MUL_MAT_ID", "SWIGLU", "GEGLU", "GEGLU_ERF", "REGLU"), (1,)),
    **dict.fromkeys(("ADD", "SUB", "ADD_ID"), (0, 1)),
}


def scale_activations(graph: Graph, divisor: int) -> Graph:
    """Divide the norm inputs of a builder's `graph` by `divisor`. A power of two leaves f32 results unchanged."""
    graph = graph.copy()
    scalable_nodes = _find_scalable_nodes(graph)
    nodes: list[Tensor] = []
    scale_nodes: dict[Tensor, Tensor] = {}

    def scale_operand(operand: Tensor) -> Tensor:
        if operand not in scalable_nodes and operand not in scale_nodes:
            scale_nodes[operand] = ggml.scale(operand, 1 / divisor)
            scale_nodes[operand].origins = operand.origins
            nodes.append(scale_nodes[operand])
        return scale_nodes.get(operand, operand)

    for node in graph.nodes:
        if node in scalable_nodes:
            linear_indices = _LINEAR_OPERANDS[node.op]
            node.src = tuple(scale_operand(x) if x and i in linear_indices else x for i, x in enumerate(node.src))
        elif node.op in _NORM_OPS and node.src[0] in scalable_nodes:
            node.op_params = encode_params(node.op, {"eps": node.params.eps / divisor**2})
        nodes.append(node)
    return Graph(nodes, graph.outputs)


def _find_scalable_nodes(graph: Graph) -> set[Tensor]:
    """Return the linear nodes whose every consumer is a norm or another such node."""
    # For each tensor, whether each of its uses accepts a scaled value.
    accepts_scale: dict[Tensor | None, list[bool]] = defaultdict(list, {output: [False] for output in graph.outputs})
    scalable_nodes = set()
    for node in reversed(graph.nodes):
        if all(accepts_scale[node] or [False]) and _is_linear_node(node):
            scalable_nodes.add(node)
        scaled_indices = (0,) if node.op in _NORM_OPS else _LINEAR_OPERANDS[node.op] if node in scalable_nodes else ()
        for index, source in enumerate(node.src):
            accepts_scale[source].append(index in scaled_indices)
    for node in graph.nodes:  # a view is scaled only if its source is
        if not node.is_compute_op and node.src[0] not in scalable_nodes:
            scalable_nodes.discard(node)
    return scalable_nodes


def _is_linear_node(node: Tensor) -> bool:
    if node.op not in _LINEAR_OPERANDS or (node.is_compute_op and node.view_src):
        return False
    if node.op == "SCALE" and node.params.bias:
        return False
    operands = [node.src[i] if i < len(node.src) else None for i in _LINEAR_OPERANDS[node.op]]
    # GET_ROWS of a leaf is excluded: scaling an entire table to read a few rows would be wasteful.
    return all(x and x.type.name == "f32" and not (node.op == "GET_ROWS" and x.owner.is_leaf) for x in operands)
