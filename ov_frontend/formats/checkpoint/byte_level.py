"""Reads byte-level BPE vocabularies from tokenizer.json."""

from typing import Any

from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.tokenizer_json import read_merges, read_steps
from ov_frontend.formats.checkpoint.vocabulary import CheckpointVocabulary, VocabularyToken

# These two pre-tokenizers have no pattern in tokenizer.json, so the strings are placeholders.
_DIGITS = "each digit"
_GPT2 = "the pattern built into ByteLevel"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = "|".join([_CONTRACTIONS, _WORD_START + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_CASED_WORDS = f"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*"
_TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES])

# GGUF's `pre` name identifies both the split patterns and the value of `ignore_merges`.
_PRE_TOKENIZERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def is_byte_level(tokenizer: JsonConfig) -> bool:
    return any(step["type"] == "ByteLevel" for step in read_steps(tokenizer, "pre_tokenizer"))


def read_json_vocabulary(tokenizer: JsonConfig) -> CheckpointVocabulary:
    model = tokenizer.get_section("model")
    model.require_values({"type": "BPE", "dropout": 0, "continuing_subword_prefix": "", "end_of_word_suffix": ""})
    patterns = tuple(
        pattern for step in read_steps(tokenizer, "pre_tokenizer") for pattern in _get_split_patterns(step)
    )
    ignore_merges = model.get_value("ignore_merges", bool, False)
    if (patterns, ignore_merges) not in _PRE_TOKENIZERS:
        if (patterns, not ignore_merges) in _PRE_TOKENIZERS:
            model.reject_key("ignore_merges")
        tokenizer.reject_key("pre_tokenizer")
    metadata: dict[str, Any] = {"model": "gpt2", "pre": _PRE_TOKENIZERS[patterns, ignore_merges]}
    metadata["merges"] = [f"{left} {right}" for left, right in read_merges(model)]
    if not metadata["merges"]:
        model.reject_key("merges")
    for step in read_steps(tokenizer, "normalizer"):
        if step["type"] != "NFC":
            tokenizer.reject_key("normalizer")
        metadata["normalizer.nfc"] = True
    return CheckpointVocabulary(
        {id_: VocabularyToken(text) for text, id_ in model.get_value("vocab", dict).items()}, metadata
    )


def _get_split_patterns(step: dict[str, Any]) -> list[str | None]:
    """Return the patterns by which `step` splits text, or `[None]` for an unsupported step."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGITS]
        # The supported patterns match every character, so removing the unmatched text has no effect.
        case {"type": "Split", "behavior": "Isolated"} | {"type": "Split", "behavior": "Removed", "invert": True}:
            return [step["pattern"].get("Regex")]
    return [None]
