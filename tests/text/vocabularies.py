"""Small vocabularies whose expected tokenization can be derived manually."""

import struct
from pathlib import Path

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.text.tokenizer import Tokenizer

BPE_CONTROLS = ["<|begin|>", "<|im_start|>", "<|im_end|>", "<|user|>"]
BPE_USER_DEFINED = ["<think>", "</think>"]
MERGES = ["l l", "h e", "he ll", "hell o", "Ġ hello", "1 2", "12 3", "3 4", "Ċ Ċ", "a a", "aa aa", "b c", "a b", "Ġ <"]
SPM_SCORES = {"▁": -9, "h": -9, "i": -9, "a": -9, "b": -9, "c": -9, "hi": -3, "▁hi": -4, "ab": -2, "bc": -1, "▁▁": -5}


def make_vocabulary_file(tokens, types, metadata=None, **settings):
    settings = {"tokens": tokens, "token_type": types} | settings
    tokenizer_metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items() if value is not None}
    return GGUFFile(Path("tiny.gguf"), tokenizer_metadata | (metadata or {}), {})


def make_bpe_file(extra=None, metadata=None, **settings):
    """Return a byte-level BPE file in which token n is byte n. `extra` maps additional tokens to their types."""
    normal = [bytes_to_unicode()[byte] for byte in range(256)] + [merge.replace(" ", "") for merge in MERGES]
    types = dict.fromkeys(normal, TokenType.NORMAL) | dict.fromkeys(BPE_CONTROLS, TokenType.CONTROL)
    types |= dict.fromkeys(BPE_USER_DEFINED, TokenType.USER_DEFINED) | (extra or {})
    tokens = list(types)
    roles = {"bos_token_id": tokens.index("<|begin|>"), "eos_token_id": tokens.index("<|im_end|>")}
    settings = {"model": "gpt2", "pre": "qwen2", "merges": MERGES} | roles | settings
    return make_vocabulary_file(tokens, [int(token_type) for token_type in types.values()], metadata, **settings)


def make_spm_file(extra=None, metadata=None, **settings):
    """Return a SentencePiece file. `extra` maps additional tokens to their scores."""
    scores = SPM_SCORES | (extra or {})
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    types = [2, 3, 3] + [6] * 256 + [1] * len(scores)
    settings = {"model": "llama", "scores": [0.0] * 259 + [float(score) for score in scores.values()]} | settings
    return make_vocabulary_file(tokens, types, metadata, **settings)


def get_token_ids(file, *tokens):
    return [file.metadata["tokenizer.ggml.tokens"].index(token) for token in tokens]


def get_token_texts(file, ids):
    return [file.metadata["tokenizer.ggml.tokens"][token] for token in ids]


def tokenize_to_texts(file, text, **options):
    return get_token_texts(file, Tokenizer(file).tokenize(text, **options))


def build_character_map(rules):
    """Return a precompiled character map for `rules`, with a separate block of 256 units per trie node."""
    prefixes = sorted({key.encode()[:end] for key in rules for end in range(len(key.encode()) + 1)})
    blocks = {prefix: 256 * (index + 1) for index, prefix in enumerate(prefixes)}
    units = [blocks[b""] << 10] + [0] * (256 * len(blocks) + 255)
    texts = b""
    replacements = {key.encode(): value.encode() for key, value in rules.items()}
    for prefix in prefixes[1:]:
        unit_index = blocks[prefix[:-1]] ^ prefix[-1]
        units[unit_index] = (unit_index ^ blocks[prefix]) << 10 | (prefix in replacements) << 8 | prefix[-1]
        if prefix in replacements:
            units[blocks[prefix]] = 1 << 31 | len(texts)
            texts += replacements[prefix] + b"\0"
    return list(struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + texts)
