"""One copy of the weights on a device, shared by several compiled models."""

import openvino as ov

from ov_frontend.formats.reading import release_pages_periodically
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest, SplitRequest
from ov_frontend.runtime.backend.precision import Properties
from ov_frontend.translate.weight_inputs import WeightInputs


class DeviceWeights:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._weight_inputs = WeightInputs()
        self._tensors: dict[str, ov.Tensor] = {}

    def create_request(
        self, model: ov.Model, properties: Properties, host_model: ov.Model | None = None
    ) -> InferRequest:
        """Compile `model`. If the device takes weights as inputs, the request has them bound."""
        device = self._compiler.device
        if device.takes_weights_as_inputs:
            model = self._weight_inputs.lift_weights(model)
        compiled_model = self._compiler.compile_model(model, properties)
        with device.translate_errors("load"), release_pages_periodically():
            request = SplitRequest(compiled_model, host_model)
            for name in request.input_names & self._weight_inputs.constants.keys():
                request.bind_tensor(name, self.copy_weight(name, self._weight_inputs.get_tensor(name)))
        return request

    def copy_weight(self, name: str, source: ov.Tensor) -> ov.Tensor:
        """Return the device's copy of `source`, which is made only once for each `name`."""
        if name not in self._tensors:
            tensor = self._compiler.device.allocate_tensor(source.element_type, source.shape)
            tensor.data[...] = source.data
            self._tensors[name] = tensor
        return self._tensors[name]
