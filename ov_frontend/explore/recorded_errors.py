"""Measures each node's error on a device against the ggml results in a recorded graph."""

from collections.abc import Mapping
from functools import partial

from op_table.ggml.blocks import Array
from ov_frontend.explore.graph_index import get_original_nodes
from ov_frontend.explore.model_adapters import GraphAdapter, ModelAdapter
from ov_frontend.explore.node_errors import NodeErrorCollector, StageRunner
from ov_frontend.explore.node_trace import NodeTrace, NodeTracer
from ov_frontend.explore.probe import Probe
from ov_frontend.formats.ggraph import RecordedGraph
from ov_frontend.runtime.backend.device import Device


def get_recorded_graph(adapter: ModelAdapter) -> RecordedGraph | None:
    graph = adapter.graph if isinstance(adapter, GraphAdapter) else None
    if isinstance(graph, RecordedGraph) and graph.outputs and all(output in graph.results for output in graph.outputs):
        return graph
    return None


class RecordedErrorCollector(NodeErrorCollector):
    """Runs the graph on the device twice: unmodified, and with ggml's operands for each node."""

    def __init__(self, runner: StageRunner, device: Device, graph: RecordedGraph) -> None:
        self._graph = graph
        super().__init__(runner, device, {})

    def _collect_errors(self, device: Device, translators: Mapping[str, object]) -> None:
        create_tracer = partial(NodeTracer, is_reference=True, select_nodes=self._select_nodes_within_budget)
        self._runner.run_probed(device, Probe(create_tracer(), self._record_error_against_ggml))
        self._runner.run_probed(
            device, Probe(create_tracer(), partial(self._record_error, self._local_errors), self._get_override)
        )

    def _record_error_against_ggml(self, trace: NodeTrace, parts: list[Array]) -> None:
        node = get_original_nodes(trace.node)[0]
        if node in self._graph.results:
            self._store_actual(trace, [self._graph.result(node)])
        self._record_total_error(trace, parts)
