"""Formats values as text for reports, drawings and plots."""

from op_table.ggml import Tensor
from ov_frontend.printable import escape_control_characters
from ov_frontend.runtime.backend.device import Device

_MAX_TEXT_LENGTH = 600
_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def format_value(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return escape_control_characters(truncate_text(str(value), _MAX_TEXT_LENGTH))


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def format_bytes(n_bytes: float) -> str:
    unit_bytes, unit_name = next((unit for unit in _BYTE_UNITS if n_bytes >= unit[0]), (1, "bytes"))
    return f"{format_value(n_bytes / unit_bytes)} {unit_name}"


def format_tensor_type(tensor: Tensor) -> str:
    """Return the element type and `ne`, without trailing dimensions of size 1, such as `f32[64, 8]`."""
    sizes = list(tensor.ne)
    while len(sizes) > 1 and sizes[-1] == 1:
        sizes.pop()
    return f"{tensor.type}{sizes}"


def format_device(device: Device) -> str:
    return f"{device.name}, {device.target.precision}" + ", static" * device.static
