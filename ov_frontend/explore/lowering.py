"""Maps each ggml node to its OpenVINO operations and to the kernels that run them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import openvino as ov

from op_table.errors import InputError
from op_table.ggml import Tensor
from ov_frontend.explore.diagram import MAX_DIAGRAM_NODES, Diagram
from ov_frontend.explore.figures import Drawing
from ov_frontend.explore.formatting import format_device, format_tensor_type
from ov_frontend.explore.graph_index import GraphIndex, create_no_match_error, is_write
from ov_frontend.explore.kernels import RuntimeKernel, list_kernels, map_operations_to_traces
from ov_frontend.explore.model_adapters import ModelAdapter
from ov_frontend.explore.node_trace import NodeTrace
from ov_frontend.explore.probe import Probe
from ov_frontend.explore.report import Report, Reportable, Table
from ov_frontend.runtime.backend.device import Device

_MIN_CONSTANT_ELEMENTS = 64  # smaller constants (shapes, axes, scalars) would clutter a drawing


@dataclass(frozen=True)
class Lowering:
    node: Tensor
    operations: list[ov.Node]  # in topological order, without constants
    kernels: list[RuntimeKernel]


class Translation(Reportable):
    """`translation[label]` has one node's operations and kernels. Nodes that a pass merged share them."""

    def __init__(self, adapter: ModelAdapter, device: Device) -> None:
        probe = Probe()
        # An NPU does not report its kernels, so its models are compiled on the CPU, and it may be absent.
        self._has_kernels = device.device_type != "NPU"
        adapter.compile_models(probe.create_compiler(device if self._has_kernels else replace(device, name="CPU")))
        self._device = device
        self._graph_indexes = [GraphIndex(graph.nodes) for graph in adapter.graphs.values()]
        self._lowerings: dict[str, Lowering] = {}
        nodes = {
            label: node
            for graph_index in reversed(probe.tracer.graph_indexes)
            for node, label in graph_index.labels.items()
        }
        for model, compiled in probe.models:  # if several contain a node, the first is the generic one
            traces = map_operations_to_traces(model, probe.tracer.by_operation)
            operations = defaultdict(list)
            kernels = defaultdict(list)
            for operation in model.get_ordered_ops():
                if operation.get_type_name() not in ("Constant", "Parameter", "Result"):
                    for label in _collect_labels([traces.get(operation.friendly_name)]):
                        operations[label].append(operation)
            for kernel in list_kernels(model, compiled, traces) if self._has_kernels else ():
                for label in _collect_labels([*kernel.traces]):
                    kernels[label].append(kernel)
            for label in operations.keys() - self._lowerings.keys():
                self._lowerings[label] = Lowering(nodes[label], operations[label], kernels[label])
        selected_labels = (trace.labels for trace in probe.tracer.selected)
        self._lowerings = {
            label: self._lowerings.get(label) or Lowering(nodes[label], [], [])
            for labels in selected_labels
            for label in labels
            if nodes[label].is_compute_op
        }

    def __getitem__(self, node: str | Tensor) -> Lowering:
        return self._lowerings[self._find_label(node)]

    @property
    def table(self) -> Table:
        rows = [
            (
                label,
                lowering.node.op,
                _format_type_counts([op.get_type_name() for op in lowering.operations]),
                _format_type_counts([kernel.type for kernel in lowering.kernels]),
            )
            for label, lowering in self._lowerings.items()
        ]
        columns = ("node", "op", "OpenVINO operations", *["runs as"] * self._has_kernels)
        return Table(columns, [row[: len(columns)] for row in rows])

    def build_report(self) -> Report:
        return Report(
            f"Translation for {format_device(self._device)}", tables=[self.table], hint="See also .draw(node)."
        )

    def draw(self, node: str | Tensor) -> Drawing:
        """Draw `node`, its operations and its kernels side by side."""
        label = self._find_label(node)
        diagram = Diagram()
        lowering = self._lowerings[label]
        if (n_operations := len(lowering.operations)) > MAX_DIAGRAM_NODES:
            raise InputError(f"cannot draw the {n_operations:,} operations of {label} (maximum {MAX_DIAGRAM_NODES})")
        _add_ggml_node(diagram, label, lowering.node)
        _add_operations(diagram, lowering.operations)
        if self._has_kernels:
            _add_kernels(diagram, lowering.kernels, f"runs on {self._device.name} as")
        return diagram.render_drawing()

    def _find_label(self, node: str | Tensor) -> str:
        labels = (
            graph_index.labels[match] for graph_index in self._graph_indexes for match in graph_index.find_nodes(node)
        )
        if label := next((label for label in labels if label in self._lowerings), None):
            return label
        if any(graph_index.find_nodes(node) for graph_index in self._graph_indexes):
            raise InputError(f"{node!r} is a view or is empty, so it has no operations; pass its consumer instead")
        raise create_no_match_error(node, self._lowerings)


def _collect_labels(traces: list[NodeTrace | None]) -> list[str]:
    return list(dict.fromkeys(label for trace in traces if trace for label in trace.labels))


def _format_type_counts(types: list[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(types).items())


def _add_ggml_node(diagram: Diagram, label: str, node: Tensor) -> None:
    diagram.add_node(
        node, node.op, label, format_tensor_type(node), category="write" if is_write(node) else "focus", cluster="ggml"
    )
    for source in filter(None, node.src):
        diagram.add_node(
            source,
            source.role or source.op,
            _format_operand_name(source),
            format_tensor_type(source),
            category="leaf",
            cluster="ggml",
        )
        diagram.add_edge(source, node)


def _format_operand_name(operand: Tensor) -> str:
    return operand.name or (operand.owner.name and f"view of {operand.owner.name}")


def _add_operations(diagram: Diagram, operations: list[ov.Node]) -> None:
    if not operations:
        diagram.add_node("none", "no operation", "reuses an existing value", category="leaf", cluster="OpenVINO")
    for operation in operations:
        diagram.add_node(
            operation.friendly_name,
            operation.get_type_name(),
            _format_output_type(operation.output(0)),
            cluster="OpenVINO",
        )
        for value in operation.input_values():
            source = value.get_node()
            op_type = source.get_type_name()
            if op_type == "Constant" and math.prod(value.shape) < _MIN_CONSTANT_ELEMENTS:
                continue
            if source.friendly_name not in diagram:
                title = op_type if op_type in ("Constant", "Parameter") else "operand"
                name = source.friendly_name if op_type == "Parameter" else ""
                diagram.add_node(
                    source.friendly_name, title, name, _format_output_type(value), category="leaf", cluster="OpenVINO"
                )
            diagram.add_edge(source.friendly_name, operation.friendly_name)


def _add_kernels(diagram: Diagram, kernels: list[RuntimeKernel], cluster: str) -> None:
    if not kernels:
        diagram.add_node("no kernel", "no separate kernel", category="leaf", cluster=cluster)
    for kernel in kernels:
        fused = " + ".join(trace.node.op for trace in kernel.traces) if len(kernel.traces) > 1 else ""
        diagram.add_node(
            ("kernel", kernel.name),
            kernel.type,
            kernel.implementation.removeprefix("unknown_"),
            fused,
            category="merged",
            cluster=cluster,
        )
        for source in kernel.inputs:
            diagram.add_edge(("kernel", source), ("kernel", kernel.name))


def _format_output_type(value: ov.Output) -> str:
    return f"{value.element_type.get_type_name()}{value.partial_shape}"
