"""Finds OpenVINO devices, and allocates memory on them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
import openvino as ov

from op_table.errors import DeviceError, InputError
from op_table.ggml.blocks import Array
from op_table.target import Target
from ov_frontend.runtime.backend.npu_properties import get_npu_properties

log = logging.getLogger(__name__)

_DEVICE_TYPES = ("CPU", "GPU", "NPU")
_UNLISTED_CPU_PROPERTIES = {"SNIPPETS_MODE", "KEY_CACHE_QUANT_MODE"}  # the plugin accepts them, but does not list them
_REQUIREMENTS = {
    "GPU": "it needs an Intel GPU with its OpenCL driver, and on Linux a user in the render group",
    "NPU": "it needs a Core Ultra with Intel's NPU driver, and on Linux a user who may open /dev/accel/accel0",
}


@cache
def get_core() -> ov.Core:
    return ov.Core()


def list_devices() -> dict[str, str]:
    """Return the full name of each device, by its OpenVINO name."""
    core = get_core()
    return {name: core.get_property(name, "FULL_DEVICE_NAME").strip() for name in core.available_devices}


@dataclass(frozen=True)
class Device:
    """An OpenVINO device, with the user's options for it."""

    name: str
    target: Target
    threads: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    static: bool = False  # whether every compiled model has static shapes
    kernels: str = "auto"  # or "openvino", for standard operations only
    cache_type: str = "f16"  # or "q8_0" or "q4_0"; "f16" selects the float type of `target.cache_type`

    @classmethod
    def for_inference(
        cls,
        name: str,
        precision: str,
        threads: int | None = None,
        config: Mapping[str, Any] | None = None,
        static: bool = False,
        kernels: str = "auto",
        cache_type: str = "f16",
    ) -> Self:
        """Return the device of this machine that `name` selects, or raise DeviceError."""
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise InputError(f"threads must be a positive integer, not {threads!r}")
        if kernels not in ("auto", "openvino"):
            raise InputError(f"kernels must be 'auto' or 'openvino', not {kernels!r}")
        if cache_type not in ("f16", "q8_0", "q4_0"):
            raise InputError(f"cache_type must be 'f16', 'q8_0' or 'q4_0', not {cache_type!r}")
        device = cls.for_export(_resolve_device_name(name), precision, static)
        if device.target.exact and device.device_type == "NPU":
            raise DeviceError("an NPU computes in f16; static=True runs its models on the CPU, with precision='exact'")
        return replace(device, threads=threads, config=dict(config or {}), kernels=kernels, cache_type=cache_type)

    @classmethod
    def for_export(cls, name: str, precision: str, static: bool = False) -> Self:
        """Return a device to convert for. This machine need not have it."""
        name = str(name).upper()
        if _get_device_type(name) not in _DEVICE_TYPES:
            raise DeviceError(f"there is no device type {name!r}, only {', '.join(_DEVICE_TYPES)}")
        static = static or _get_device_type(name) == "NPU"
        create_target = Target.for_npu if static else Target.for_cpu if name == "CPU" else Target.for_accelerator
        return cls(name, create_target(precision), static=static)

    @property
    def device_type(self) -> str:
        return _get_device_type(self.name)

    @property
    def takes_weights_as_inputs(self) -> bool:
        """False for the CPU plugin, which keeps a weight packed only if it is a constant."""
        return self.static and self.device_type != "CPU"

    def resolve_properties(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `defaults` that this device supports, overridden by the user's `threads` and `config`."""
        if self.threads:
            defaults = {**defaults, "INFERENCE_NUM_THREADS": self.threads}
        if self.device_type == "NPU":
            defaults = {**defaults, **_query_npu_properties(self.name)}
        supported = _list_writable_properties(self.name)
        # A key that no device lists is still sent, since plugins do not list every key that they accept.
        ignored = {key for key in self.config if key not in supported and self._is_other_device_property(key)}
        if ignored:
            log.warning("%s does not have the properties %s, so they are ignored", self.name, ", ".join(ignored))
        overrides = {key: value for key, value in self.config.items() if key not in ignored}
        return {key: value for key, value in defaults.items() if key in supported} | overrides

    def allocate_tensor(self, element_type: ov.Type, shape: Sequence[int]) -> ov.Tensor:
        """Return uninitialized memory that both Python and the device access without a copy."""
        if self.device_type == "CPU":
            return ov.Tensor(element_type, ov.Shape(shape))
        with self.translate_errors("allocate memory for"):
            return get_core().get_default_context(self.name).create_host_tensor(element_type, ov.Shape(shape))

    def allocate_zeros(self, element_type: ov.Type, shape: Sequence[int]) -> Array:
        if self.device_type == "CPU":
            return np.zeros(shape, element_type.to_dtype())  # pages take memory only when they are written
        array = self.allocate_tensor(element_type, shape).data
        array[...] = 0
        return array

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Raise OpenVINO's RuntimeError as a one-line DeviceError. `action` is a verb, such as "compile"."""
        try:
            yield
        except RuntimeError as error:
            lines = [line for line in str(error).splitlines() if line.strip() and "Exception from" not in line]
            raise DeviceError(f"{self.name} could not {action} the model: {' '.join(lines)}") from error

    def _is_other_device_property(self, key: str) -> bool:
        other_types = tuple(device_type for device_type in _DEVICE_TYPES if device_type != self.device_type)
        return str(key).startswith(other_types) or key in _list_writable_properties("CPU")


def _get_device_type(name: str) -> str:
    return name.partition(".")[0]


def _list_writable_properties(name: str) -> set[str]:
    keys = {key for key, access in get_core().get_property(name, "SUPPORTED_PROPERTIES").items() if access != "RO"}
    return keys | _UNLISTED_CPU_PROPERTIES if name == "CPU" else keys


def _query_npu_properties(name: str) -> dict[str, str]:
    core = get_core()
    supported = core.get_property(name, "SUPPORTED_PROPERTIES")
    keys = ("DEVICE_ARCHITECTURE", "NPU_MAX_TILES")
    return get_npu_properties(*(core.get_property(name, key) if key in supported else None for key in keys))


def _resolve_device_name(requested: str) -> str:
    """AUTO is resolved here and not by OpenVINO, because each device type needs differently converted models."""
    if not isinstance(requested, str):
        raise InputError(f"a device is a name such as 'CPU', not {requested!r}")
    name = requested.upper().replace(" ", "")
    if name == "CPU":  # listing the devices would load every plugin
        return name
    available = list_devices()
    candidates = name.removeprefix("AUTO:").split(",") if name.startswith("AUTO:") else [name]
    if name == "AUTO":  # OpenVINO numbers an integrated GPU first, and also lists other vendors' GPUs
        gpus = [gpu for gpu in reversed(available) if _get_device_type(gpu) == "GPU" and "Intel" in available[gpu]]
        candidates = [*gpus, "CPU"]
    for candidate in candidates:
        if any(candidate in (device, _get_device_type(device), f"{device}.0") for device in available):
            log.info("the device %s is %s", requested, candidate)
            return "CPU" if _get_device_type(candidate) == "CPU" else candidate
    device_type = _get_device_type(candidates[0])
    cause = _REQUIREMENTS.get(device_type, "the names are CPU, GPU, NPU and AUTO")
    if device_type in map(_get_device_type, available):
        cause = "devices of one type are numbered from 0"
    raise DeviceError(f"there is no device {requested!r}: {cause}; OpenVINO finds {', '.join(available)}")
