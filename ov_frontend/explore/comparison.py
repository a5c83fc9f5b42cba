"""Compares a device with a reference, and checks the node errors and output errors against tolerances."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from op_table.errors import DeviceError
from op_table.ggml.blocks import Array
from op_table.registry import Translator
from ov_frontend.explore.error_metrics import center_logits, compute_kl_divergence, compute_relative_error
from ov_frontend.explore.figures import BLUE, GRAY, ORANGE, Plot, escape_plot_text
from ov_frontend.explore.formatting import format_device, truncate_text
from ov_frontend.explore.model_adapters import ModelAdapter
from ov_frontend.explore.node_errors import RANKING_OPS, NodeError, NodeErrorCollector, StageRunner
from ov_frontend.explore.probe import Probe
from ov_frontend.explore.recorded_errors import RecordedErrorCollector, get_recorded_graph
from ov_frontend.explore.report import Report, Reportable, Table
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.device import Device


class Tolerances(NamedTuple):
    node: float
    matmul: float
    output: float

    def get_node_tolerance(self, op_name: str) -> float:
        return self.matmul if op_name.startswith(_MATMUL_OP_PREFIXES) else self.node


# Maximum relative errors by precision. docs/explore.md has the measurements that they are based on.
_TOLERANCES = {"exact": Tolerances(2e-3, 2e-3, 5e-3), "auto": Tolerances(0.02, 0.1, 0.25)}

# Prefixes of the ops that may quantize their operands to 8 bits, or sum many terms that cancel.
_MATMUL_OP_PREFIXES = ("MUL_MAT", "FLASH_ATTN_EXT", "CONV_", "OUT_PROD", "SSM_SCAN", "GATED_", "RWKV_")
_MAX_REPORT_ROWS = 5


class OutputError(NamedTuple):
    stage: str
    output: str
    error: float
    kl: float | None
    same_top_token: bool | None


@dataclass(repr=False)
class Comparison(Reportable):
    device: Device
    nodes: list[NodeError] = field(default_factory=list)
    results: list[OutputError] = field(default_factory=list)  # of the uninstrumented model
    failures: list[str] = field(default_factory=list)  # the messages of DeviceErrors
    skipped_layers: list[int] = field(default_factory=list)  # not compared, to bound memory use
    uses_recording: bool = False  # the reference is a ggml recording instead of the CPU

    @property
    def tolerances(self) -> Tolerances:
        tolerances = _TOLERANCES[self.device.target.precision]
        # ggml itself rounds matmul operands to 16 or 8 bits.
        return _TOLERANCES["auto"]._replace(node=tolerances.node) if self.uses_recording else tolerances

    @property
    def reference(self) -> str:
        return "ggml, as recorded" if self.uses_recording else "CPU, exact"

    @property
    def failing_nodes(self) -> list[NodeError]:
        return [node for node in self.nodes if node.own_error > self.tolerances.get_node_tolerance(node.op)]

    @property
    def first(self) -> NodeError | None:
        """The first node whose error exceeds its tolerance."""
        return next(iter(self.failing_nodes), None)

    @property
    def agrees(self) -> bool:
        return not (self.failing_nodes or self.failures or self._failing_outputs)

    @property
    def verdict(self) -> str:
        if first := self.first:
            return f"DIFFERS first at {first.node} ({first.op}), in the stage {first.stage!r}"
        if self.failures:
            return "FAILS"
        if self._failing_outputs:
            return "DIFFERS in the outputs, but at no single node: suspect a fusion or accumulated rounding error"
        return "AGREES"

    @property
    def table(self) -> Table:
        return Table(_get_column_names(NodeError), self.nodes)

    def build_report(self) -> Report:
        fields: dict[str, object] = {
            "compared": f"({format_device(self.device)}) with ({self.reference})",
            "nodes": f"{len(self.nodes):,} compared, {len(self.failing_nodes):,} above tolerance",
            "tolerances": "own error {:g}, or {:g} for a matmul; outputs {:g}".format(*self.tolerances),
        }
        if self.skipped_layers:
            fields["skipped"] = f"the largest graph's nodes from layer {self.skipped_layers[0]} on"
        fields |= {f"failure {number}": text for number, text in enumerate(self.failures, 1)}
        listed_nodes = self.failing_nodes or sorted(self.nodes, key=lambda node: -node.own_error)
        fields["listed nodes"] = (
            "the first above tolerance" if self.failing_nodes else "the largest own errors" * bool(listed_nodes)
        )
        columns = ("stage", "node", "op", "result", "own error", "total error", "largest")
        rows = [
            (node.stage, truncate_text(node.node, 44), node.op, *node[4:]) for node in listed_nodes[:_MAX_REPORT_ROWS]
        ]
        results = sorted(self.results, key=lambda result: -result.error)[:_MAX_REPORT_ROWS]
        results.sort(key=self.results.index)
        n_columns = 3 if results and results[0].kl is None else None  # the last columns apply only to logits
        output_table = Table(_get_column_names(OutputError)[:n_columns], [result[:n_columns] for result in results])
        return Report(self.verdict, fields, [Table(columns, rows), output_table])

    def plot(self) -> Plot:
        """Plot each node's error, in execution order."""
        stages = list(dict.fromkeys(node.stage for node in self.nodes)) or [""]
        plot = Plot(8, 0.9 + 1.9 * len(stages))
        with plot.create_subplots(len(stages), squeeze=False, sharey=True) as panels:
            for stage, axes in zip(stages, panels[:, 0], strict=True):
                self._plot_stage(axes, stage)
            plot.figure.suptitle(f"{format_device(self.device)} against {self.reference}")
            plot.figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        return plot

    def _plot_stage(self, axes: Any, stage: str) -> None:
        nodes = [node for node in self.nodes if node.stage == stage]
        floor = self.tolerances.node / 1000  # a log scale cannot show zero
        total_errors = np.clip([node.total_error for node in nodes], floor, 10)
        local_errors = np.clip([node.own_error for node in nodes], floor, 10)
        axes.plot(total_errors, color=GRAY, linewidth=0.8, label="total error")
        axes.plot(local_errors, ".", color=BLUE, markersize=4, label="own error")
        axes.axhline(self.tolerances.node, color=ORANGE, linestyle=":", linewidth=1, label="tolerance")
        axes.axhline(self.tolerances.matmul, color=ORANGE, linestyle="--", linewidth=1, label="matmul tolerance")
        if (first := self.first) in nodes:
            index = nodes.index(first)
            name = escape_plot_text(first.node, 28)
            axes.plot(
                index, local_errors[index], "o", color=ORANGE, fillstyle="none", markersize=11, label=f"first: {name}"
            )
        axes.locator_params("x", integer=True)
        layer_starts = {node.layer: index for index, node in reversed(list(enumerate(nodes))) if node.layer is not None}
        if ticks := sorted(layer_starts.items())[:: len(layer_starts) // 16 + 1]:
            axes.set_xticks([index for _, index in ticks], [layer for layer, _ in ticks])
        axes.set(yscale="log", title=stage, xlabel="layer" if ticks else "node", ylabel="relative error")

    @property
    def _failing_outputs(self) -> list[OutputError]:
        return [result for result in self.results if result.error > self.tolerances.output]


def compare_with_reference(
    adapter: ModelAdapter, device: Device, prompt: Any, translators: Mapping[str, Translator]
) -> Comparison:
    can_use_recording = prompt is None and not translators  # a recording is valid only for its recorded inputs
    recording = get_recorded_graph(adapter) if can_use_recording else None
    comparison = Comparison(device, uses_recording=bool(recording))
    with create_progress_bar("Comparing", 3 if recording else 5, unit="run") as bar:
        runner = StageRunner(adapter, prompt, bar.update)
        if recording:
            expected = {"run": [recording.result(output) for output in recording.outputs]}
        else:
            expected = runner.run_unprobed(Device.for_inference("CPU", "exact"))
        try:
            # Run without instrumentation, since exposing every node as an output prevents fusions.
            if translators:
                actual = runner.run_probed(device, Probe(translators=translators))
            else:
                actual = runner.run_unprobed(device)
            comparison.results = _compute_output_errors(adapter, actual, expected)
        except DeviceError as error:
            comparison.failures.append(str(error))
        try:
            errors = (
                RecordedErrorCollector(runner, device, recording)
                if recording
                else NodeErrorCollector(runner, device, translators)
            )
            comparison.nodes = errors.build_rows()
            comparison.skipped_layers = sorted(errors.skipped_layers)
        except DeviceError as error:
            comparison.failures.append(f"with every node exposed as an output: {error}")
    return comparison


def _compute_output_errors(
    adapter: ModelAdapter, actual_by_stage: Mapping[str, list[Array]], expected_by_stage: Mapping[str, list[Array]]
) -> list[OutputError]:
    errors = []
    outputs = list(adapter.graphs.values())[-1].outputs
    for stage, expected_outputs in expected_by_stage.items():
        for index, (actual, expected) in enumerate(zip(actual_by_stage[stage], expected_outputs, strict=True)):
            if adapter.outputs_logits:
                error = compute_relative_error(center_logits(actual), center_logits(expected))
                same_top_token = bool((actual.argmax(-1) == expected.argmax(-1)).all())
                errors.append(
                    OutputError(stage, "logits", error, compute_kl_divergence(actual, expected), same_top_token)
                )
            elif outputs[index].owner.op not in RANKING_OPS:  # the order of tied values is unspecified
                name = outputs[index].name or f"#{index}"
                errors.append(OutputError(stage, name, compute_relative_error(actual, expected), None, None))
    return errors


def _get_column_names(row_type: Any) -> list[str]:
    return [name.replace("_", " ") for name in row_type._fields]
