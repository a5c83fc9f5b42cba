"""The base class of loaded models."""

from collections.abc import Callable
from typing import Any, Self

import psutil

from op_table.display import Displayed
from ov_frontend.model_file import ModelFile
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.resource import Resource


class Model(Displayed):
    """Everything large is in a `Resource`, which the model owns and closes."""

    def __init__(self, model_file: ModelFile, device: Device) -> None:
        self.path = model_file.path
        self.device = device.name
        self.device_config = device
        self.is_closed = False
        self._resources: list[Resource[Any]] = []
        self._model_file = self._add_resource(lambda: model_file)

    @property
    def model_file(self) -> ModelFile:
        return self._model_file.get_value()

    def close(self) -> None:
        """Free the model's memory, after any running step has ended. Any later use raises InputError."""
        self.is_closed = True
        for resource in self._resources:
            resource.close()
        psutil.heap_trim()  # otherwise the allocator keeps much of the freed memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_resource[T](self, create_value: Callable[[], T], *, is_lazy: bool = False) -> Resource[T]:
        """`create_value` must not refer to the model: a reference cycle would delay freeing a dropped model."""
        resource = Resource(create_value)
        self._resources.append(resource)
        if not is_lazy:
            resource.get_value()
        return resource
