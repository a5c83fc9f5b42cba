"""Runs a Whisper model on whisper.cpp's CPU backend."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_void_p

import numpy as np

from tests.references.bindings import bind_functions, copy_floats


class WhisperContextParams(ctypes.Structure):
    _fields_ = (("use_gpu", c_bool), ("flash_attn", c_bool), ("remaining_fields", ctypes.c_char * 510))


SIGNATURES = {
    "whisper_context_default_params": (WhisperContextParams,),
    "whisper_init_from_file_with_params": (c_void_p, c_char_p, WhisperContextParams),
    "whisper_free": (None, c_void_p),
    "whisper_n_vocab": (c_int, c_void_p),
    "whisper_set_mel": (c_int, c_void_p, c_void_p, c_int, c_int),
    "whisper_encode": (c_int, c_void_p, c_int, c_int),
    "whisper_decode": (c_int, c_void_p, c_void_p, c_int, c_int, c_int),
    "whisper_get_logits": (c_void_p, c_void_p),
}


def compute_logits(directory, model_path, mel, token_ids):
    """Return the decoder's logits at every position. `mel` has the shape [mel bands, frames]."""
    whisper = bind_functions(directory, ["whisper"], SIGNATURES)
    params = whisper.whisper_context_default_params()
    params.use_gpu = params.flash_attn = False
    context = whisper.whisper_init_from_file_with_params(os.fsencode(model_path), params)
    assert context, f"whisper.cpp cannot load {model_path}"
    try:
        mel = np.ascontiguousarray(mel, "f4")
        assert whisper.whisper_set_mel(context, mel.ctypes.data, *mel.shape[::-1]) == 0
        assert whisper.whisper_encode(context, 0, 1) == 0
        rows = []
        for position, token_id in enumerate(token_ids):
            assert whisper.whisper_decode(context, ctypes.byref(c_int(token_id)), 1, position, 1) == 0
            rows.append(copy_floats(whisper.whisper_get_logits(context), whisper.whisper_n_vocab(context)))
        return np.stack(rows)
    finally:
        whisper.whisper_free(context)
