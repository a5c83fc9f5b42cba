"""Builds the report that a model, graph, tensor or transcript displays in a notebook cell."""

from collections import Counter
from dataclasses import replace
from typing import Any

from op_table.errors import Error
from op_table.ggml import Tensor
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.graph import Graph
from ov_frontend.audio.transcript import Transcript
from ov_frontend.explore.arguments import create_model_adapter
from ov_frontend.explore.formatting import format_bytes, format_device, format_tensor_type, format_value
from ov_frontend.explore.graph_index import is_write
from ov_frontend.explore.model_info import read_model_info, tabulate_graph_weights
from ov_frontend.explore.report import Report, Table
from ov_frontend.explore.tensor_values import compute_statistics

_HINT = "More in ovf.explore: draw, translation, draw_write, values, compare and profile."
_MAX_STATISTICS_ELEMENTS = 1 << 22  # a larger tensor is displayed without statistics, to avoid reading it
_MAX_OP_ROWS = 15


def build_display_report(displayed: object) -> Report:
    if isinstance(displayed, Graph):
        return build_graph_report(displayed)
    if isinstance(displayed, Tensor):
        return _build_tensor_report(displayed)
    if isinstance(displayed, Transcript):
        rows = [
            (_format_timestamp(segment.start), _format_timestamp(segment.end), segment.text.strip())
            for segment in displayed.segments
        ]
        return Report(f"Transcript ({displayed.language})", tables=[Table(("start", "end", "text"), rows)])
    return _build_model_report(displayed)


def build_graph_report(graph: Graph, hint: str = _HINT) -> Report:
    roles = Counter(leaf.role for leaf in graph.leaves)
    counts = Counter(node.op for node in graph.nodes if node.is_compute_op)
    fields = {
        "description": graph.description,
        "nodes": f"{len(graph.nodes):,}, of which {len(graph.nodes) - counts.total():,} are views",
        "leaves": ", ".join(f"{count:,} {role}" + "s" * (count > 1) for role, count in roles.items()),
        "writes": sum(map(is_write, graph.nodes)),
        "outputs": len(graph.outputs),
        "symbols": ", ".join(graph.symbols),
    }
    ops = counts.most_common(_MAX_OP_ROWS)
    if n_other_nodes := counts.total() - sum(count for _, count in ops):
        ops.append((f"{len(counts) - _MAX_OP_ROWS} others", n_other_nodes))
    return Report("ggml graph", fields, [Table(("op", "nodes"), ops), tabulate_graph_weights(graph)], hint)


def _build_tensor_report(tensor: Tensor) -> Report:
    fields: dict[str, object] = {
        "type and shape": format_tensor_type(tensor),
        "byte strides": list(tensor.nb),
        "size": format_bytes(tensor.nbytes) if isinstance(tensor.nbytes, int) else None,
        "cache": tensor.cache,
        "parameters": ", ".join(f"{name} = {format_value(value)}" for name, value in vars(tensor.params).items()),
    }
    if tensor.view_src:
        fields["view of"] = f"{tensor.view_src!r}, at byte offset {tensor.view_offs}"
    is_small = isinstance(tensor.size, int) and 0 < tensor.size <= _MAX_STATISTICS_ELEMENTS
    if tensor.is_leaf and tensor.data is not None and is_small:
        fields |= compute_statistics(decode_blocks(tensor.type, tensor.read_blocks()))
    rows = [(i, src.role or src.op, src.name, format_tensor_type(src)) for i, src in enumerate(tensor.src) if src]
    operands = Table(("operand", "op", "name", "type"), rows)
    return Report(f"{tensor.role or tensor.op} {tensor.name}", fields, [operands])


def _build_model_report(model: Any) -> Report:
    device_field = {"loaded on": format_device(model.device_config)}
    try:
        info = read_model_info(create_model_adapter(model))
    except Error:  # the model has been closed
        return Report(model.path.name, device_field)
    info.context = getattr(model, "context", info.context)
    report = info.build_report()
    return replace(report, fields={**device_field, **report.fields, "supported": None}, hint=_HINT)


def _format_timestamp(seconds: float) -> str:
    minutes, centiseconds = divmod(round(seconds * 100), 6000)
    return f"{minutes}:{centiseconds / 100:05.2f}"
