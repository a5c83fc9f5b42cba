"""Converts a checkpoint's vocabulary, added tokens and special tokens to GGUF metadata."""

import logging
import re
from typing import Any

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint import byte_level, sentencepiece, unigram, wordpiece
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.tokenizer_json import read_steps
from ov_frontend.formats.checkpoint.vocabulary import CheckpointVocabulary, VocabularyToken
from ov_frontend.formats.reading import translate_parse_errors
from ov_frontend.formats.token_type import TokenType

log = logging.getLogger(__name__)

_GGUF_ROLE_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # by transformers' name
_CONTROL_TOKEN_TEXT = re.compile(r"<[|｜].*[|｜]>")  # checkpoints often omit their `special` flag


def read_tokenizer_metadata(files: ModelFiles, config: JsonConfig, n_vocab: int) -> dict[str, Any]:
    """Return the `tokenizer.ggml.*` metadata. `n_vocab` is the embedding's row count, not the token count."""
    tokenizer = files.read_config("tokenizer.json")
    tokenizer_config = files.read_config("tokenizer_config.json")
    with translate_parse_errors(f"the tokenizer of {files.origin}"):
        vocabulary = _read_vocabulary(files, tokenizer, tokenizer_config)
        if invalid := [token.text for id_, token in vocabulary.tokens.items() if type(id_) is not int or id_ < 0]:
            raise ValueError(f"the token {invalid[0]!r} has no valid id")
        if max(vocabulary.tokens) >= n_vocab:
            raise FormatError(f"{files.origin}: the tokenizer has more tokens than config.json's vocab_size, {n_vocab}")
        tokens_by_id = vocabulary.tokens | _read_added_tokens(files, tokenizer, tokenizer_config)
        tokens = [tokens_by_id.get(id_) or VocabularyToken(f"[PAD{id_}]", TokenType.UNUSED) for id_ in range(n_vocab)]
        metadata = dict(vocabulary.metadata)
        if metadata["model"] != "bert":
            metadata |= _read_special_tokens(files, config, tokenizer, tokenizer_config, tokens)
        else:  # the WordPiece reader sets the special tokens, which are always added
            template_tokens = tuple([tokens[metadata[f"{role}_token_id"]].text] for role in ("bos", "eos"))
            if tokenizer.values.get("post_processor") and _read_surrounding_tokens(tokenizer) != template_tokens:
                tokenizer.reject_key("post_processor")
    metadata["tokens"] = [token.text for token in tokens]
    metadata["token_type"] = [int(token.token_type) for token in tokens]
    if metadata["model"] in ("llama", "t5"):
        metadata["scores"] = [token.score for token in tokens]
    if metadata["model"] == "llama":
        metadata["add_space_prefix"] = tokenizer_config.get_value(
            "add_prefix_space", bool, metadata["add_space_prefix"]
        )
    else:
        metadata["clean_spaces"] = tokenizer_config.get_value(
            "clean_up_tokenization_spaces", bool, metadata["model"] == "bert"
        )
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def _read_vocabulary(files: ModelFiles, tokenizer: JsonConfig, tokenizer_config: JsonConfig) -> CheckpointVocabulary:
    if byte_level.is_byte_level(tokenizer):
        return byte_level.read_json_vocabulary(tokenizer)
    if wordpiece.is_wordpiece(tokenizer):
        return wordpiece.read_json_vocabulary(tokenizer, tokenizer_config)
    if unigram.is_unigram(tokenizer):
        return unigram.read_json_vocabulary(tokenizer)
    if "tokenizer.model" in files.names:  # tokenizer.json is derived from it
        return sentencepiece.parse_model_vocabulary(
            f"{files.origin}/tokenizer.model", files.read_bytes("tokenizer.model")
        )
    if "tokenizer.json" in files.names:
        return sentencepiece.read_json_vocabulary(tokenizer)
    if "vocab.txt" in files.names:
        return wordpiece.read_text_vocabulary(files, tokenizer_config)
    raise FormatError(f"{files.origin} has neither tokenizer.json nor tokenizer.model nor vocab.txt")


def _read_added_tokens(
    files: ModelFiles, tokenizer: JsonConfig, tokenizer_config: JsonConfig
) -> dict[int, VocabularyToken]:
    entries = {id_: {"content": text} for text, id_ in files.read_config("added_tokens.json").values.items()}
    entries |= {entry["id"]: entry for entry in tokenizer.get_value("added_tokens", list, [])}
    entries |= {int(id_): entry for id_, entry in tokenizer_config.get_value("added_tokens_decoder", dict, {}).items()}

    def parse_token(entry: dict[str, Any]) -> VocabularyToken:
        if _CONTROL_TOKEN_TEXT.fullmatch(entry["content"]) or entry.get("special"):
            return VocabularyToken(entry["content"], TokenType.CONTROL)
        # User-defined tokens are matched in the raw text, before spaces are escaped.
        return VocabularyToken(entry["content"].replace("▁", " "), TokenType.USER_DEFINED)

    return {int(id_): parse_token(entry) for id_, entry in entries.items()}


