"""Reads Unigram vocabularies from tokenizer.json."""

from base64 import b64decode
from typing import Any

from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.tokenizer_json import read_steps
from ov_frontend.formats.checkpoint.vocabulary import CheckpointVocabulary, VocabularyToken
from ov_frontend.formats.token_type import TokenType


def is_unigram(tokenizer: JsonConfig) -> bool:
    return isinstance(tokenizer.get_section("model").values.get("vocab"), list)  # old files have no `type`


def read_json_vocabulary(tokenizer: JsonConfig) -> CheckpointVocabulary:
    model = tokenizer.get_section("model")
    model.require_values({"type": "Unigram", "byte_fallback": False})
    unknown_id = model.get_value("unk_id", int)
    tokens = {
        id_: VocabularyToken(text, score=float(score))
        for id_, (text, score) in enumerate(model.get_value("vocab", list))
    }
    tokens[unknown_id] = tokens[unknown_id]._replace(token_type=TokenType.UNKNOWN)
    return CheckpointVocabulary(
        tokens, {"model": "t5", "pre": "default", "unknown_token_id": unknown_id} | _read_normalizer_metadata(tokenizer)
    )


def _read_normalizer_metadata(tokenizer: JsonConfig) -> dict[str, Any]:
    """Return the three SentencePiece settings that GGUF stores, recovered from the pipeline steps."""
    metadata: dict[str, Any] = {"remove_extra_whitespaces": False}
    for stage in ("normalizer", "pre_tokenizer"):
        for step in read_steps(tokenizer, stage):
            match step:
                case {"type": "Precompiled"} if "precompiled_charsmap" not in metadata:
                    if step["precompiled_charsmap"]:
                        metadata["precompiled_charsmap"] = b64decode(step["precompiled_charsmap"], validate=True)
                case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                    metadata["remove_extra_whitespaces"] = True
                case {"type": "WhitespaceSplit" | "Strip"}:
                    metadata["remove_extra_whitespaces"] = True
                case {"type": "Metaspace", "replacement": "▁"}:
                    add_space_prefix = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
                    metadata["add_space_prefix"] = bool(add_space_prefix)
                case _:
                    tokenizer.reject_key(stage)
    # With remove_extra_whitespaces, llama.cpp always adds the space prefix.
    if "add_space_prefix" not in metadata or metadata["remove_extra_whitespaces"] > metadata["add_space_prefix"]:
        tokenizer.reject_key("pre_tokenizer")
    return metadata
