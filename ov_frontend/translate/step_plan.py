"""Converts one step of a decoder, with static shapes, to a sequence of calls: one for each layer."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import openvino as ov

from op_table.context import Op
from op_table.ggml.graph import Graph
from op_table.value import Value
from ov_frontend.models.inputs import CausalMask
from ov_frontend.translate.converter import Converter, NodeEmitter, translate_op
from ov_frontend.translate.layer_boundaries import equalize_layers, find_layer_boundaries
from ov_frontend.translate.segments import Call, Segmenter
from ov_frontend.translate.signatures.stateless import StepShape, create_stateless_models


class StepPlan(NamedTuple):
    host_call: Call | None  # the host subgraph, which runs first, on the CPU in f32
    calls: list[Call]


class StepPlanner(NamedTuple):
    converter: Converter
    segmenter: Segmenter
    scale_activations: Callable[[Graph], Graph]

    def create_plan(self, graph: Graph, masks: Sequence[CausalMask], shape: StepShape) -> StepPlan:
        """`graph` must have the padded batch layout."""
        graph = equalize_layers(graph.bind(n_seqs=1), shape.n_tokens)
        graph = self.scale_activations(shape.bind_graph(graph))
        recorder = _BoundaryRecorder(graph)
        converter = replace(self.converter, create_node_hook=lambda _: recorder.emit_node)
        host_model, model = create_stateless_models(converter, graph, masks)
        calls = self.segmenter.split_model(model, recorder.boundary_ids, recorder.end_id)
        return StepPlan(Call.of_model(host_model) if host_model.outputs else None, calls)


class _BoundaryRecorder:
    """A node hook that records the instance id of the first OpenVINO node after each layer boundary."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        boundaries = find_layer_boundaries(graph)
        self._segment_indices = {node: bisect(boundaries, index) for index, node in enumerate(nodes)}
        self._passed_results = {
            source.owner
            for node in nodes
            for source in node.src
            if source and self._segment_indices.get(source.owner, len(nodes)) < self._segment_indices[node]
        }
        self._last_node = next(node for node in reversed(nodes) if node.has_effect)
        self.boundary_ids: list[int] = []
        self.end_id = 0

    def emit_node(self, op: Op, emit: NodeEmitter) -> None:
        while len(self.boundary_ids) < self._segment_indices[op.node]:
            self.boundary_ids.append(_allocate_instance_id())
        if op.node.is_compute_op:
            emit(op, _translate_passed_result if op.node in self._passed_results else None)
        if op.node is self._last_node:
            self.end_id = _allocate_instance_id()


def _translate_passed_result(op: Op) -> list[Value]:
    """Give the result ggml's shape and hide its source, so that the next segment is independent of this one's ops."""
    parts = translate_op(op)
    return [Value(parts[0].reshape(*op.node.shape).output, op.node.shape)] if len(parts) == 1 else parts


def _allocate_instance_id() -> int:
    return ov.op.Parameter(ov.Type.f32, ov.Shape([])).get_instance_id()
