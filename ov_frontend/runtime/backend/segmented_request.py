"""Compiles the segments of a step's plan, and runs them as one request."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from ov_frontend.formats.reading import release_pages_periodically
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device_weights import DeviceWeights
from ov_frontend.runtime.backend.infer_request import InferRequest, compile_host_model
from ov_frontend.runtime.backend.precision import Properties
from ov_frontend.translate.segments import Call, Segmenter
from ov_frontend.translate.step_plan import StepPlan
from ov_frontend.translate.weight_inputs import WEIGHT_PREFIX, embed_weights

type _Allocator = Callable[[str, str, tuple[int, ...]], ov.Tensor]  # from a name, an element type and a shape


class _CompiledCall(NamedTuple):
    model: ov.CompiledModel
    inputs: Sequence[str]
    outputs: Sequence[str]


class _Port(NamedTuple):
    set_tensor: Callable[[int, ov.Tensor], None]
    port_index: int
    description: ov.ConstOutput


class SegmentedRequest(InferRequest):
    """Binds all the ports with one name to one tensor, so that nothing is copied between calls.

    Each call has its own OpenVINO request, because rebinding a port is slow on an NPU. `compiled_model` and
    `ov_request` are those of the first call on the device.
    """

    def __init__(self, host_calls: list[_CompiledCall], calls: list[_CompiledCall], allocate: _Allocator) -> None:
        super().__init__(calls[0].model)
        self._allocate_tensor = allocate
        self._calls = [*host_calls, *calls]
        self._ov_requests = [
            self.ov_request if call is calls[0] else call.model.create_infer_request() for call in self._calls
        ]
        self.input_names = {name for call in self._calls for name in call.inputs}
        self._ports: dict[str, list[_Port]] = defaultdict(list)
        for call, request in zip(self._calls, self._ov_requests, strict=True):
            for index, name in enumerate(call.inputs):
                self._ports[name].append(_Port(request.set_input_tensor, index, call.model.input(index)))
            for index, name in enumerate(call.outputs):
                self._ports[name].append(_Port(request.set_output_tensor, index, call.model.output(index)))

    def get_tensor(self, port: str) -> ov.Tensor:
        if port not in self._bound_tensors:
            description = self._ports[port][0].description
            element_type = description.element_type.get_type_name()
            self.bind_tensor(port, self._allocate_tensor(port, element_type, tuple(description.shape)))
        return self._bound_tensors[port]

    def bind_tensor(self, port: str, tensor: ov.Tensor) -> None:
        if self._bound_tensors.get(port) is not tensor:
            self._bound_tensors.pop(port, None)  # so that an interrupted binding is repeated
            for set_tensor, index, _ in self._ports[port]:
                set_tensor(index, tensor)
            self._bound_tensors[port] = tensor

    def run_inference(self, inputs: Mapping[str, ArrayLike]) -> None:
        for name in inputs.keys() & self.input_names:
            self[name].reshape(-1)[:] = np.ravel(inputs[name])
        if not self._has_run:  # the caller has bound the caches by now, so they are not allocated twice
            for name in self._ports:
                self.get_tensor(name)
            self._has_run = True
        for request in self._ov_requests:
            request.infer(share_outputs=True)


class SegmentCompiler:
    """The requests that it creates share compiled segments, weights and buffers, so only one may run at a time.

    Where weights must be constants, a segment is compiled once for each set of weights, and each compilation copies
    them. The attention over `resized_caches`, whose length differs between plans, then runs as a separate call.
    """

    def __init__(
        self,
        compiler: Compiler,
        get_weight: Callable[[str], ov.Tensor],
        properties: Properties,
        resized_caches: Collection[str],
    ) -> None:
        device = compiler.device
        self._compiler = compiler
        self._get_weight = get_weight
        self._properties = properties
        self._isolated_caches = () if device.takes_weights_as_inputs else resized_caches
        self._isolate_attention = cache(Segmenter().isolate_attention)
        self._device_weights = DeviceWeights(compiler)
        self._compiled_models = weakref.WeakValueDictionary[Hashable, ov.CompiledModel]()
        self._allocate_tensor: _Allocator = cache(
            lambda _, element_type, shape: device.allocate_tensor(getattr(ov.Type, element_type), shape)
        )

    def create_request(self, plan: StepPlan) -> SegmentedRequest:
        host = plan.host_call
        host_calls = [_CompiledCall(compile_host_model(host.segment.model), host.inputs, host.outputs)] if host else []
        calls = [
            self._compile_call(call)
            for index, layer in enumerate(plan.calls)
            for call in self._split_call(layer, index)
        ]
        with self._compiler.device.translate_errors("load"), release_pages_periodically():
            request = SegmentedRequest(host_calls, calls, self._allocate_tensor)
            for name in request.input_names:
                if name.startswith(WEIGHT_PREFIX):
                    request.bind_tensor(name, self._device_weights.copy_weight(name, self._get_weight(name)))
        return request

    def _split_call(self, call: Call, call_index: int) -> list[Call]:
        cache_indices = frozenset(index for index, name in enumerate(call.inputs) if name in self._isolated_caches)
        if not cache_indices:
            return [call]
        model = call.segment.model
        names = dict(
            zip((port.any_name for port in (*model.inputs, *model.outputs)), call.inputs + call.outputs, strict=True)
        )

        def rename_ports(ports: list[str]) -> list[str]:
            return [names.get(port, f"{port}@{call_index}") for port in ports]

        parts = self._isolate_attention(call.segment, frozenset(_find_weights(call)), cache_indices)
        return [Call(part.segment, rename_ports(part.inputs), rename_ports(part.outputs)) for part in parts]

    def _compile_call(self, call: Call) -> _CompiledCall:
        embedded = {} if self._compiler.device.takes_weights_as_inputs else _find_weights(call)
        key = call.segment, tuple(embedded.items())
        if (model := self._compiled_models.get(key)) is None:
            weights = {index: self._get_weight(name) for index, name in embedded.items()}
            source = embed_weights(call.segment.model, weights)
            model = self._compiled_models[key] = self._compiler.compile_model(source, self._properties)
        inputs = [name for index, name in enumerate(call.inputs) if index not in embedded]
        return _CompiledCall(model, inputs, call.outputs)


def _find_weights(call: Call) -> dict[int, str]:
    return {index: name for index, name in enumerate(call.inputs) if name.startswith(WEIGHT_PREFIX)}
