"""The CPU plugin's properties for each `cache_type`. Only its paged attention has a quantized KV cache."""

from typing import Any

from op_table.errors import InputError, UnsupportedError
from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from ov_frontend.runtime.backend.device import Device

_ELEMENT_TYPES = {"q8_0": "u8", "q4_0": "u4"}
_TYPE_PROPERTIES = ("KV_CACHE_PRECISION", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
_KEY_GROUP_SIZE = 32
_AVX2_LANES = 8


def require_float_cache(device: Device, reason: str) -> None:
    """Raise UnsupportedError if the user selected a quantized cache. `reason` says why there can be none."""
    if device.cache_type in _ELEMENT_TYPES:
        raise UnsupportedError(f"cache_type={device.cache_type!r} is not supported: {reason}")


def check_cache_options(device: Device) -> None:
    """Reject a quantized cache if the device or another option excludes it, whatever the model."""
    if device.device_type != "CPU":
        require_float_cache(device, f"only the CPU has a quantized KV cache, and the device is {device.name}")
    if device.static:
        require_float_cache(device, "static shapes have no quantized KV cache")
    if device.cache_type in _ELEMENT_TYPES and (keys := [key for key in _TYPE_PROPERTIES if key in device.config]):
        raise InputError(f"cache_type={device.cache_type!r} conflicts with {keys[0]} in config; set only one of them")


def check_cache_shapes(device: Device, graph: Graph, model_name: str) -> None:
    head_sizes = _read_head_sizes(graph, 1) | _read_head_sizes(graph, 2)
    if not head_sizes:
        require_float_cache(device, f"{model_name} has no attention layer, and so no KV cache")
    if device.cache_type == "q4_0" and any(size % 2 for size in head_sizes):
        require_float_cache(device, f"it needs even head sizes, and {model_name} has {sorted(head_sizes)}")


def select_cache_properties(device: Device, graph: Graph) -> dict[str, Any]:
    """A group size of 0 is the entire head."""
    if not (element_type := _ELEMENT_TYPES.get(device.cache_type)):
        return {}
    key_sizes = _read_head_sizes(graph, 1)
    # By token, a key never changes once it is written. But outlier channels then give 4-bit keys ten times the KL
    # divergence, and the plugin's AVX2 kernels misread 4-bit keys in groups and 8-bit keys that do not fill a vector.
    is_by_token = element_type == "u8" and not any(size % _AVX2_LANES for size in key_sizes)
    has_groups = is_by_token and not any(size % _KEY_GROUP_SIZE for size in key_sizes)
    return {
        "KEY_CACHE_PRECISION": element_type,
        "KEY_CACHE_QUANT_MODE": "BY_TOKEN" if is_by_token else "BY_CHANNEL",
        "KEY_CACHE_GROUP_SIZE": _KEY_GROUP_SIZE if has_groups else 0,
        "VALUE_CACHE_PRECISION": element_type,
        "VALUE_CACHE_GROUP_SIZE": 0,
    }


def _read_head_sizes(graph: Graph, source_index: int) -> set[int]:
    """`source_index` is 1 for the keys, and 2 for the values."""
    sources = (node.src[source_index] for node in graph.nodes if node.op == "FLASH_ATTN_EXT")
    return {to_int(source.ne[0]) for source in sources if source}
