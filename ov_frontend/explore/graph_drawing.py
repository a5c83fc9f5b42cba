"""Draws a ggml graph. Views are omitted, and a weight is listed in the label of the node that reads it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from op_table.errors import InputError
from op_table.ggml import Tensor
from op_table.ggml.graph import Graph
from ov_frontend.explore.diagram import MAX_DIAGRAM_NODES, Diagram
from ov_frontend.explore.figures import Drawing
from ov_frontend.explore.formatting import format_tensor_type, truncate_text
from ov_frontend.explore.graph_index import GraphIndex, is_write


class DataFlow:
    """`sources` has the producers of each node's operands: the last writer of each buffer, or else its owner."""

    def __init__(self, graph: Graph) -> None:
        self.graph_index = GraphIndex(graph.nodes)
        self.nodes = [node for node in graph.nodes if node.has_effect]
        self.sources: dict[Tensor, list[Tensor]] = {}
        last_writer: dict[Tensor, Tensor] = {}
        for node in self.nodes:
            owners = [source.owner for source in node.src if source]
            self.sources[node] = [last_writer.get(owner, owner) for owner in owners if owner.role != "weight"]
            last_writer[node.owner] = node

    def find_producer(self, view: Tensor) -> Tensor:
        """Return the node that computes the buffer of `view`, or its first consumer if the buffer is a leaf."""
        candidates = (node for node in self.nodes if node is view.owner or view.owner in self.sources[node])
        if producer := next(candidates, None):
            return producer
        raise InputError(f"{view!r} is a view that no node uses")

    def find_neighborhood(self, node: Tensor, steps: int) -> list[Tensor]:
        """Return `node` with its ancestors and descendants that are at most `steps` edges away."""
        ancestors = {node}
        descendants = {node}
        for _ in range(min(steps, len(self.nodes))):
            ancestors |= {source for other in ancestors for source in self.sources.get(other, ())}
            descendants |= {other for other in self.nodes if descendants.intersection(self.sources[other])}
        return [other for other in self.nodes if other in ancestors or other in descendants]


def draw_collapsed_graph(flow: DataFlow) -> Drawing | None:
    """Draw each distinct layer once, and each run of repeated layers as one node. Return None if it is too large."""
    layers = flow.graph_index.layers
    nodes_by_layer = defaultdict(list)
    for node in flow.nodes:
        if (layer := layers[node]) is not None:
            nodes_by_layer[layer].append(node)
    first_layer_by_signature: dict[Hashable, int] = {}
    runs: list[dict[int, int]] = [{}]  # each maps a collapsed layer to the drawn layer that it repeats
    for layer, nodes in nodes_by_layer.items():
        first_layer = first_layer_by_signature.setdefault(tuple((node.op, node.ne) for node in nodes), layer)
        if first_layer == layer:
            runs.append({})
        else:
            runs[-1][layer] = first_layer
    captions_by_layer = {layer: _format_run_caption(run) for run in runs for layer in run}
    visible_nodes = [node for node in flow.nodes if layers[node] not in captions_by_layer]
    if len(visible_nodes) > MAX_DIAGRAM_NODES:
        return None
    diagram = _create_diagram(flow, visible_nodes)
    for caption in dict.fromkeys(captions_by_layer.values()):
        diagram.add_node(caption, *caption, category="merged")
    captions_by_node = {node: captions_by_layer[layer] for layer in captions_by_layer for node in nodes_by_layer[layer]}
    for node in flow.nodes:
        for source in flow.sources[node]:
            if not (source.is_leaf and node in captions_by_node):  # only the drawn layer shows its leaves
                diagram.add_edge(captions_by_node.get(source, source), captions_by_node.get(node, node))
    return diagram.render_drawing()


def draw_subgraph(flow: DataFlow, nodes: Sequence[Tensor], focus: Tensor | None = None) -> Drawing:
    """Draw `nodes` and their operands, and highlight `focus`."""
    if len(nodes) > MAX_DIAGRAM_NODES:
        raise InputError(
            f"cannot draw {len(nodes):,} nodes (maximum {MAX_DIAGRAM_NODES}); pass around= with fewer steps"
        )
    diagram = _create_diagram(flow, nodes, focus)
    for node in nodes:
        for source in flow.sources[node]:
            if source not in diagram:
                diagram.add_node(
                    source, source.op, flow.graph_index.labels[source], format_tensor_type(source), category="leaf"
                )
            diagram.add_edge(source, node)
    return diagram.render_drawing()


def _create_diagram(flow: DataFlow, nodes: Iterable[Tensor], focus: Tensor | None = None) -> Diagram:
    diagram = Diagram()
    for node in nodes:
        layer = flow.graph_index.layers[node]
        cluster = "" if layer is None or focus else f"layer {layer}"
        for leaf in flow.sources[node]:
            if leaf.is_leaf and leaf not in diagram:
                category = "state" if leaf.role == "state" else "leaf"
                details = truncate_text(leaf.name, 28), format_tensor_type(leaf)
                diagram.add_node(leaf, leaf.role or "", *details, category=category, cluster=cluster)
        category = "focus" if node is focus else "write" if is_write(node) else "op"
        diagram.add_node(
            node,
            node.op,
            flow.graph_index.labels[node],
            format_tensor_type(node),
            *_format_weights(node),
            category=category,
            cluster=cluster,
        )
    return diagram


def _format_weights(node: Tensor) -> Iterator[str]:
    return (f"weight {format_tensor_type(source)}" for source in node.src if source and source.owner.role == "weight")


def _format_run_caption(run: dict[int, int]) -> tuple[str, str]:
    title = f"layers {min(run)} to {max(run)}" if len(run) > 1 else f"layer {min(run)}"
    return title, "same as layer " + " or ".join(map(str, sorted(set(run.values()))))
