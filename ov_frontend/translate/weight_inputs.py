"""Converts weight constants to model inputs.

The NPU compiler decompresses constants with ggml's group sizes to f16, and stores a copy in each compiled model.
"""

from collections.abc import Hashable, Mapping

import openvino as ov

from op_table.value import parameter

WEIGHT_PREFIX = "weight."
# Low enough to include biases: a constant that is added to the result of a matmul with an input weight costs the
# compiler seconds and tens of megabytes.
_MIN_WEIGHT_ELEMENTS = 32
_MAX_COMPARED_BYTES = 1 << 16
_NON_WEIGHT_TYPES = (ov.Type.i32, ov.Type.i64, ov.Type.boolean)


class WeightInputs:
    """The weights of a set of models. A constant that several models share has the same input name in each."""

    def __init__(self) -> None:
        self.constants: dict[str, ov.op.Constant] = {}
        self._names: dict[Hashable, str] = {}

    def add_weight(self, constant: ov.op.Constant) -> str:
        """Record `constant`, and return its input name."""
        tensor = constant.get_tensor_view()
        # A cloned constant is a different node with the same data address. Each conversion makes new small ones.
        identity = tensor.data.tobytes() if tensor.byte_size <= _MAX_COMPARED_BYTES else tensor.data.ctypes.data
        key = identity, tensor.element_type.get_type_name(), str(tensor.shape)
        name = self._names.setdefault(key, f"{WEIGHT_PREFIX}{len(self._names)}")
        self.constants.setdefault(name, constant)
        return name

    def get_tensor(self, name: str) -> ov.Tensor:
        return self.constants[name].get_tensor_view()

    def lift_weights(self, model: ov.Model) -> ov.Model:
        """Return a copy of `model` whose weights are inputs, and record their values in `constants`."""
        model = model.clone()
        inputs: dict[str, ov.Output] = {}
        for node in model.get_ordered_ops():
            if node.get_type_name() == "Constant" and is_weight(node.get_tensor_view()):
                name = self.add_weight(node)
                if name not in inputs:
                    inputs[name] = parameter(name, node.get_element_type().get_type_name(), list(node.shape)).output
                for consumer in node.output(0).get_target_inputs():
                    consumer.replace_source_output(inputs[name])
        model.add_parameters([port.get_node() for port in inputs.values()])
        model.validate_nodes_and_infer_types()
        return model


def embed_weights(model: ov.Model, weights: Mapping[int, ov.Tensor]) -> ov.Model:
    """Return a copy of `model` with constants for the inputs at these indices. They share the tensors' memory."""
    model = model.clone()
    parameters = model.get_parameters()
    for index, tensor in weights.items():
        constant = ov.op.Constant(tensor, shared_memory=True)
        for consumer in parameters[index].output(0).get_target_inputs():
            consumer.replace_source_output(constant.output(0))
        model.remove_parameter(parameters[index])
    return model


def is_weight(tensor: ov.Tensor) -> bool:
    return tensor.size >= _MIN_WEIGHT_ELEMENTS and tensor.element_type not in _NON_WEIGHT_TYPES
