"""Formats a comparison as a bug report, with the details needed to reproduce it and no identifying data."""

import platform
import re
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import openvino as ov
import psutil

from ov_frontend.explore.comparison import Comparison
from ov_frontend.explore.formatting import format_bytes
from ov_frontend.explore.model_info import ModelInfo
from ov_frontend.explore.opencl import query_driver_version
from ov_frontend.explore.report import Report
from ov_frontend.runtime.backend.device import Device, get_core
from ov_frontend.runtime.backend.precision import merge_properties

# UUID and LUID are excluded, since they identify the device.
_PROPERTY_LABELS = {
    "FULL_DEVICE_NAME": "device",
    "DEVICE_ARCHITECTURE": "architecture",
    "OPTIMIZATION_CAPABILITIES": "capabilities",
    "INFERENCE_PRECISION_HINT": "default type",
    "GPU_EXECUTION_UNITS_COUNT": "execution units",
    "GPU_UARCH_VERSION": "GPU version",
    "NPU_DRIVER_VERSION": "driver",
    "NPU_COMPILER_VERSION": "compiler",
}
_PATH_PATTERN = re.compile(r"(?<![\w.])(?:[A-Za-z]:[\\/]|~?/(?=[^\s/]+/)|\\\\)[^\s'\"]+")


def format_bug_report(comparison: Comparison, info: ModelInfo, model_path: Path | None = None) -> str:
    """Return the report's text. `model_path` is redacted from any error message that quotes it."""
    failures = [_redact_paths(failure, model_path) for failure in comparison.failures]
    weights = ", ".join(f"{format_bytes(row[3])} of {row[0]}" for row in info.types.rows)
    reports = [
        replace(comparison, failures=failures).build_report(),
        Report("MODEL", info.get_architecture_fields() | {"weights": weights}),
        Report("DEVICE", _query_device_fields(comparison.device)),
        Report("SYSTEM", _query_system_fields()),
    ]
    return "\n\n".join(map(repr, reports))


def _query_device_fields(device: Device) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key in (key for key in _PROPERTY_LABELS if key in get_core().get_property(device.name, "SUPPORTED_PROPERTIES")):
        with suppress(RuntimeError):  # a faulty driver can fail the query
            fields[_PROPERTY_LABELS[key]] = _format_property(get_core().get_property(device.name, key))
    if device.device_type == "GPU":
        fields["driver"] = (
            query_driver_version(str(fields.get("device"))) or "unknown; please add the version that clinfo shows"
        )
    settings = ", ".join(f"{key}={_format_property(value)}" for key, value in merge_properties(device, {}).items())
    return fields | {"settings": _redact_paths(settings)}


def _query_system_fields() -> dict[str, object]:
    return {
        "ov-frontend": version("ov-frontend"),
        "OpenVINO": ov.get_version(),
        "Python": f"{platform.python_version()}, NumPy {version('numpy')}",
        "OS": platform.platform(),
        "CPU": _format_property(get_core().get_property("CPU", "FULL_DEVICE_NAME")),
        "memory": format_bytes(psutil.virtual_memory().total),
    }


def _format_property(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_property, value))
    return value.get_type_name() if isinstance(value, ov.Type) else str(value).strip()


def _redact_paths(text: str, model_path: Path | None = None) -> str:
    for path in (model_path, model_path and model_path.name, Path.home()):
        if path and len(str(path)) > 1:
            text = text.replace(str(path), "<path>")
    return re.sub(r"<path>[^\s'\",]*", "<path>", _PATH_PATTERN.sub("<path>", text))
