"""Selects what `export` writes, from the type of the model and of the device."""

from pathlib import Path

import openvino as ov

from op_table.errors import InputError
from op_table.ggml.graph import Graph
from op_table.target import Target
from ov_frontend.exports.dynamic import convert_model
from ov_frontend.exports.npu_writer import write_npu_export
from ov_frontend.exports.pipelines import write_speech_directory, write_text_directory
from ov_frontend.exports.static import write_static_models
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.runtime.backend.compiler import Compiler


def write_export(
    model: ModelFile | Graph, compiler: Compiler, directory: Path, context: int | None, chunk: int | None, bare: bool
) -> None:
    if compiler.device.static:
        if isinstance(model, Graph):
            raise InputError("an NPU export needs a GGUF or whisper.cpp model, not a .ggraph file")
        if model.model_type is ModelType.DECODER and not bare:
            write_npu_export(model.contents, compiler, directory, context, chunk)
        else:
            write_static_models(model, compiler, directory, context, chunk)
    elif bare or isinstance(model, Graph):
        converted = convert_model(model, Target(compiler.device.target.precision))
        for name, part in converted.items() if isinstance(converted, dict) else [("model", converted)]:
            ov.save_model(part, directory / f"openvino_{name}.xml", compress_to_fp16=False)
    elif model.model_type is ModelType.WHISPER:
        write_speech_directory(model.contents, compiler, directory)
    else:
        write_text_directory(model, compiler, directory)
