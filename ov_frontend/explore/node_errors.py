"""Measures each node's error on a device.

The total error includes what a node inherits from its operands, so it cannot locate a fault. The CPU therefore also
computes each node from the device's operands. The remaining difference is the local error, reported as `own_error`.
"""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from op_table.ggml import Tensor, dims
from op_table.ggml.blocks import Array
from op_table.registry import Translator
from ov_frontend.explore.error_metrics import compute_relative_error
from ov_frontend.explore.formatting import format_tensor_type
from ov_frontend.explore.graph_index import GraphIndex
from ov_frontend.explore.model_adapters import ModelAdapter
from ov_frontend.explore.node_trace import NodeTrace, NodeTracer
from ov_frontend.explore.probe import Probe
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.precision import ACTIVATION_SCALE

RANKING_OPS = ("ARGSORT", "TOP_K", "ARGMAX")
MAX_EXPOSED_ELEMENTS = 150_000_000  # per graph; several copies of each element are stored

type _ResultKey = tuple[str, tuple[str, int]]  # a stage name and a NodeTrace.key


class NodeError(NamedTuple):
    stage: str
    node: str
    op: str
    layer: int | None
    result: str
    own_error: float
    total_error: float  # including the error of its operands
    largest: float  # the maximum absolute value on the device


@dataclass
class StageRunner:
    """Runs all stages of one model with one prompt, on any device."""

    adapter: ModelAdapter
    prompt: Any
    on_run_finished: Callable[[], object]
    stage: str = ""  # the running stage; empty while a model loads

    def run_unprobed(self, device: Device) -> dict[str, list[Array]]:
        return self._run_stages(self.adapter.create_compiler(device))

    def _run_stages(self, compiler: Compiler) -> dict[str, list[Array]]:
        gc.collect()  # free the previous run's models
        self.stage = ""
        results = {}
        for name, run_stage in self.adapter.create_stages(compiler, self.prompt).items():
            self.stage = name
            results[name] = run_stage()
        self.on_run_finished()
        return results

    def run_probed(self, device: Device, probe: Probe) -> dict[str, list[Array]]:
        return self._run_stages(probe.create_compiler(device))


