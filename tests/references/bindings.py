"""ctypes bindings for the reference implementations."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import numpy as np

from ov_frontend.llama_cpp import library, structs


class EmbeddingRows(ctypes.Structure):
    """llama.h's `llama_embd`."""

    _fields_ = (("data", c_void_p), ("n_rows", c_size_t), ("n_embd", c_size_t))


def bind_functions(directory, library_names, signatures):
    """Return a namespace of C functions. `signatures` maps each name to (result type, *argument types)."""
    libraries = [ctypes.CDLL(str(find_shared_library(directory, name))) for name in library_names]
    functions = SimpleNamespace()
    for name, (result_type, *argument_types) in signatures.items():
        prototype = ctypes.CFUNCTYPE(result_type, *argument_types)
        exporters = [candidate for candidate in libraries if hasattr(candidate, name)]
        if not exporters:
            raise LookupError(f"no library in {directory} exports {name}")
        setattr(functions, name, prototype((name, exporters[0])))
    return functions


def find_shared_library(directory, name):
    for pattern in (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll"):
        if paths := sorted(directory.rglob(pattern)):
            return paths[0]
    raise FileNotFoundError(f"{directory} has no shared library named {name}")


def copy_floats(address, count):
    assert address, "the reference implementation returned a null pointer"
    return np.frombuffer(ctypes.string_at(address, 4 * count), "f4").copy()


@cache
def load_llama_cpp(directory):
    """Return the functions of the llama.cpp build in `directory`, after checking its struct layouts."""
    library.open_llama(directory)
    pointer = c_void_p
    signatures = {
        "ggml_init": (pointer, structs.GgmlInitParams),
        "ggml_free": (None, pointer),
        "ggml_new_tensor_4d": (pointer, pointer, c_int, *[c_int64] * 4),
        "ggml_view_1d": (pointer, pointer, pointer, c_int64, c_size_t),
        "ggml_reglu": (pointer, pointer, pointer),
        "ggml_op_name": (c_char_p, c_int),
        "ggml_op_desc": (c_char_p, pointer),
        "ggml_type_name": (c_char_p, c_int),
        "ggml_new_graph_custom": (pointer, pointer, c_size_t, c_bool),
        "ggml_graph_add_node": (None, pointer, pointer),
        "ggml_backend_dev_by_type": (pointer, c_int),
        "ggml_backend_dev_init": (pointer, pointer, c_char_p),
        "ggml_backend_dev_backend_reg": (pointer, pointer),
        "ggml_backend_reg_get_proc_address": (pointer, pointer, c_char_p),
        "ggml_backend_graph_compute": (c_int, pointer, pointer),
        "ggml_backend_free": (None, pointer),
        "llama_model_default_params": (structs.LlamaCppModelParams,),
        "llama_model_load_from_file": (pointer, c_char_p, structs.LlamaCppModelParams),
        "llama_model_free": (None, pointer),
        "llama_model_get_vocab": (pointer, pointer),
        "llama_model_has_encoder": (c_bool, pointer),
        "llama_model_decoder_start_token": (c_int, pointer),
        "llama_model_n_embd_out": (c_int, pointer),
        "llama_model_n_cls_out": (c_int, pointer),
        "llama_vocab_n_tokens": (c_int, pointer),
        "llama_vocab_is_eog": (c_bool, pointer, c_int),
        "llama_tokenize": (c_int, pointer, c_char_p, c_int, pointer, c_int, c_bool, c_bool),
        "llama_context_default_params": (structs.LlamaCppContextParams,),
        "llama_init_from_model": (pointer, pointer, structs.LlamaCppContextParams),
        "llama_free": (None, pointer),
        "llama_pooling_type": (c_int, pointer),
        "llama_batch_get_one": (structs.LlamaCppBatch, pointer, c_int),
        "llama_encode": (c_int, pointer, structs.LlamaCppBatch),
        "llama_decode": (c_int, pointer, structs.LlamaCppBatch),
        "llama_batch_ext_init": (pointer, pointer),
        "llama_batch_ext_free": (None, pointer),
        "llama_batch_ext_add_token": (c_int, pointer, c_int, c_int),
        "llama_batch_ext_set_embd_state": (c_bool, pointer, c_int, EmbeddingRows),
        "llama_batch_ext_set_output_logits": (c_bool, pointer, c_int, c_bool),
        "llama_batch_ext_set_pos": (c_bool, pointer, c_int, pointer),
        "llama_process": (c_int, pointer, c_int, pointer),
        "llama_set_embeddings_nextn": (None, pointer, c_bool, c_bool),
        "llama_get_embeddings_nextn": (pointer, pointer),
        "llama_get_logits": (pointer, pointer),
        "llama_get_embeddings_seq": (pointer, pointer, c_int),
    }
    return bind_functions(directory, ["ggml-base", "ggml", "llama"], signatures)
