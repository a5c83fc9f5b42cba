"""Selects the class and the parts of a loaded model from its file."""

__lazy_modules__ = ["ov_frontend.exports.npu_loader"]

from dataclasses import dataclass

from op_table.errors import InputError
from ov_frontend.exports.npu_loader import create_export_spec
from ov_frontend.formats.npu_export import Manifest
from ov_frontend.llama_cpp.text_model_spec import LLAMA_CPP, create_llama_cpp_spec, uses_llama_cpp
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.runtime.backend.cache_quantization import require_float_cache
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.disk_cache import DiskCache
from ov_frontend.runtime.embedding_model import EmbeddingModel
from ov_frontend.runtime.speech_model import SpeechModel
from ov_frontend.runtime.text_model import TextModel
from ov_frontend.runtime.text_model_spec import TextModelSpec, create_decoder_spec, create_t5_spec

_MIN_SHARED_VOCABULARY = 0.99  # models of one family may differ in a few control tokens, which only rejects a draft


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load` that do not select the device or the file."""

    context: int | None = None
    chunk: int | None = None
    parallel: int = 8
    graphs: str | None = None
    draft: ModelFile | None = None


def create_compiler(model_file: ModelFile, device: Device) -> Compiler:
    return Compiler(device, DiskCache.for_file(model_file.path, model_file.adapters))


def load_model(
    model_file: ModelFile, compiler: Compiler, options: LoadOptions
) -> TextModel | EmbeddingModel | SpeechModel:
    if model_file.model_type is not ModelType.DECODER:
        require_float_cache(compiler.device, f"{model_file.path.name} is not a decoder-only language model")
    draft = None
    if options.draft:
        _check_draft_model(model_file, options.draft)
        draft = _create_decoder_spec(options.draft, create_compiler(options.draft, compiler.device), LoadOptions())
    if model_file.model_type is ModelType.WHISPER:
        if options.graphs == LLAMA_CPP:
            raise InputError(f"{model_file.path.name} is a speech model, which llama.cpp does not run")
        return SpeechModel(model_file, compiler)
    if model_file.model_type is ModelType.DECODER or options.graphs == LLAMA_CPP:
        return TextModel(_create_decoder_spec(model_file, compiler, options), compiler.device, options.parallel, draft)
    if model_file.model_type is ModelType.T5:
        return TextModel(create_t5_spec(model_file, compiler, options.context), compiler.device, options.parallel)
    return EmbeddingModel(model_file, compiler, options.context)


def load_npu_export(manifest: Manifest, device: Device, options: LoadOptions) -> TextModel:
    """`device` must have static shapes."""
    compiler = Compiler(device, DiskCache.for_directory(manifest.path.parent, manifest.file_sizes))
    return TextModel(create_export_spec(manifest, compiler, options.context, options.chunk), device, options.parallel)


def _create_decoder_spec(model_file: ModelFile, compiler: Compiler, options: LoadOptions) -> TextModelSpec:
    create_spec = create_llama_cpp_spec if uses_llama_cpp(model_file.contents, options.graphs) else create_decoder_spec
    return create_spec(model_file, compiler, options.context, options.chunk)


def _check_draft_model(target: ModelFile, draft: ModelFile) -> None:
    for file in (target, draft):
        if file.model_type is not ModelType.DECODER:
            raise InputError(f"{file.path.name} has an encoder, and a draft model needs two decoders")
    target_tokens, draft_tokens = (
        file.contents.get_metadata("tokenizer.ggml.tokens", list, []) for file in (target, draft)
    )
    shared_count = sum(a == b for a, b in zip(target_tokens, draft_tokens, strict=False))
    if shared_count < _MIN_SHARED_VOCABULARY * max(len(target_tokens), len(draft_tokens)):
        raise InputError(f"{draft.path.name} cannot draft for {target.path.name}: their vocabularies differ")
