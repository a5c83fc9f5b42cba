"""The C structs that this package reads or writes. `layout` checks a library against them before any is used."""

import ctypes
from ctypes import c_bool, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

OUTPUT_FLAG = 2
COMPUTE_FLAG = 16
INPUT_FLAG = 1
WEIGHTS_USAGE = 1
COMPUTE_USAGE = 2
CPU_DEVICE = 0
GPU_DEVICE = 1
BACKEND_API_VERSION = 3


def _define_struct(name: str, *groups: tuple[Any, str]) -> Any:
    """Return a ctypes.Structure subclass. Each group is (type, space-separated names of consecutive fields)."""
    fields = [(field, type_) for type_, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


# A library may return a larger struct than the one declared here. The padding prevents a buffer overflow.
_PADDING = (c_char * 512, "padding")

GgmlTensor = _define_struct(
    "GgmlTensor",
    (c_int, "type"),
    (c_void_p, "buffer"),
    (c_int64 * 4, "ne"),
    (c_size_t * 4, "nb"),
    (c_int, "op"),
    (c_int * 16, "op_params"),
    (c_int, "flags"),
    (c_void_p * 10, "src"),
    (c_void_p, "view_src"),
    (c_size_t, "view_offs"),
    (c_void_p, "data"),
    (c_char * 64, "name"),
)
GgmlGraph = _define_struct(
    "GgmlGraph",
    (c_int, "size n_nodes n_leafs"),
    (c_void_p, "nodes"),
    (c_void_p * 8, "remaining_fields"),
    (c_uint64, "uid"),
)
GgmlInitParams = _define_struct(
    "GgmlInitParams", (c_size_t, "mem_size"), (c_void_p, "mem_buffer"), (c_bool, "no_alloc")
)

GgmlBufferType = _define_struct(
    "GgmlBufferType",
    (c_void_p, "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size get_alloc_size get_alloc_size_n"),
    (c_void_p, "is_host device context"),
)
GgmlBuffer = _define_struct(
    "GgmlBuffer",
    (c_void_p, "free_buffer"),
    (c_void_p * 8, "access"),
    (c_void_p, "clear"),
    (c_void_p * 4, "remaining_fields"),
    (c_void_p, "buft context"),
    (c_size_t, "size"),
)
GgmlBackend = _define_struct(
    "GgmlBackend",
    (c_void_p, "guid get_name free"),
    (c_void_p * 10, "transfers_and_plans"),
    (c_void_p, "graph_compute"),
    (c_void_p * 3, "remaining_fields"),
    (c_void_p, "device context"),
)
GgmlDevice = _define_struct(
    "GgmlDevice",
    (c_void_p, "get_name get_description get_memory get_type get_props init_backend get_buffer_type"),
    (c_void_p, "get_host_buffer_type buffer_from_host_ptr supports_op supports_buft"),
    (c_void_p * 4, "remaining_fields"),
    (c_void_p, "reg context"),
)
GgmlDeviceProperties = _define_struct(
    "GgmlDeviceProperties",
    (c_void_p, "name description"),
    (c_size_t, "memory_free memory_total"),
    (c_int, "type"),
    (c_char_p, "device_id"),
    (c_bool, "is_async host_buffer buffer_from_host_ptr events mmap_support"),
    _PADDING,
)
GgmlRegistry = _define_struct(
    "GgmlRegistry", (c_int, "api_version"), (c_void_p, "get_name get_device_count get_device get_proc_address context")
)

LlamaCppModelParams = _define_struct(
    "LlamaCppModelParams",
    (c_void_p, "devices tensor_buft_overrides"),
    (c_int, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
    (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
    (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    _PADDING,
)
LlamaCppContextParams = _define_struct(
    "LlamaCppContextParams",
    (c_int, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq n_threads n_threads_batch"),
    (c_int, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
    (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
    (c_int, "yarn_orig_ctx"),
    (c_void_p, "cb_eval cb_eval_user_data"),
    (c_int, "type_k type_v"),
    (c_size_t, "moe_cache_size"),
    (c_float, "moe_cache_cpu_share"),
    (c_void_p, "abort_callback abort_callback_data"),
    (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
    _PADDING,
)
LlamaCppBatch = _define_struct(
    "LlamaCppBatch", (c_int, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"), _PADDING
)
