"""Finds every node of a graph that cannot be translated, before any work is done."""

from collections import defaultdict

import op_table.ops  # noqa: F401 (fills the default registry)
from op_table.errors import UnsupportedError
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.registry import TRANSLATORS, UNSUPPORTED_OPS, Registry

_MAX_NAMES_SHOWN = 5


def check_support(graph: Graph, registry: Registry = TRANSLATORS) -> None:
    """Raise one UnsupportedError that names each unsupported op, its cause and its nodes."""
    names_by_cause = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        if cause := _find_unsupported_cause(node, registry):
            names_by_cause[f"{node.op} ({cause})"].append(repr(node.name) if node.name else f"node {index}")
    if names_by_cause:
        descriptions = (f"{cause} at {_format_names(names)}" for cause, names in names_by_cause.items())
        raise UnsupportedError("cannot translate " + "; ".join(descriptions))


def _find_unsupported_cause(node: Tensor, registry: Registry) -> str | None:
    if node.is_compute_op and node.op not in registry:
        return UNSUPPORTED_OPS.get(node.op, "no translator")
    if node.is_compute_op and node.type.is_quantized:
        return f"a write into {node.type}"
    for tensor in (node, *node.src):
        if tensor and tensor.type != tensor.owner.type:
            return f"a view of {tensor.owner.type} as {tensor.type}"
    return None


def _format_names(names: list[str]) -> str:
    remainder = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + remainder
