"""A compiler that instruments models, so that node results can be read and overridden.

The production runners drive the instrumented models. Input and cache handling is therefore not duplicated, and a
device is tested on the graph that it runs in production.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from op_table.registry import Translator
from ov_frontend.explore.node_trace import NodeTrace, NodeTracer
from ov_frontend.passes import DEFAULT_PASSES, Pass
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.precision import ACTIVATION_SCALE, Properties


@dataclass
class Probe:
    tracer: NodeTracer = field(default_factory=NodeTracer)
    # Receives each selected node's result after an inference, in buffers that the next inference reuses.
    on_result: Callable[[NodeTrace, list[Array]], None] | None = None
    # Returns the value that a node's consumers receive instead of its result.
    get_override: Callable[[NodeTrace], list[Array]] | None = None
    activation_scale: int = ACTIVATION_SCALE  # the maximum that any runner has requested
    translators: Mapping[str, Translator] = field(default_factory=dict)  # these override the registered translators
    models: list[tuple[ov.Model, ov.CompiledModel]] = field(default_factory=list)
    request_log: list[ProbedRequest] = field(default_factory=list)  # one entry per inference

    def create_compiler(self, device: Device, passes: Sequence[Pass] = DEFAULT_PASSES) -> Compiler:
        """Return a compiler without a disk cache, so that instrumented models are not stored."""
        target = replace(device.target, registry=device.target.registry.create_overlay(self.translators))
        return ProbedCompiler(replace(device, target=target), None, passes, self.tracer.create_node_hook, probe=self)


@dataclass(frozen=True)
class ProbedCompiler(Compiler):
    probe: Probe = field(default_factory=Probe)

    @property
    def fuses_kernels(self) -> bool:
        """A fused node would hide the results and times of the nodes that it replaces."""
        return False

    def scale_activations(self, graph: Graph, activation_scale: int = ACTIVATION_SCALE) -> Graph:
        self.probe.activation_scale = max(self.probe.activation_scale, activation_scale)
        return super().scale_activations(graph, self.probe.activation_scale)

    def compile_model(self, model: ov.Model, properties: Properties) -> ov.CompiledModel:
        probe = self.probe
        n_inputs = len(model.inputs)
        n_outputs = len(model.outputs)
        model = model.clone()
        probe_ports = (
            _add_probe_ports(model, probe.tracer.selected, bool(probe.get_override)) if probe.on_result else {}
        )
        probe.models.append((model, compiled := super().compile_model(model, properties)))
        return ProbedModel(compiled, probe, probe_ports, n_inputs, n_outputs)

    def check_finite(self, logits: Array) -> None:
        """Accept non-finite `logits`, since the probe is used to debug them."""


@dataclass
class ProbedModel:
    """Wraps a compiled model, and hides the probe's ports from the runner."""

    compiled: ov.CompiledModel
    probe: Probe
    probe_ports: dict[NodeTrace, list[int]]  # each trace's indices among the added ports
    n_inputs: int
    n_outputs: int

    def __getattr__(self, name: str) -> Any:
        return self.hide_probe_ports(name, getattr(self.compiled, name))

    def hide_probe_ports(self, name: str, value: Any) -> Any:
        if name in ("inputs", "model_inputs", "input_tensors"):
            return value[: self.n_inputs]
        return value[: self.n_outputs] if name in ("outputs", "model_outputs", "output_tensors") else value

    def create_infer_request(self) -> ProbedRequest:
        return ProbedRequest(self.compiled.create_infer_request(), self)


@dataclass(eq=False)
class ProbedRequest:
    request: ov.InferRequest
    model: ProbedModel

    def __getattr__(self, name: str) -> Any:
        return self.model.hide_probe_ports(name, getattr(self.request, name))

    def get_compiled_model(self) -> ProbedModel:
        return self.model

    def infer(self, **options: Any) -> None:
        model = self.model
        probe = model.probe
        if probe.get_override:
            for trace, ports in model.probe_ports.items():
                for port, values in zip(ports, probe.get_override(trace), strict=True):
                    self.request.set_input_tensor(model.n_inputs + port, ov.Tensor(values))
        self.request.infer(**options)
        probe.request_log.append(self)
        if probe.on_result:
            for trace, ports in model.probe_ports.items():
                parts = [self.request.get_output_tensor(model.n_outputs + port).data for port in ports]
                probe.on_result(trace, parts)


def _add_probe_ports(model: ov.Model, traces: Sequence[NodeTrace], add_inputs: bool) -> dict[NodeTrace, list[int]]:
    """Add an output for each traced result in `model`, and with `add_inputs` an input that overrides the result."""
    operations = {operation.friendly_name: operation for operation in model.get_ops()}
    port_indices: dict[tuple[str, int], int] = {}
    probe_ports = {}
    for trace in traces:
        if all(name in operations for name, _ in trace.results):
            probe_ports[trace] = [port_indices.setdefault(result, len(port_indices)) for result in trace.results]
    for name, index in port_indices:
        output = operations[name].output(index)
        consumers = [port for port in output.get_target_inputs() if port.get_node().get_type_name() != "Result"]
        element_type = output.element_type
        port_type = ov.Type.f32 if element_type.is_real() else element_type
        model.add_results([ov.op.Result(ops.convert(output, port_type).output(0))])
        if add_inputs:
            parameter = ov.op.Parameter(port_type, output.partial_shape)
            model.add_parameters([parameter])
            for port in consumers:
                port.replace_source_output(ops.convert(parameter, element_type).output(0))
    model.validate_nodes_and_infer_types()
    return probe_ports
