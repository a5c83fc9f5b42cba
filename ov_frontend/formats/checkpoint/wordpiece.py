"""Reads WordPiece vocabularies from tokenizer.json or vocab.txt."""

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.tokenizer_json import read_steps
from ov_frontend.formats.checkpoint.vocabulary import CheckpointVocabulary, VocabularyToken
from ov_frontend.formats.token_type import TokenType

_DEFAULT_SPECIAL_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}


def is_wordpiece(tokenizer: JsonConfig) -> bool:
    model_values = tokenizer.get_section("model").values
    # Old files have no `type`.
    return model_values.get("type", "WordPiece") == "WordPiece" and "max_input_chars_per_word" in model_values


def read_json_vocabulary(tokenizer: JsonConfig, tokenizer_config: JsonConfig) -> CheckpointVocabulary:
    model = tokenizer.get_section("model")
    normalizer = tokenizer.get_section("normalizer")
    model.require_values({"continuing_subword_prefix": "##"})
    for stage, step_type in (("normalizer", "BertNormalizer"), ("pre_tokenizer", "BertPreTokenizer")):
        if [step["type"] for step in read_steps(tokenizer, stage)] != [step_type]:
            tokenizer.reject_key(stage)
    normalizer.require_values({"clean_text": True, "handle_chinese_chars": True})
    normalizer_values = {
        "do_lower_case": normalizer.values.get("lowercase"),
        "strip_accents": normalizer.values.get("strip_accents"),
    }
    # In transformers, tokenizer_config.json overrides the normalizer.
    tokenizer_config = JsonConfig(
        tokenizer_config.location,
        normalizer_values | {"unk_token": model.get_value("unk_token", str)} | tokenizer_config.values,
    )
    return _build_vocabulary(tokenizer.location, model.get_value("vocab", dict), tokenizer_config)


def read_text_vocabulary(files: ModelFiles, tokenizer_config: JsonConfig) -> CheckpointVocabulary:
    """Return the vocabulary in vocab.txt, which has one token per line."""
    tokenizer_config.require_values({"do_basic_tokenize": True, "never_split": [], "word_tokenizer_type": "basic"})
    tokenizer_class = tokenizer_config.get_value("tokenizer_class", str, "BertTokenizer")
    if tokenizer_class not in ("BertTokenizer", "BertTokenizerFast"):
        tokenizer_config.reject_key("tokenizer_class")
    lines = files.read_text("vocab.txt").rstrip(" \t\n").split("\n")
    return _build_vocabulary(
        f"{files.origin}/vocab.txt", {text.rstrip(" \t"): id_ for id_, text in enumerate(lines)}, tokenizer_config
    )


def _build_vocabulary(location: str, ids_by_text: dict[str, int], tokenizer_config: JsonConfig) -> CheckpointVocabulary:
    tokenizer_config.require_values({"tokenize_chinese_chars": True})
    special_tokens = {}
    for role, default in _DEFAULT_SPECIAL_TOKENS.items():
        entry = tokenizer_config.values.get(f"{role}_token") or default
        special_tokens[role] = entry["content"] if isinstance(entry, dict) else entry
    if missing := [special_tokens[role] for role in ("cls", "sep", "unk") if special_tokens[role] not in ids_by_text]:
        raise FormatError(f"{location} lacks the token {missing[0]}")

    def parse_token(text: str) -> VocabularyToken:
        if text in special_tokens.values():
            return VocabularyToken(text, TokenType.CONTROL)
        # GGUF marks word-initial tokens, where WordPiece marks continuation tokens.
        return VocabularyToken(text[2:] if text.startswith("##") and text != "##" else f"▁{text}")

    is_lowercase = tokenizer_config.get_value("do_lower_case", bool, True)
    metadata: dict[str, object] = {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": is_lowercase,
        "normalizer.strip_accents": tokenizer_config.get_value("strip_accents", bool, is_lowercase),
        "normalizer.nfd": True,  # not a llama.cpp key; llama.cpp strips more than accents
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,
    }
    roles_by_key = {"bos": "cls", "eos": "sep", "seperator": "sep", "unknown": "unk", "padding": "pad", "mask": "mask"}
    metadata |= {
        f"{key}_token_id": ids_by_text[special_tokens[role]]
        for key, role in roles_by_key.items()
        if special_tokens[role] in ids_by_text
    }
    return CheckpointVocabulary({id_: parse_token(text) for text, id_ in ids_by_text.items()}, metadata)
