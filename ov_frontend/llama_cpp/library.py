"""Finds and opens ggml's and llama.cpp's shared libraries."""

import ctypes
import importlib.util
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from op_table.errors import InputError, UnsupportedError
from ov_frontend.llama_cpp import layout, structs

DIRECTORY_VARIABLE = "OV_FRONTEND_LLAMA_CPP"
SUPPORTED_VERSION = "llama-cpp-python 0.3.38"
INSTALL_HINT = (
    f'install it with `pip install "ov-frontend[llama-cpp]"`, or set {DIRECTORY_VARIABLE} to its library directory'
)

_POINTER = c_void_p
# Each value is (result type, *argument types).
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_commit": (c_char_p,),
    "ggml_init": (_POINTER, structs.GgmlInitParams),
    "ggml_free": (None, _POINTER),
    "ggml_new_tensor_2d": (_POINTER, _POINTER, c_int, c_int64, c_int64),
    "ggml_view_1d": (_POINTER, _POINTER, _POINTER, c_int64, c_size_t),
    "ggml_set_name": (_POINTER, _POINTER, c_char_p),
    "ggml_set_output": (None, _POINTER),
    "ggml_get_data": (_POINTER, _POINTER),
    "ggml_op_desc": (c_char_p, _POINTER),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_new_graph_custom": (_POINTER, _POINTER, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, _POINTER, _POINTER),
    "ggml_graph_add_node": (None, _POINTER, _POINTER),
    "ggml_graph_clear": (None, _POINTER),
    "ggml_graph_nodes": (_POINTER, _POINTER),
    "ggml_graph_n_nodes": (c_int, _POINTER),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_by_type": (_POINTER, c_int),
    "ggml_backend_dev_backend_reg": (_POINTER, _POINTER),
    "ggml_backend_dev_get_props": (None, _POINTER, _POINTER),
    "ggml_backend_dev_buffer_type": (_POINTER, _POINTER),
    "ggml_backend_dev_init": (_POINTER, _POINTER, c_char_p),
    "ggml_backend_free": (None, _POINTER),
    "ggml_backend_graph_compute": (c_int, _POINTER, _POINTER),
    "ggml_backend_buft_alloc_buffer": (_POINTER, _POINTER, c_size_t),
    "ggml_backend_cpu_buffer_from_ptr": (_POINTER, _POINTER, c_size_t),
    "ggml_backend_buffer_get_usage": (c_int, _POINTER),
    "ggml_backend_buffer_is_host": (c_bool, _POINTER),
    "ggml_backend_buffer_free": (None, _POINTER),
    "llama_log_set": (None, _POINTER, _POINTER),
    "llama_model_default_params": (structs.LlamaCppModelParams,),
    "llama_model_load_from_file": (_POINTER, c_char_p, structs.LlamaCppModelParams),
    "llama_model_free": (None, _POINTER),
    "llama_model_get_vocab": (_POINTER, _POINTER),
    "llama_model_has_encoder": (c_bool, _POINTER),
    "llama_vocab_n_tokens": (c_int, _POINTER),
    "llama_adapter_lora_init": (_POINTER, _POINTER, c_char_p),
    "llama_set_adapters_lora": (c_int, _POINTER, _POINTER, c_size_t, _POINTER),
    "llama_context_default_params": (structs.LlamaCppContextParams,),
    "llama_init_from_model": (_POINTER, _POINTER, structs.LlamaCppContextParams),
    "llama_free": (None, _POINTER),
    "llama_get_memory": (_POINTER, _POINTER),
    "llama_memory_clear": (None, _POINTER, c_bool),
    "llama_memory_seq_rm": (c_bool, _POINTER, c_int, c_int, c_int),
    "llama_batch_get_one": (structs.LlamaCppBatch, _POINTER, c_int),
    "llama_decode": (c_int, _POINTER, structs.LlamaCppBatch),
    "llama_get_logits": (_POINTER, _POINTER),
}


class SharedLibraries:
    """The C functions of the shared libraries `names` in `directory`, as attributes."""

    def __init__(self, directory: Path, *names: str) -> None:
        self.directory = directory
        self._libraries = [_open_shared_library(directory, name) for name in names]

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        function = next((getattr(library, name) for library in self._libraries if hasattr(library, name)), None)
        if function is None:
            raise UnsupportedError(
                f"the libraries in {self.directory} do not export {name}; the supported version is {SUPPORTED_VERSION}"
            )
        function.restype, *argument_types = _SIGNATURES[name]
        function.argtypes = argument_types
        setattr(self, name, function)
        return function

    def __str__(self) -> str:
        return f"ggml {self.ggml_version().decode()} (commit {self.ggml_commit().decode()})"

    def reject_mismatched_struct(self, struct_name: str | None) -> None:
        if struct_name:
            raise UnsupportedError(
                f"the llama.cpp in {self.directory}, with {self}, has an unknown layout of {struct_name}; "
                f"the supported version is {SUPPORTED_VERSION}"
            )


def find_library_directory() -> Path | None:
    if configured_path := os.environ.get(DIRECTORY_VARIABLE):
        return Path(configured_path).expanduser().resolve()
    spec = importlib.util.find_spec("llama_cpp")  # importing it would load its libraries without the layout checks
    return Path(spec.origin).parent / "lib" if spec and spec.origin else None


def require_library_directory() -> Path:
    if directory := find_library_directory():
        return directory
    raise UnsupportedError(f"llama.cpp is required: {INSTALL_HINT}")


@cache
def open_ggml(directory: Path) -> SharedLibraries:
    """Open ggml-base, which is sufficient to read a graph, and check its struct layouts."""
    ggml = SharedLibraries(directory, "ggml-base")
    ggml.reject_mismatched_struct(layout.find_mismatched_ggml_struct(ggml))
    return ggml


@cache
def open_llama(directory: Path) -> SharedLibraries:
    open_ggml(directory)
    llama = SharedLibraries(directory, "ggml-base", "ggml", "llama")
    if not llama.ggml_backend_dev_by_type(structs.CPU_DEVICE):  # some builds load their backends dynamically
        llama.ggml_backend_load_all_from_path(os.fsencode(directory))
    if not llama.ggml_backend_dev_by_type(structs.CPU_DEVICE):
        raise UnsupportedError(f"the llama.cpp in {directory} has no CPU backend, which it requires to load a model")
    llama.reject_mismatched_struct(layout.find_mismatched_llama_struct(llama))
    return llama


def _open_shared_library(directory: Path, name: str) -> ctypes.CDLL:
    patterns = (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll", f"lib{name}.so.*")
    path = next((path for pattern in patterns for path in sorted(directory.glob(pattern))), None)
    if path is None:
        raise InputError(
            f"{directory} has no shared library named {name}; {DIRECTORY_VARIABLE} must be the directory of libllama"
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(f"cannot open {path}: {error}") from error
