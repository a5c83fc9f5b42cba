"""An OpenVINO frontend for ggml: convert and run GGUF models and ggml graphs."""

# OpenVINO and NumPy load on first use, so that the command prints its help without delay.
__lazy_modules__ = ["op_table.ggml", "ov_frontend.api", "ov_frontend.explore"]

import op_table.ggml as ggml
import ov_frontend.explore as explore
from op_table.errors import DeviceError, Error, FormatError, InputError, UnsupportedError
from ov_frontend.api import (
    EmbeddingModel,
    Graph,
    Reply,
    SpeechModel,
    TextModel,
    Transcript,
    convert,
    export,
    load,
    load_tokenizer,
    run,
)

__all__ = [
    "DeviceError",
    "EmbeddingModel",
    "Error",
    "FormatError",
    "Graph",
    "InputError",
    "Reply",
    "SpeechModel",
    "TextModel",
    "Transcript",
    "UnsupportedError",
    "convert",
    "explore",
    "export",
    "ggml",
    "load",
    "load_tokenizer",
    "run",
]
