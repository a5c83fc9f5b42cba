"""Finds the boundaries between a decoder's layers, and makes its first and last layers equal to the others.

A boundary is an index into `Graph.nodes`. Results never depend on where the boundaries are.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from op_table import ggml
from op_table.ggml.dims import bind_symbols
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from ov_frontend.models.inputs import LOGITS_INDICES

_LAYER_PREFIX = re.compile(r"blk\.\d+\.")
_N_OUTPUTS = ggml.symbol("n_outputs")


def find_layer_boundaries(graph: Graph) -> list[int]:
    """Return the start of each layer and of the output head. A row selection before the head is separate from it.

    A boundary lies between the weights of two layers, before the next norm, where the fewest results are live.
    """
    nodes = graph.nodes
    layers = {index: layer for index, node in enumerate(nodes) if (layer := _get_weight_layer(node)) is not None}
    in_layers = [index for index, layer in layers.items() if layer]
    if not in_layers:
        return []
    # Weights such as RoPE's factors belong to no layer, but are read inside them.
    before = [index for index in layers if index < in_layers[0]][-1:]
    after = [index for index in layers if index > in_layers[-1]][:1]
    live_counts = _count_live_results(nodes)
    boundaries = []
    for last, first in pairwise([*before, *in_layers, *after]):
        if layers[last] != layers[first]:
            end = next((i for i in range(last + 1, first) if _is_norm(nodes[i]) or _selects_rows(nodes[i])), first)
            candidates = [index + 1 for index in range(last, end) if nodes[index].is_compute_op]
            boundaries.append(min(reversed(candidates), key=live_counts.__getitem__))
    selections = [index + 1 for index in range(in_layers[-1], len(nodes) - 1) if _selects_rows(nodes[index])]
    return sorted({*boundaries, *selections[-1:]})


def list_live_results(nodes: Sequence[Tensor], boundary: int) -> list[Tensor]:
    """Return the results that are computed before `boundary` and read after it."""
    read = {source.owner for node in nodes[boundary:] for source in node.src if source}
    return [node for node in nodes[:boundary] if node in read]


def equalize_layers(graph: Graph, n_tokens: int) -> Graph:
    """Return a padded `graph`, whose sizes are not yet bound, without the special cases of its outer layers."""
    if not (boundaries := find_layer_boundaries(graph)):
        return graph
    graph = graph.copy()
    nodes = _defer_row_selection([*graph.nodes], boundaries[-1], n_tokens)
    # With a linear node before it, `scale_activations` treats the first layer's input as it does the others'.
    for result in list_live_results(nodes, boundaries[0]):
        if result.type.name == "f32" and result.elements.is_dense:
            nodes = _insert_replacement(nodes, boundaries[0], result, ggml.cont(result))
    return Graph(nodes, graph.outputs)


def _defer_row_selection(nodes: list[Tensor], head_start: int, n_tokens: int) -> list[Tensor]:
    """Select the rows that need logits at `head_start`, instead of inside the last layer."""
    selections = [node for node in nodes[:head_start] if _selects_rows(node)]
    results = list_live_results(nodes, head_start)
    if not selections or [result.ne[1:] for result in results] != [(_N_OUTPUTS, 1, 1)]:
        return nodes
    indices = selections[0].src[1]
    assert indices
    for node in selections:
        node.op = "CONT"
        node.src = node.src[:1]
    sizes = {"n_outputs": n_tokens}
    for node in nodes[:head_start]:
        node.ne = tuple(bind_symbols(size, sizes) for size in node.ne)
        node.nb = tuple(bind_symbols(size, sizes) for size in node.nb)
        node.view_offs = bind_symbols(node.view_offs, sizes)
    if n_tokens == 1:
        return nodes
    return _insert_replacement(nodes, head_start, results[0], ggml.get_rows(results[0], indices))


def _insert_replacement(nodes: list[Tensor], index: int, original: Tensor, replacement: Tensor) -> list[Tensor]:
    """Insert `replacement` at `index`, and make the later nodes read it instead of `original`."""
    replacement.origins = original.origins
    for node in nodes[index:]:
        node.src = tuple(replacement if source is original else source for source in node.src)
        if node.view_src is original and node.src[0] and node.src[0].owner is replacement:
            node.view_src = replacement
    return [*nodes[:index], replacement, *nodes[index:]]


def _get_weight_layer(node: Tensor) -> str | None:
    """Return the layer prefix of the weights that `node` reads, "" if they have none, or None without weights."""
    names = [source.owner.name for source in node.src if source and source.owner.role == "weight"]
    if not names or not node.is_compute_op:
        return None
    return next((match[0] for match in map(_LAYER_PREFIX.match, names) if match), "")


def _count_live_results(nodes: Sequence[Tensor]) -> list[int]:
    """Return the length of `list_live_results` for each boundary."""
    last_reads = {source.owner: index for index, node in enumerate(nodes) for source in node.src if source}
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        if node in last_reads:
            changes[index + 1] += 1
            changes[last_reads[node] + 1] -= 1
    return list(accumulate(changes))


def _is_norm(node: Tensor) -> bool:
    return node.op in ("RMS_NORM", "NORM")


def _selects_rows(node: Tensor) -> bool:
    return node.op == "GET_ROWS" and any(source and source.name == LOGITS_INDICES for source in node.src)
