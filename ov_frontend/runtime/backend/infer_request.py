"""Inference requests that take NumPy arrays."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from op_table.ggml.blocks import Array
from ov_frontend.formats.reading import release_pages_periodically
from ov_frontend.runtime.backend.compiler import UNPINNED, Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.signal_stack import install_signal_stack


class InferRequest:
    def __init__(self, compiled_model: ov.CompiledModel) -> None:
        self.compiled_model = compiled_model
        self.ov_request = compiled_model.create_infer_request()
        self.input_names = {name for port in compiled_model.inputs for name in port.names}
        self._bound_tensors: dict[str, ov.Tensor] = {}
        self._input_buffers: dict[str, tuple[tuple[int, ...], Array]] = {}  # each input's last shape, and its memory
        self._has_run = False

    def __getitem__(self, port: str) -> Array:
        """Return the port's data, in memory that the next inference overwrites."""
        return self.get_tensor(port).data

    def get_tensor(self, port: str) -> ov.Tensor:
        return self.ov_request.get_tensor(port)

    def bind_tensor(self, port: str, tensor: ov.Tensor) -> None:
        """Make every later inference read or write `port` in the memory of `tensor`."""
        if self._bound_tensors.get(port) is not tensor:  # `set_tensor` is slow on an NPU
            self.ov_request.set_tensor(port, tensor)
            self._bound_tensors[port] = tensor

    def run_inference(self, inputs: Mapping[str, ArrayLike]) -> None:
        """Copy in the `inputs` that the model has, and run it. An array may omit leading or trailing axes of size 1."""
        install_signal_stack()
        for name in inputs.keys() & self.input_names:
            values = np.asarray(inputs[name])
            self._get_input_buffer(name, values.shape)[...] = values
        with (
            nullcontext() if self._has_run else release_pages_periodically()
        ):  # a plugin may repack the weights in the first run
            self.ov_request.infer(share_outputs=True)
        self._has_run = True

    def _get_input_buffer(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self._input_buffers or self._input_buffers[name][0] != shape:
            self._input_buffers.pop(name, None)  # resizing the tensor may move its memory
            tensor = self.get_tensor(name)
            port_shape = self.compiled_model.input(name).partial_shape
            ones = (1,) * (len(port_shape) - len(shape))
            full_shape = ov.Shape(
                ones + shape if port_shape.compatible(ov.PartialShape(ones + shape)) else shape + ones
            )
            if tensor.shape != full_shape:
                tensor.shape = full_shape
            self._input_buffers[name] = shape, tensor.data.reshape(shape)
        return self._input_buffers[name][1]


class SplitRequest(InferRequest):
    """A request whose masks and RoPE angles come from a host subgraph, which runs on the CPU in f32."""

    def __init__(self, compiled_model: ov.CompiledModel, host_model: ov.Model | None) -> None:
        super().__init__(compiled_model)
        self._host_outputs = [port.any_name for port in host_model.outputs] if host_model else []
        if host_model and self._host_outputs:
            self._host_request = InferRequest(compile_host_model(host_model))

    def run_inference(self, inputs: Mapping[str, ArrayLike]) -> None:
        if self._host_outputs:
            self._host_request.run_inference(inputs)
            inputs = {**inputs, **{name: self._host_request[name] for name in self._host_outputs}}
        super().run_inference(inputs)


def compile_host_model(host_model: ov.Model) -> ov.CompiledModel:
    return Compiler(Device.for_inference("CPU", "exact", threads=1)).compile_model(host_model, UNPINNED)
