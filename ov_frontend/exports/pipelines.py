"""Writes the directories that OpenVINO GenAI and Model Server load. docs/deploy.md describes them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov

from op_table.errors import UnsupportedError
from ov_frontend import models
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.exports.embedding import build_decoder_embedding_model, build_encoder_embedding_model
from ov_frontend.exports.language import build_language_model
from ov_frontend.exports.model_server import write_embedding_graph, write_language_graph, write_speech_graph
from ov_frontend.exports.saving import prepare_for_saving
from ov_frontend.exports.speech import (
    build_speech_configs,
    build_speech_decoder,
    build_speech_encoder,
    list_token_pieces,
)
from ov_frontend.exports.tokenizers import get_special_token_ids, write_ranked_tokenizers, write_tokenizers
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.pooling import Pooling
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.pooling import read_pooling_type
from ov_frontend.progress import show_elapsed_time
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.precision import select_export_options
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer


def write_text_directory(model_file: ModelFile, compiler: Compiler, directory: Path) -> None:
    """Export a language or embedding model. An unsupported model is rejected before any weight is converted."""
    file = model_file.contents
    device = compiler.device
    is_encoder = model_file.model_type is not ModelType.DECODER
    decoder = None if is_encoder else models.build_decoder(file)
    hyperparameters = Hyperparameters(file)
    pooling = read_pooling_type(hyperparameters)
    context_length = hyperparameters.get_size("context_length")
    is_embedding_model = is_encoder or bool(pooling)
    try:
        if model_file.model_type is ModelType.T5:
            raise UnsupportedError("GenAI has no pipeline for T5")
        if pooling is Pooling.RANK:
            raise UnsupportedError("a reranker needs a text pair tokenizer, which cannot be exported")
        if decoder and len(decoder.graph.outputs) > 1:
            raise UnsupportedError("GenAI would store its recurrent state in 16 bits, which accumulates error")
        with show_elapsed_time("Writing the tokenizer"):
            write_tokenizers(tokenizer := Tokenizer(file), directory, context_length, is_embedding_model)
    except UnsupportedError as error:
        hint = "bare=True or --bare writes only its IRs"
        raise UnsupportedError(f"{file.path.name} cannot be exported for GenAI: {error}; {hint}") from None
    special_ids = get_special_token_ids(tokenizer)
    special_texts = {f"{role}_token": tokenizer.vocabulary.tokens[token] for role, token in special_ids.items()}
    configs: dict[str, Any] = {"tokenizer_config": special_texts | {"model_max_length": context_length}}
    configs["config"] = {
        "model_type": file.get_metadata("general.architecture", str),
        "max_position_embeddings": context_length,
    }
    if decoder and not is_embedding_model:
        configs["generation_config"] = _build_generation_config(file, tokenizer, special_ids, context_length)
        (directory / "chat_template.jinja").write_bytes(_build_chat_template(file, tokenizer).encode())
        model, is_paged = build_language_model(decoder, compiler)
        write_language_graph(directory, device.name, is_paged)
        _save_model(model, directory / "openvino_model.xml", device, allows_quantization=True)
    else:
        model = (build_encoder_embedding_model if is_encoder else build_decoder_embedding_model)(file, compiler)
        write_embedding_graph(directory, device.name)
        _save_model(model, directory / "openvino_model.xml", device, allows_quantization=not is_encoder)
    _write_configs(configs, directory)


def write_speech_directory(file: GGUFFile, compiler: Compiler, directory: Path) -> None:
    device = compiler.device
    whisper = Whisper(file)
    vocabulary = WhisperVocabulary(file)
    write_ranked_tokenizers(
        list_token_pieces(vocabulary, whisper.n_vocab), vocabulary.end_id, directory, whisper.n_context
    )
    for part, build_model in (("encoder", build_speech_encoder), ("decoder", build_speech_decoder)):
        _save_model(
            build_model(whisper, compiler), directory / f"openvino_{part}_model.xml", device, allows_quantization=True
        )
    write_speech_graph(directory, device.name)
    _write_configs(build_speech_configs(whisper, vocabulary), directory)


def _build_generation_config(
    file: GGUFFile, tokenizer: Tokenizer, special_ids: Mapping[str, int], context_length: int
) -> dict[str, Any]:
    settings = GenerationSettings.from_file(file)
    config: dict[str, Any] = {f"{role}_token_id": token for role, token in special_ids.items()}
    if end_ids := sorted(tokenizer.end_tokens, key=lambda token: (token != tokenizer.eos, token)):
        config["eos_token_id"] = end_ids
    config |= {
        "max_length": context_length,
        "do_sample": settings.temperature > 0,
        "repetition_penalty": settings.repeat_penalty,
    }
    sampling = {
        "temperature": settings.temperature,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
    }
    return config | {name: value for name, value in sampling.items() if value and settings.temperature}


def _build_chat_template(file: GGUFFile, tokenizer: Tokenizer) -> str:
    """Return the chat template, prefixed with BOS if it relies on the tokenizer for it: GenAI adds none to a chat."""
    source = ChatTemplate(file, tokenizer).select_source()
    if not tokenizer.add_bos or tokenizer.bos is None:
        return source
    writes_bos = "bos_token" in source or tokenizer.detokenize([tokenizer.bos]) in source
    return source if writes_bos else "{{ bos_token }}" + source


def _save_model(model: ov.Model, path: Path, device: Device, allows_quantization: bool) -> None:
    for key, value in select_export_options(device, allows_quantization).items():
        model.set_rt_info(value, ["runtime_options", key])
    with show_elapsed_time("Writing"):
        ov.save_model(prepare_for_saving(model), path, compress_to_fp16=False)


def _write_configs(configs: Mapping[str, Any], directory: Path) -> None:
    for name, config in configs.items():
        (directory / f"{name}.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
