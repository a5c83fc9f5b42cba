"""Profiles a model by ggml op and by layer, using OpenVINO's performance counters."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import Any, NamedTuple

from op_table.errors import InputError, UnsupportedError
from op_table.kernels.operation import QuantizedMatMul
from ov_frontend.explore.figures import BLUE, GRAY, Plot, escape_plot_text
from ov_frontend.explore.formatting import format_device, format_value
from ov_frontend.explore.kernels import list_kernels, map_operations_to_traces
from ov_frontend.explore.model_adapters import ModelAdapter
from ov_frontend.explore.probe import Probe, ProbedRequest
from ov_frontend.explore.report import Report, Reportable, Table
from ov_frontend.progress import show_elapsed_time
from ov_frontend.runtime.backend.device import Device

# The counters average over all runs, including the slow first one, so many runs are needed.
_MAX_RUNS = 200
_MAX_SECONDS = 2
_MAX_PLOTTED_OPS = 10
_UNATTRIBUTED_OP = "(inputs and shapes)"


class KernelTiming(NamedTuple):
    node: str
    op: str  # fused ops are joined by "+"
    layer: int | None
    kernel: str
    implementation: str
    ms: float


@dataclass(repr=False)
class Profile(Reportable):
    """The mean time of each kernel in one stage. Overhead between kernels is excluded."""

    title: str
    timings: list[KernelTiming]

    @property
    def table(self) -> Table:
        return Table(KernelTiming._fields, self.timings)

    @property
    def by_op(self) -> Table:
        return self._tabulate_totals("op", sorted(self._sum_by_column("op").items(), key=lambda pair: -pair[1]))

    @property
    def by_layer(self) -> Table:
        return self._tabulate_totals(
            "layer", sorted(self._sum_by_column("layer").items(), key=lambda pair: (pair[0] is None, pair[0]))
        )

    def build_report(self) -> Report:
        return Report(self.title, tables=[self.by_op], hint="See also .plot(), .by_layer and .table.")

    def plot(self) -> Plot:
        ops = self.by_op.rows[:_MAX_PLOTTED_OPS][::-1]
        layers = self.by_layer.rows
        plot = Plot(8, 3)
        with plot.create_subplots(1, 2) as (op_axes, layer_axes):
            op_axes.barh(range(len(ops)), [row[1] for row in ops], color=BLUE)
            op_axes.set_yticks(range(len(ops)), [escape_plot_text(row[0], 30) for row in ops])
            op_axes.set(title="by ggml op", xlabel="ms")
            colors = [GRAY if row[0] is None else BLUE for row in layers]
            layer_axes.bar(range(len(layers)), [row[1] for row in layers], color=colors)
            ticks = range(len(layers))[:: -(len(layers) // 10 + 1)]
            layer_axes.set_xticks(ticks, ["other" if layers[index][0] is None else layers[index][0] for index in ticks])
            layer_axes.set(title="by layer", xlabel="layer", ylabel="ms")
            plot.figure.suptitle(self.title)
        return plot

    def _sum_by_column(self, column: str) -> dict[Any, float]:
        totals: dict[Any, float] = defaultdict(float)
        for timing in self.timings:
            totals[getattr(timing, column)] += timing.ms
        return totals

    def _tabulate_totals(self, column: str, totals: list[tuple[Any, float]]) -> Table:
        total_ms = sum(ms for _, ms in totals) or 1
        return Table((column, "ms", "%"), [(name, ms, 100 * ms / total_ms) for name, ms in totals])


def profile_stage(adapter: ModelAdapter, device: Device, prompt: Any, stage: str | None) -> Profile:
    """Run and profile only `stage`, since a plugin's counters average over all inferences."""
    probe = Probe()
    compiler = probe.create_compiler(replace(device, config={**device.config, "PERF_COUNT": True}))
    stages = adapter.create_stages(compiler, prompt)
    if (stage := stage or list(stages)[-1]) not in stages:
        raise InputError(
            f"unknown stage {stage!r} for this {adapter.description}; available stages: {', '.join(stages)}"
        )
    probe.request_log.clear()
    stages[stage]()
    requests = list(dict.fromkeys(probe.request_log))
    deadline = time.monotonic() + _MAX_SECONDS
    with device.translate_errors("run"), show_elapsed_time("Timing"):
        for _ in takewhile(lambda _: time.monotonic() < deadline, range(_MAX_RUNS)):
            for request in requests:
                request.reset_state()  # the same inputs are valid only for an empty cache
                request.infer(share_outputs=True)
        timings = [timing for request in requests for timing in _read_timings(request)]
    if not timings:
        raise UnsupportedError(f"{device.name} reports no performance counters")
    total = format_value(sum(timing.ms for timing in timings))
    return Profile(f"Stage {stage!r} on {format_device(device)}: {total} ms in kernels", timings)


def _read_timings(request: ProbedRequest) -> Iterator[KernelTiming]:
    model = request.model
    probe = model.probe
    source = next(source for source, compiled in probe.models if compiled is model.compiled)
    traces = map_operations_to_traces(source, probe.tracer.by_operation)
    kernels = {kernel.name: kernel for kernel in list_kernels(source, model.compiled, traces)}
    for counter in request.profiling_info:
        if ms := counter.real_time / timedelta(milliseconds=1):
            name = counter.node_name
            kernel = kernels.get(name)
            kernel_traces = (kernel and kernel.traces) or ([traces[name]] if name in traces else [])
            op = "+".join(dict.fromkeys(trace.node.op for trace in kernel_traces)) or _UNATTRIBUTED_OP
            label = kernel_traces[-1].label if kernel_traces else ""
            layer = kernel_traces[-1].layer if kernel_traces else None
            if kernel and kernel.type == QuantizedMatMul.__name__:
                yield KernelTiming(label, op, layer, kernel.type, kernel.implementation, ms)
            else:
                yield KernelTiming(label, op, layer, counter.node_type, counter.exec_type, ms)
