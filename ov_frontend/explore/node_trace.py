"""Records which ggml node each OpenVINO operation was emitted for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from op_table import value
from op_table.context import Op
from op_table.context_variables import set_context_variable
from op_table.ggml import Tensor
from op_table.ggml.graph import Graph
from op_table.target import Target
from op_table.value import Value, created_nodes
from ov_frontend.explore.graph_index import GraphIndex, get_original_nodes
from ov_frontend.translate.converter import NodeEmitter, NodeHook, translate_op


@dataclass(eq=False)
class NodeTrace:
    """The translation record of one node of a graph after the passes."""

    node: Tensor
    part: str  # identifies the graph by the name of its first output
    index: int
    labels: list[str]  # of the original nodes that it replaces
    layer: int | None
    operands: list[NodeTrace | None]  # the producers of the buffers that it reads
    # For a selected node, the operation name and output index of each part of its result.
    results: list[tuple[str, int]] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, int]:
        """An identifier that is stable across translations of the same graph."""
        return self.part, self.index

    @property
    def label(self) -> str:
        common_prefix = self.labels[0].rpartition(".")[0] + "."
        return " + ".join([self.labels[0], *(label.removeprefix(common_prefix) for label in self.labels[1:])])


@dataclass
class NodeTracer:
    """Traces operations by name: names survive OpenVINO's rewrites, and a fused node lists those that it replaced."""

    # If True, nodes use the CPU's translation, and each result can be overridden independently.
    is_reference: bool = False
    # Returns the nodes whose results are exposed, which may include views. The default is all compute nodes.
    select_nodes: Callable[[GraphIndex], set[Tensor]] | None = None
    selected: list[NodeTrace] = field(default_factory=list)
    graph_indexes: list[GraphIndex] = field(default_factory=list)
    by_operation: dict[str, NodeTrace] = field(default_factory=dict)

    def create_node_hook(self, graph: Graph) -> NodeHook:
        graph_index = GraphIndex(
            [*dict.fromkeys(original for node in graph.nodes for original in get_original_nodes(node))]
        )
        self.graph_indexes.append(graph_index)
        requested_nodes = self.select_nodes(graph_index) if self.select_nodes else None
        part = graph.outputs[0].name if graph.outputs else ""
        traces: dict[Tensor, NodeTrace] = {}

        def trace_node(op: Op, emit: NodeEmitter) -> None:
            node = op.node
            original_nodes = get_original_nodes(node)
            is_selected = node.is_compute_op if requested_nodes is None else original_nodes[0] in requested_nodes
            if not (node.is_compute_op or is_selected):
                return
            if (
                node.is_compute_op
                and not original_nodes[0].is_compute_op
                and original_nodes[0].owner in graph_index.labels
            ):
                original_nodes = [original_nodes[0].owner]  # a pass added this node after a view
            labels = [graph_index.labels[original] for original in original_nodes]
            operands = [traces.get(source.owner) if source else None for source in node.src]
            trace = NodeTrace(node, part, len(traces), labels, graph_index.layers[original_nodes[0]], operands)
            traces[node] = trace
            with set_context_variable(created_nodes, []) as operations:
                parts = emit(op, _translate_reference if self.is_reference else None)
            for operation in operations or ():
                operation.friendly_name = f"ggml{len(self.by_operation)}_{operation.get_type_name()}"
                self.by_operation[operation.friendly_name] = trace
            if is_selected:
                # Consumers may bypass a reshape, so expose its input.
                outputs = [(part.reshape_source or part).output for part in parts]
                for output in outputs:
                    # Model.clone preserves only names that were set explicitly.
                    output.get_node().friendly_name = output.get_node().friendly_name
                trace.results = [(output.get_node().friendly_name, output.get_index()) for output in outputs]
                self.selected.append(trace)

        return trace_node


def _translate_reference(op: Op) -> list[Value]:
    """Translate `op` for the CPU, and append a no-op Convert so that even a copy has an operation to override."""
    parts = translate_op(replace(op, target=Target.for_cpu(op.target.precision)))
    return [value.node("Convert", part, shape=part.shape, destination_type=part.dtype) for part in parts]
