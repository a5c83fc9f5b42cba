"""Maps the kernels of a compiled model to the ggml nodes that they compute."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import dropwhile

import openvino as ov

from op_table.kernels.operation import KERNEL_NAME_KEY
from ov_frontend.explore.node_trace import NodeTrace

# A plugin eliminates these or fuses them into a neighbor, so they do not identify a kernel's ggml nodes.
_LAYOUT_TYPES = {"Reshape", "Transpose", "Convert", "Reorder", "Squeeze", "Unsqueeze", "Slice", "Split", "Broadcast"}
_NON_COMPUTE_TYPES = {"Const", "Input", "Output", "Result", "Parameter", "Constant"}


@dataclass(frozen=True)
class RuntimeKernel:
    name: str
    type: str
    implementation: str
    traces: list[NodeTrace]  # in ggml's execution order
    inputs: list[str]


def map_operations_to_traces(model: ov.Model, by_operation: Mapping[str, NodeTrace]) -> dict[str, NodeTrace]:
    """Return traces by operation name. An operation from a later rewrite (paged attention) gets its consumer's."""
    traces: dict[str, NodeTrace] = {}
    for operation in reversed(model.get_ordered_ops()):
        if trace := by_operation.get(operation.friendly_name) or _look_up_first_consumer(operation, traces):
            traces[operation.friendly_name] = trace
    return traces


def list_kernels(model: ov.Model, compiled: ov.CompiledModel, traces: Mapping[str, NodeTrace]) -> list[RuntimeKernel]:
    """Return the kernels, or [] if the plugin has no runtime model.

    A fused kernel has the name of the last operation that it replaced.
    """
    try:
        runtime_nodes = {node.friendly_name: node for node in compiled.get_runtime_model().get_ordered_ops()}
    except RuntimeError:
        return []
    operations = {operation.friendly_name: operation for operation in model.get_ops()}
    compute_names = _find_compute_operations(model)
    original_names = {
        name: operations.keys() & {name, *_get_runtime_info(node, "originalLayersNames").split(",")}
        for name, node in runtime_nodes.items()
    }
    boundaries = set().union(*original_names.values())
    kernels: dict[str, RuntimeKernel] = {}
    for name, node in runtime_nodes.items():
        if (type_ := _get_runtime_info(node, "layerType") or node.get_type_name()) not in _NON_COMPUTE_TYPES:
            replaced = _collect_ancestors(operations, original_names[name], boundaries) & compute_names
            kernel_traces = _sort_traces(
                traces[source] for source in replaced or original_names[name] if source in traces
            )
            if type_ == "FullyConnected":  # it fuses only the operations that follow its matmul
                kernel_traces = [*dropwhile(lambda trace: trace.node.op != "MUL_MAT", kernel_traces)] or kernel_traces
            inputs = [value.get_node().friendly_name for value in node.input_values()]
            implementation = _get_runtime_info(node, "primitiveType")
            if name in operations and (kernel_name := _get_runtime_info(operations[name], KERNEL_NAME_KEY)):
                type_ = operations[name].get_type_name()  # the plugin reports only "Reference"
                implementation = kernel_name
            kernels[name] = RuntimeKernel(name, type_, implementation, kernel_traces, inputs)
            if type_ == "Reshape" and replaced:
                _propagate_to_producer(kernels[name], kernels)
    _attribute_renamed_kernels(runtime_nodes, kernels)
    return list(kernels.values())


def _propagate_to_producer(reshape: RuntimeKernel, kernels: Mapping[str, RuntimeKernel]) -> None:
    """Add the traces of `reshape` to the nearest compute kernel before it.

    A plugin hoists operations over a Reshape and fuses them into that kernel, but the Reshape inherits their name.
    """
    producer: RuntimeKernel | None = reshape
    while producer and producer.type in _LAYOUT_TYPES:
        producer = kernels.get(producer.inputs[0])
    if producer:
        producer.traces[:] = _sort_traces([*producer.traces, *reshape.traces])


def _attribute_renamed_kernels(runtime_nodes: Mapping[str, ov.Node], kernels: Mapping[str, RuntimeKernel]) -> None:
    """Give each kernel with a plugin-generated name the first trace of its consumer."""
    # Each kernel's nearest descendant that has traces, or the kernel itself.
    traced_consumers: dict[str, RuntimeKernel] = {}
    for name, kernel in reversed(list(kernels.items())):
        if kernel.traces:
            traced_consumers[name] = kernel
        elif consumer := _look_up_first_consumer(runtime_nodes[name], traced_consumers):
            traced_consumers[name] = consumer
            kernel.traces[:] = consumer.traces[:1]
    for name, consumer in traced_consumers.items():
        if (kernel := kernels[name]) is not consumer and kernel.type not in _LAYOUT_TYPES:
            consumer.traces[:] = [trace for trace in consumer.traces if trace not in kernel.traces] or consumer.traces


def _find_compute_operations(model: ov.Model) -> set[str]:
    """Return the names of the operations that compute on activations, rather than only on shapes or weights."""
    input_dependent_names: set[str] = set()
    compute_names = set()
    for operation in model.get_ordered_ops():
        op_type = operation.get_type_name()
        sources = [value.get_node().friendly_name for value in operation.input_values()]
        if op_type in ("Parameter", "ReadValue") or not input_dependent_names.isdisjoint(sources):
            input_dependent_names.add(operation.friendly_name)
            if op_type not in _LAYOUT_TYPES | _NON_COMPUTE_TYPES and operation.get_output_element_type(0).is_real():
                compute_names.add(operation.friendly_name)
    return compute_names


def _collect_ancestors(
    operations: Mapping[str, ov.Node], roots: Collection[str], boundaries: Collection[str]
) -> set[str]:
    """Return `roots` and their ancestors, stopping at the `boundaries`, which belong to other kernels."""
    visited = set()
    stack = list(roots)
    while stack:
        if (name := stack.pop()) not in visited:
            visited.add(name)
            sources = (value.get_node().friendly_name for value in operations[name].input_values())
            stack += [source for source in sources if source not in boundaries]
    return visited


def _get_runtime_info(node: ov.Node, key: str) -> str:
    runtime_info = node.get_rt_info()
    return runtime_info[key].astype(str) if key in runtime_info else ""


def _sort_traces(traces: Iterable[NodeTrace]) -> list[NodeTrace]:
    return sorted(set(traces), key=lambda trace: trace.index)


def _look_up_first_consumer[T](operation: ov.Node, values_by_name: Mapping[str, T]) -> T | None:
    consumers = (port.get_node() for output in operation.outputs() for port in output.get_target_inputs())
    names = [consumer.friendly_name for consumer in sorted(consumers, key=lambda consumer: consumer.get_instance_id())]
    return next((values_by_name[name] for name in names if name in values_by_name), None)