def _read_special_tokens(
    files: ModelFiles,
    config: JsonConfig,
    tokenizer: JsonConfig,
    tokenizer_config: JsonConfig,
    tokens: list[VocabularyToken],
) -> dict[str, Any]:
    ids_by_text = {token.text: id_ for id_, token in enumerate(tokens)}
    token_texts = files.read_config("special_tokens_map.json").values | tokenizer_config.values
    generation_config = files.read_config("generation_config.json")

    def find_token_ids(role: str) -> list[int]:
        """Return the token ids that the files assign to `role`, the tokenizer's first."""
        text: Any = token_texts.get(f"{role}_token")
        token_ids = [ids_by_text.get(text["content"] if isinstance(text, dict) else text)]
        for id_config in (generation_config, config):
            configured_ids = id_config.values.get(f"{role}_token_id")
            token_ids += configured_ids if isinstance(configured_ids, list) else [configured_ids]
        # Configs often contain sentinel ids such as -1.
        return [id_ for id_ in dict.fromkeys(token_ids) if id_ is not None and 0 <= id_ < len(tokens)]

    metadata: dict[str, Any] = {}
    for role, key in _GGUF_ROLE_NAMES.items():
        if token_ids := find_token_ids(role):
            metadata[f"{key}_token_id"] = int(token_ids[0])
    # GGUF has two more end-of-generation keys. A stale id in a config must not assign them to a normal token.
    extra_eos_ids = [int(id_) for id_ in find_token_ids("eos")[1:] if tokens[int(id_)].token_type != TokenType.NORMAL]
    metadata |= dict(zip(("eot_token_id", "eom_token_id"), extra_eos_ids, strict=False))
    for id_ in extra_eos_ids[2:]:
        log.warning("%s: GGUF stores at most 3 EOS tokens, so %r is not marked as EOS", files.origin, tokens[id_].text)

    prefix, suffix = _read_surrounding_tokens(tokenizer)
    for role, affix, default in (("bos", prefix, not tokenizer.values), ("eos", suffix, False)):
        is_added = tokenizer_config.get_value(f"add_{role}_token", bool, bool(affix) or default)
        metadata[f"add_{role}_token"] = is_added
        if is_added and affix:
            affix_ids = [ids_by_text[text] for text in affix]
            if affix_ids != [metadata.setdefault(f"{role}_token_id", affix_ids[0])]:
                tokenizer.reject_key("post_processor")
    if suffix and _read_pair_separator(tokenizer) == suffix * 2:
        metadata |= {"add_sep_token": True, "seperator_token_id": ids_by_text[suffix[0]]}
    return metadata


def _read_pair_separator(tokenizer: JsonConfig) -> list[str]:
    """Return the tokens that the post-processor inserts between the two texts of a pair."""
    for step in read_steps(tokenizer, "post_processor"):
        if step["type"] == "RobertaProcessing":
            return [step["sep"][0]] * 2
        if (items := _parse_template(step.get("pair", []))).count(None) == 2:
            remaining_items = items[items.index(None) + 1 :]
            return remaining_items[: remaining_items.index(None)]
    return []


def _parse_template(template: list[dict[str, Any]]) -> list[Any]:
    """Return the text of each special token in `template`, and None for each input placeholder."""
    return [item.get("SpecialToken", {}).get("id") for item in template]


def _read_surrounding_tokens(tokenizer: JsonConfig) -> tuple[list[str], list[str]]:
    """Return the tokens that the post-processor inserts before a text, and those that it inserts after it."""
    prefix: list[str] = []
    suffix: list[str] = []
    for step in read_steps(tokenizer, "post_processor"):
        if step["type"] == "TemplateProcessing":
            items = _parse_template(step["single"])
            text_index = items.index(None)
            prefix = items[:text_index] + prefix
            suffix = suffix + items[text_index + 1 :]
        elif step["type"] in ("BertProcessing", "RobertaProcessing"):
            prefix = [step["cls"][0], *prefix]
            suffix = [*suffix, step["sep"][0]]
        elif step["type"] != "ByteLevel":
            tokenizer.reject_key("post_processor")
    return prefix, suffix
