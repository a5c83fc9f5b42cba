"""Converts a checkpoint's chat templates and sampling defaults to GGUF metadata."""

import re
from typing import Any

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.reading import translate_parse_errors

_SAMPLING_KEYS: dict[str, tuple[str, type[float]]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def read_sampling_defaults(files: ModelFiles) -> dict[str, Any]:
    generation_config = files.read_config("generation_config.json")
    metadata = {}
    for config_key, (gguf_key, value_type) in _SAMPLING_KEYS.items():
        if generation_config.values.get(config_key) is not None:
            value = generation_config.get_value(config_key, value_type)
            if config_key == "top_k":
                value = max(value, 0)  # -1 and 0 both mean no limit
            if not 0 <= value < 2**31:
                raise FormatError(f"{generation_config.location}: {config_key} cannot be {value}")
            metadata[f"general.sampling.{gguf_key}"] = value
    if not generation_config.get_value("do_sample", bool, True):
        metadata["general.sampling.temp"] = 0.0
    return metadata


def read_chat_templates(files: ModelFiles) -> dict[str, Any]:
    templates = _read_named_templates(files)
    metadata: dict[str, Any] = {}
    if "default" in templates:
        metadata["tokenizer.chat_template"] = templates.pop("default")
    if templates:
        metadata["tokenizer.chat_templates"] = list(templates)
    return metadata | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}


def _read_named_templates(files: ModelFiles) -> dict[str, str]:
    if "chat_template.jinja" in files.names:  # it takes precedence in transformers too
        if not (text := files.read_text("chat_template.jinja")):
            raise FormatError(f"{files.origin}/chat_template.jinja is empty")
        return {"default": text}
    config = files.read_config("tokenizer_config.json")
    if isinstance(entries := config.values.get("chat_template"), list):
        with translate_parse_errors(config.location):
            return {re.sub(r"\W", "_", entry["name"]): str(entry["template"]) for entry in entries}
    template = config.get_value("chat_template", str, "")
    return {"default": template} if template else {}
