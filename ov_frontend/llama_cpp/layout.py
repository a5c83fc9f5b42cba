"""Checks that a library's struct layouts match `structs`, by comparing fields with the results of its functions.

No pointer read from a struct is dereferenced, so the checks are safe with a library of any version.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from op_table.ggml.types import F16
from ov_frontend.llama_cpp import structs

_MODEL_DEFAULTS = {"n_gpu_layers": -1, "split_mode": 1, "load_mode": -1, "lazy_mode": 1, "main_gpu": 0}
_MODEL_DEFAULTS |= {"vocab_only": False, "check_tensors": False, "use_extra_bufts": True, "no_host": False}
_CONTEXT_DEFAULTS = {"n_ctx": 512, "n_batch": 2048, "n_ubatch": 512, "n_seq_max": 1, "n_outputs_max_per_seq": 1}
_CONTEXT_DEFAULTS |= {"ctx_type": 0, "rope_scaling_type": -1, "flash_attn_type": -1, "rope_freq_base": 0}
_CONTEXT_DEFAULTS |= {"yarn_beta_slow": -1, "yarn_orig_ctx": 0, "type_k": F16.id, "type_v": F16.id}
_CONTEXT_DEFAULTS |= {"embeddings": False, "offload_kqv": True, "swa_full": True, "kv_unified": False}


@contextmanager
def open_scratch_context(ggml: Any) -> Iterator[int]:
    """Yield a temporary ggml context with enough memory for a small graph."""
    context = ggml.ggml_init(structs.GgmlInitParams(1 << 16, None, False))
    try:
        yield context
    finally:
        ggml.ggml_free(context)


def find_mismatched_ggml_struct(ggml: Any) -> str | None:
    """Return the name of a mismatched struct among those needed to read a graph, or None."""
    with open_scratch_context(ggml) as context:
        matrix = ggml.ggml_new_tensor_2d(context, F16.id, 6, 5)
        view = ggml.ggml_set_name(ggml.ggml_view_1d(context, matrix, 3, 14), b"probe")
        ggml.ggml_set_output(view)
        ggml.ggml_build_forward_expand(ggml.ggml_new_graph_custom(context, 8, False), view)
        expected_fields = {"type": F16.id, "view_src": matrix, "view_offs": 14, "data": ggml.ggml_get_data(view)}
        expected_fields |= {"name": b"probe", "flags": structs.OUTPUT_FLAG | structs.COMPUTE_FLAG}
        struct = structs.GgmlTensor.from_address(view)
        arrays = struct.ne[:], struct.nb[:], struct.src[0], struct.op_params[0]
        return (
            None
            if _has_field_values(struct, expected_fields) and arrays == ([3, 1, 1, 1], [2, 6, 6, 6], matrix, 14)
            else "ggml_tensor"
        )


def find_mismatched_llama_struct(llama: Any) -> str | None:
    """Return the name of a mismatched struct among those needed to implement a backend and load a model, or None."""
    device = llama.ggml_backend_dev_by_type(structs.CPU_DEVICE)
    for name, matches_layout in _LAYOUT_CHECKS.items():
        if not matches_layout(llama, device):
            return name
    return None


def _matches_registry_layout(llama: Any, device: int) -> bool:
    version = structs.GgmlRegistry.from_address(llama.ggml_backend_dev_backend_reg(device)).api_version
    return bool(version == structs.BACKEND_API_VERSION)


def _matches_device_layout(llama: Any, device: int) -> bool:
    llama.ggml_backend_dev_get_props(device, ctypes.byref(properties := structs.GgmlDeviceProperties()))
    capabilities = {"is_async": False, "host_buffer": False, "buffer_from_host_ptr": True, "mmap_support": True}
    registry = llama.ggml_backend_dev_backend_reg(device)
    return _has_field_values(properties, capabilities) and _has_field_values(
        structs.GgmlDevice.from_address(device), {"reg": registry}
    )


def _matches_backend_layout(llama: Any, device: int) -> bool:
    backend = llama.ggml_backend_dev_init(device, None)
    struct = structs.GgmlBackend.from_address(backend)
    matches = struct.device == device and bool(struct.graph_compute) and not any(struct.remaining_fields)
    llama.ggml_backend_free(backend)
    return matches


def _matches_buffer_layout(llama: Any, device: int) -> bool:
    buffer_type = llama.ggml_backend_dev_buffer_type(device)
    buffer_type_struct = structs.GgmlBufferType.from_address(buffer_type)
    non_null_fields = {name for name, _ in buffer_type_struct._fields_ if getattr(buffer_type_struct, name)} - {
        "device"
    }
    buffer = llama.ggml_backend_buft_alloc_buffer(buffer_type, 192)
    struct = structs.GgmlBuffer.from_address(buffer)
    matches = (
        _has_field_values(struct, {"buft": buffer_type, "size": 192})
        and bool(struct.clear)
        and not any(struct.remaining_fields)
    )
    llama.ggml_backend_buffer_free(buffer)
    return matches and non_null_fields == {"get_name", "alloc_buffer", "get_alignment", "is_host"}


def _matches_graph_layout(llama: Any, _: int) -> bool:
    with open_scratch_context(llama) as context:  # the node array directly follows the struct
        graph = llama.ggml_new_graph_custom(context, 8, False)
        return bool(llama.ggml_graph_nodes(graph) == graph + ctypes.sizeof(structs.GgmlGraph))


def _matches_batch_layout(llama: Any, device: int) -> bool:
    return _has_field_values(llama.llama_batch_get_one(device, 3), {"n_tokens": 3, "token": device, "logits": None})


def _has_field_values(struct: Any, expected_fields: dict[str, Any]) -> bool:
    return all(getattr(struct, name) == value for name, value in expected_fields.items())


_LAYOUT_CHECKS: dict[str, Callable[[Any, int], bool]] = {
    "ggml_backend_reg": _matches_registry_layout,
    "ggml_backend_device": _matches_device_layout,
    "ggml_backend": _matches_backend_layout,
    "ggml_backend_buffer": _matches_buffer_layout,
    "ggml_cgraph": _matches_graph_layout,
    "llama_batch": _matches_batch_layout,
    "llama_model_params": lambda llama, _: _has_field_values(llama.llama_model_default_params(), _MODEL_DEFAULTS),
    "llama_context_params": lambda llama, _: _has_field_values(llama.llama_context_default_params(), _CONTEXT_DEFAULTS),
}
