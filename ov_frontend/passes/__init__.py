"""Rewrites from one ggml graph to another. Each tensor's `origins` are the tensors that it replaces."""

from collections.abc import Callable, Sequence

from op_table.ggml.graph import Graph
from ov_frontend.passes.half_split_rope import half_split_rope
from ov_frontend.passes.merge_matrices import merge_matrices

type Pass = Callable[[Graph], Graph]

DEFAULT_PASSES: Sequence[Pass] = (half_split_rope, merge_matrices)


def apply_passes(graph: Graph, passes: Sequence[Pass] = DEFAULT_PASSES) -> Graph:
    """`graph` must come from a builder: the passes assume that it writes only to its caches."""
    for rewrite_graph in passes:
        graph = rewrite_graph(graph)
    return graph
