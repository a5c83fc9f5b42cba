"""Inspects models, graphs and their translation. docs/explore.md has examples.

`model_or_graph` is a graph, a loaded model, or a source as `load` takes it. `node` is a tensor of the graph, a label
such as `blk.0.attn_q`, an op name, or a glob pattern. `device`, `precision` and `static` are as for `load`, and
default to the settings of a loaded model.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from op_table.errors import InputError, UnsupportedError
from op_table.ggml import Tensor
from op_table.registry import Translator
from ov_frontend import api
from ov_frontend.explore.arguments import create_model_adapter, resolve_device
from ov_frontend.explore.comparison import Comparison, compare_with_reference
from ov_frontend.explore.displays import build_display_report, build_graph_report
from ov_frontend.explore.figures import Drawing, Plot
from ov_frontend.explore.formatting import format_tensor_type
from ov_frontend.explore.graph_drawing import DataFlow, draw_collapsed_graph, draw_subgraph
from ov_frontend.explore.graph_index import GraphIndex, is_write
from ov_frontend.explore.lowering import Translation
from ov_frontend.explore.model_info import ModelInfo, read_model_info
from ov_frontend.explore.profiling import Profile, profile_stage
from ov_frontend.explore.report import Report, Table
from ov_frontend.explore.tensor_values import Values, read_values
from ov_frontend.explore.write_plot import plot_write
from ov_frontend.formats.sources import resolve
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.validation import check_number

__all__ = ["compare", "draw", "draw_write", "graph", "inspect", "nodes", "profile", "translation", "values"]


def inspect(model_or_graph: Any) -> ModelInfo:
    """Return the architecture, sizes, memory requirement and support status, without reading any weight."""
    source = resolve(model_or_graph) if isinstance(model_or_graph, str | PathLike) else model_or_graph
    try:
        info = read_model_info(create_model_adapter(source))
    except UnsupportedError as error:  # the header itself has an unsupported format
        info = ModelInfo("", supported=False, reason=str(error).removeprefix(f"{source}: "))
    if isinstance(source, Path):
        info.file = source.name
    return info


def graph(model_or_graph: Any, part: str | None = None) -> api.Graph:
    """Return the ggml graph before any pass. `part` selects one of several graphs, and defaults to the last."""
    graphs = create_model_adapter(model_or_graph).graphs
    if (part := part or list(graphs)[-1]) not in graphs:
        raise InputError(f"unknown part {part!r}; available parts: {', '.join(graphs)}")
    part_graph = graphs[part]
    if isinstance(part_graph, api.Graph):
        return part_graph
    return api.Graph(part_graph.nodes, part_graph.outputs, part_graph.description)


def nodes(model_or_graph: Any, pattern: str = "*", *, part: str | None = None) -> Table:
    """Return the label, op, layer and result type of each node that matches `pattern`."""
    graph_index = GraphIndex(graph(model_or_graph, part).nodes)
    rows = [
        (graph_index.labels[node], node.op, graph_index.layers[node], format_tensor_type(node))
        for node in graph_index.find_nodes(pattern)
    ]
    return Table(("node", "op", "layer", "result"), rows)


def draw(
    model_or_graph: Any,
    *,
    layer: int | None = None,
    around: str | Tensor | None = None,
    steps: int = 2,
    part: str | None = None,
) -> Drawing | Report:
    """Draw the graph with repeated layers collapsed, one `layer`, or the nodes within `steps` edges of `around`.

    Return the graph's summary instead if the collapsed graph is too large to draw.
    """
    full_graph = graph(model_or_graph, part)
    flow = DataFlow(full_graph)
    if around is not None:
        check_number("steps", steps, 0)
        node = flow.graph_index.find_first_node(around)
        center = node if node.is_compute_op else flow.find_producer(node)
        return draw_subgraph(flow, flow.find_neighborhood(center, steps), center)
    if layer is not None:
        if layer_nodes := [node for node in flow.nodes if flow.graph_index.layers[node] == layer]:
            return draw_subgraph(flow, layer_nodes)
        layers = [index for index in flow.graph_index.layers.values() if index is not None]
        detail = f"the last layer is {max(layers)}" if layers else "no tensor name has a layer index"
        raise InputError(f"layer {layer!r} does not exist; {detail}")
    hint = "The graph is too large to draw. Select a subgraph with layer= or around=."
    return draw_collapsed_graph(flow) or build_graph_report(full_graph, hint)


def draw_write(
    model_or_graph: Any,
    node: str | Tensor | None = None,
    *,
    row: int | None = None,
    part: str | None = None,
    **symbols: int,
) -> Plot:
    """Plot the buffer elements that the write `node` replaces, and those that are read before and after it.

    `node` defaults to the first write. `symbols` must bind every symbol that the plot depends on. `row` is the number
    of elements per plotted row.
    """
    full_graph = graph(model_or_graph, part)
    candidates = full_graph.nodes if node is None else GraphIndex(full_graph.nodes).find_nodes(node)
    writes = [candidate for candidate in candidates if candidate.has_effect and candidate.view_src]
    if not (writes := [*filter(is_write, writes)] or writes):
        raise InputError("the graph has no write" if node is None else f"no write matches {node!r}")
    if row is not None:
        check_number("row", row, 1, 1 << 28)
    bound_graph = full_graph.bind(**symbols)
    try:
        return plot_write(bound_graph, bound_graph.nodes[full_graph.nodes.index(writes[0])], row)
    except UnsupportedError as error:
        if not bound_graph.symbols:
            raise
        raise InputError(f"{error}: pass values for the symbols {', '.join(bound_graph.symbols)}") from None


def translation(
    model_or_graph: Any, device: str | None = None, precision: str | None = None, *, static: bool | None = None
) -> Translation:
    """Return each node's OpenVINO operations and runtime kernels. The result's `draw(node)` draws one node.

    For an NPU, which may be absent, there are only the operations.
    """
    if str(device).upper().startswith("NPU"):
        device_config = Device.for_export(str(device), precision or "auto")
    else:
        device_config = resolve_device(model_or_graph, device, precision, static)
    return Translation(create_model_adapter(model_or_graph), device_config)


def values(model_or_graph: Any, node: str | Tensor, prompt: Any = None) -> Values:
    """Return the exact value of each node that matches `node`.

    `prompt` is text, token ids, audio, or a dict of graph inputs by name.
    """
    return read_values(create_model_adapter(model_or_graph), node, prompt)


def compare(
    model_or_graph: Any,
    device: str | None = None,
    precision: str | None = None,
    *,
    static: bool | None = None,
    prompt: Any = None,
    translators: Mapping[str, Translator] | None = None,
) -> Comparison:
    """Compare `device` with exact CPU results, node by node. `translators` overrides ops on `device` only."""
    device_config = resolve_device(model_or_graph, device, precision, static)
    adapter = create_model_adapter(model_or_graph)
    translators = translators or {}
    if unused_ops := translators.keys() - {node.op for part in adapter.graphs.values() for node in part.nodes}:
        raise InputError(f"translators has an entry for {min(unused_ops)}, but the graph has no {min(unused_ops)} node")
    return compare_with_reference(adapter, device_config, prompt, translators)


def profile(
    model_or_graph: Any,
    device: str | None = None,
    precision: str | None = None,
    *,
    static: bool | None = None,
    stage: str | None = None,
    prompt: Any = None,
) -> Profile:
    """Time each op and layer in one `stage`: `step` (one token), `prompt` (prefill), or Whisper's `sound`."""
    adapter = create_model_adapter(model_or_graph)
    return profile_stage(adapter, resolve_device(model_or_graph, device, precision, static), prompt, stage)


def render_html(displayed: object) -> str:
    return build_display_report(displayed)._repr_html_()