class NodeErrorCollector:
    """Runs the device's graph three times: on the device, on the CPU, and on the CPU with the device's operands."""

    def __init__(self, runner: StageRunner, device: Device, translators: Mapping[str, Translator]) -> None:
        self._runner = runner
        self._actual: dict[_ResultKey, Array] = {}
        self._traces: dict[_ResultKey, NodeTrace] = {}
        self._overrides: dict[_ResultKey, list[Array]] = {}
        self._total_errors: dict[_ResultKey, float] = {}
        self._local_errors: dict[_ResultKey, float] = {}
        self.skipped_layers: set[int] = set()
        self._collect_errors(device, translators)

    def _collect_errors(self, device: Device, translators: Mapping[str, Translator]) -> None:
        runner = self._runner
        activation_scale = self._run_on_device(device, translators, ACTIVATION_SCALE)
        cpu = Device("CPU", replace(device.target, precision="exact"), static=device.static)
        create_tracer = partial(NodeTracer, is_reference=True, select_nodes=self._select_nodes_within_budget)
        runner.run_probed(cpu, Probe(create_tracer(), self._record_total_error, activation_scale=activation_scale))
        record_local_error = partial(self._record_error, self._local_errors)
        runner.run_probed(cpu, Probe(create_tracer(), record_local_error, self._get_override, activation_scale))

    def build_rows(self) -> list[NodeError]:
        rows = []
        for key, trace in self._traces.items():
            # An operand from a skipped layer was not overridden with the device's value.
            if key in self._local_errors and all(operand.results for operand in trace.operands if operand):
                max_magnitude = float(np.abs(self._actual[key]).max(initial=0))
                description = trace.label, trace.node.op, trace.layer, format_tensor_type(trace.node)
                rows.append(
                    NodeError(key[0], *description, self._local_errors[key], self._total_errors[key], max_magnitude)
                )
        return rows

    def _run_on_device(self, device: Device, translators: Mapping[str, Translator], activation_scale: int) -> int:
        """Run on `device` and return the final activation scale.

        A runner increases the scale after an overflow. The run is then repeated, so that all stages use one scale.
        """
        probe = Probe(
            NodeTracer(select_nodes=self._select_nodes_within_budget),
            self._store_actual,
            activation_scale=activation_scale,
            translators=translators,
        )
        self._runner.run_probed(device, probe)
        if probe.activation_scale == activation_scale:
            return activation_scale
        return self._run_on_device(device, translators, probe.activation_scale)

    def _select_nodes_within_budget(self, graph_index: GraphIndex) -> set[Tensor]:
        """Select the nodes outside any layer, and layers up to MAX_EXPOSED_ELEMENTS, since later layers repeat them."""
        selected = set()
        layers: set[int | None] = {None}
        n_elements = 0
        for node in (node for node in graph_index.nodes if node.is_compute_op):
            if n_elements < MAX_EXPOSED_ELEMENTS:
                layers.add(graph_index.layers[node])
            if (layer := graph_index.layers[node]) in layers:
                selected.add(node)
                n_elements += dims.evaluate_dim(node.size, lambda _: 1)
            elif layer is not None:
                self.skipped_layers.add(layer)
        return selected

    def _store_actual(self, trace: NodeTrace, parts: list[Array]) -> None:
        if stage := self._runner.stage:
            self._actual[stage, trace.key] = np.concatenate([part.ravel() for part in parts])
            self._traces[stage, trace.key] = trace

    def _record_total_error(self, trace: NodeTrace, parts: list[Array]) -> None:
        self._record_error(self._total_errors, trace, parts)
        actual = self._actual.get(key := (self._runner.stage, trace.key))
        self._overrides[key] = [part.copy() for part in parts] if actual is None else _split_into_parts(actual, parts)

    def _get_override(self, trace: NodeTrace) -> list[Array]:
        return self._overrides[self._runner.stage, trace.key]

    def _record_error(self, errors: dict[_ResultKey, float], trace: NodeTrace, parts: list[Array]) -> None:
        if (key := (self._runner.stage, trace.key)) in self._actual:
            scores_trace = trace.operands[0] if trace.node.op in RANKING_OPS else None
            scores = self._actual.get((self._runner.stage, scores_trace.key)) if scores_trace else None
            pairs = zip(_split_into_parts(self._actual[key], parts), parts, strict=True)
            errors[key] = max(
                compute_relative_error(
                    _normalize_ranking(trace, scores, actual), _normalize_ranking(trace, scores, expected)
                )
                for actual, expected in pairs
            )


def _split_into_parts(values: Array, parts: list[Array]) -> list[Array]:
    pieces = np.split(values, np.cumsum([part.size for part in parts])[:-1])
    return [piece.reshape(part.shape).astype(part.dtype, copy=False) for piece, part in zip(pieces, parts, strict=True)]


def _normalize_ranking(trace: NodeTrace, scores: Array | None, values: Array) -> Array:
    """Return the result of a ranking op in a comparable representation, and any other `values` unchanged."""
    values = _gather_scores(trace, scores, values)
    return np.sort(values) if trace.node.op == "TOP_K" else values  # ggml does not specify TOP_K's order


def _gather_scores(trace: NodeTrace, scores: Array | None, indices: Array) -> Array:
    """Return the `scores` at `indices`. Rounding creates ties, so the indices themselves may validly differ."""
    source = trace.node.src[0] if trace.node.src else None
    if scores is None or source is None or not source.elements.is_dense or source.size != source.owner.size:
        return indices
    rows = scores.reshape(-1, source.ne[0]) if isinstance(source.ne[0], int) else scores[None]
    return np.take_along_axis(rows, indices.reshape(len(rows), -1).clip(0, rows.shape[1] - 1), 1)
