"""Moves the nodes that depend only on positions, such as masks and RoPE's sines, into a small model for the CPU.

f16 represents positions exactly only up to 2,048, and RoPE's angles lose their precision well before that.
"""

from collections.abc import Collection

import openvino as ov

from op_table.value import parameter

_DEVICE_DEPENDENCY = "<device>"  # marks a node that must stay in the device model


def split_host_subgraph(model: ov.Model, host_input_names: Collection[str]) -> tuple[ov.Model, ov.Model]:
    """Return a host model of the nodes that depend only on `host_input_names`, and a device model of the rest.

    Each output of the host model is an input of the device model with the same name. Both consist of the nodes of
    `model`, which is no longer valid.
    """
    dependencies_by_id: dict[int, frozenset[str]] = {}  # the inputs on whose values each node depends
    boundary_edges: dict[ov.Output, list[ov.Input]] = {}  # from a host node to its consumers on the device

    def is_host_node(node: ov.Node) -> bool:
        dependencies = dependencies_by_id[node.get_instance_id()]
        return bool(dependencies) and _DEVICE_DEPENDENCY not in dependencies

    for node in model.get_ordered_ops():
        operands = [value.get_node() for value in node.input_values()]
        op_type = node.get_type_name()
        if op_type == "Parameter":
            name = node.friendly_name
            dependencies = frozenset([name if name in host_input_names else _DEVICE_DEPENDENCY])
        elif (
            op_type == "ShapeOf"
            and operands[0].get_type_name() == "Parameter"
            and node.get_input_element_type(0).is_integral()
        ):
            dependencies = frozenset()  # both models can take that input
        else:
            dependencies = frozenset([_DEVICE_DEPENDENCY] if op_type == "Result" else []).union(
                *(dependencies_by_id[operand.get_instance_id()] for operand in operands)
            )
        dependencies_by_id[node.get_instance_id()] = dependencies
        for port, operand in zip(node.inputs(), operands, strict=True):
            if _DEVICE_DEPENDENCY in dependencies and is_host_node(operand) and operand.get_type_name() != "Parameter":
                boundary_edges.setdefault(port.get_source_output(), []).append(port)

    inputs = model.get_parameters()
    for index, (output, consumers) in enumerate(boundary_edges.items()):
        device_input = parameter(f"prelude.{index}", output.element_type.get_type_name(), []).output.get_node()
        device_input.set_partial_shape(output.partial_shape)
        device_input.validate_and_infer_types()
        output.get_tensor().set_names({device_input.friendly_name})
        inputs.append(device_input)
        for port in consumers:
            port.replace_source_output(device_input.output(0))
    host_model = _build_pruned_model([ov.op.Result(output) for output in boundary_edges], inputs, "prelude")
    return host_model, _build_pruned_model(model.get_results(), inputs, model.friendly_name)


def _build_pruned_model(results: list[ov.Node], inputs: list[ov.Node], name: str) -> ov.Model:
    """Return a model of `results` that takes only the `inputs` on which they depend."""
    nodes = ov.Model(results, inputs).get_ordered_ops()
    used_ids = {value.get_node().get_instance_id() for node in nodes for value in node.input_values()}
    return ov.Model(results, [node for node in inputs if node.get_instance_id() in used_ids], name)
