"""Imports a safetensors checkpoint into a cached GGUF or whisper.cpp file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from op_table.errors import UnsupportedError
from ov_frontend.formats.cache_directory import IMPORTS_SECTION, get_or_build_file, is_cached
from ov_frontend.formats.checkpoint import bert, decoders, gpt2, t5, whisper
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.plan import Plan
from ov_frontend.formats.checkpoint.safetensors import has_weights, read_weights
from ov_frontend.formats.checkpoint.writer import write_gguf

IMPORT_QUANTS = ("Q8_0", "F16", "Q4_0")

# This is part of the cache key. Increment it when the output for the same checkpoint changes.
_IMPORTER_VERSION = 3

_PLAN_BUILDERS: dict[str, Callable[[JsonConfig, ModelFiles], Plan]] = {
    "LlamaForCausalLM": partial(decoders.build_plan, decoders.LLAMA),
    "LLaMAForCausalLM": partial(decoders.build_plan, decoders.LLAMA),
    "MistralForCausalLM": partial(decoders.build_plan, decoders.MISTRAL),
    "Qwen2ForCausalLM": partial(decoders.build_plan, decoders.QWEN2),
    "Qwen3ForCausalLM": partial(decoders.build_plan, decoders.QWEN3),
    "GPT2LMHeadModel": gpt2.build_plan,
    "T5ForConditionalGeneration": t5.build_plan,
    "T5WithLMHeadModel": t5.build_plan,
    **{
        model + head: partial(bert.build_plan, family, head == "ForSequenceClassification")
        for model, family in (("Bert", bert.BERT), ("Roberta", bert.ROBERTA), ("XLMRoberta", bert.ROBERTA))
        for head in ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
    },
}


class _ImportProfile(NamedTuple):
    cache_tag: str  # part of the cache key, so changing it invalidates cached imports
    suffix: str
    default_quant: str


_TEXT_PROFILE = _ImportProfile("text", "gguf", "Q8_0")
_SPEECH_PROFILE = _ImportProfile("speech", "bin", "F16")
# Q8_0 shifts a reranker's scores, and changes GPT-2's next token too often.
_F16_TEXT_PROFILE = _ImportProfile("delicate", "gguf", "F16")
_PROFILES_BY_MODEL_TYPE = {
    "whisper": _SPEECH_PROFILE,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "gpt2"), _F16_TEXT_PROFILE),
}


def is_checkpoint(files: ModelFiles) -> bool:
    return "config.json" in files.names and has_weights(files)


def import_checkpoint(files: ModelFiles, quant: str | None) -> Path:
    """Return the cached import of the checkpoint in `files`, converting it on a cache miss."""
    name = Path(files.origin).name

    def get_cache_arguments(profile: _ImportProfile) -> tuple[str, str, object]:
        target_quant = quant or profile.default_quant
        key = (_IMPORTER_VERSION, files.identity, target_quant, profile.cache_tag)
        return IMPORTS_SECTION, f"{name}-{target_quant}.{profile.suffix}", key

    # The cache is checked first, since the downloaded config.json may have been deleted after the import.
    for profile in (_TEXT_PROFILE, _F16_TEXT_PROFILE, _SPEECH_PROFILE):
        if is_cached(*get_cache_arguments(profile)):
            break
    else:
        model_type = files.read_config("config.json").get_value("model_type", str, "")
        profile = _PROFILES_BY_MODEL_TYPE.get(model_type, _TEXT_PROFILE)
    write_model = whisper.write_whisper if profile is _SPEECH_PROFILE else _write_text_model
    build = partial(write_model, name=name, files=files, quant=quant or profile.default_quant)
    return get_or_build_file(*get_cache_arguments(profile), build)


def _write_text_model(path: Path, name: str, files: ModelFiles, quant: str) -> None:
    config = files.read_config("config.json")
    architecture = str((config.get_value("architectures", list) or [None])[0])
    if architecture not in _PLAN_BUILDERS:
        raise UnsupportedError(
            f"{files.origin}: the architecture {architecture} cannot be imported, only Llama, Mistral, Qwen2, "
            "Qwen3, GPT-2, BERT, RoBERTa, T5 and Whisper; use a GGUF file of this model"
        )
    plan = _PLAN_BUILDERS[architecture](config, files)  # rejects unsupported settings before weights are downloaded
    write_gguf(path, name, plan, read_weights(files), quant)
