"""Converts text to token ids and back, with the same results as llama.cpp."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from op_table.errors import FormatError, InputError, UnsupportedError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.token_type import TokenType
from ov_frontend.text.special_tokens import SpecialTokens
from ov_frontend.text.tokenizers import bpe
from ov_frontend.text.tokenizers.codec import Codec, IdOnlyCodec
from ov_frontend.text.tokenizers.dna import HybridDNA
from ov_frontend.text.tokenizers.plamo import Plamo2, Plamo3
from ov_frontend.text.tokenizers.rwkv import RWKV
from ov_frontend.text.tokenizers.sentencepiece import SentencePiece
from ov_frontend.text.tokenizers.unigram import Unigram
from ov_frontend.text.tokenizers.wordpiece import WordPiece
from ov_frontend.text.vocabulary import TokenizerVocabulary

_CODECS: dict[str, Callable[[TokenizerVocabulary], Codec]] = {
    "gpt2": bpe.create_gpt2_codec,
    "gemma4": bpe.create_gemma4_codec,
    "whitespace": bpe.WhitespaceBPE,
    "hybriddna": HybridDNA,
    "llama": SentencePiece,
    "bert": WordPiece,
    "t5": Unigram,
    "rwkv": RWKV,
    "plamo2": Plamo2,
    "plamo3": Plamo3,
    "test": IdOnlyCodec,
}
_NO_VOCABULARY_MODELS = ("none", "no_vocab")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# The substitutions that `clean_spaces` applies, in order: "Hi , it 's" becomes "Hi, it's".
_SPACE_CLEANUP_RULES = ((r" (?=[?!.,])", ""), (r" ' ", "'"), (r" (?='(?:[sm]|[rv]e))", ""))


class Tokenizer:
    """The constructor only validates the metadata. Lookup tables are built on first use."""

    def __init__(self, file: GGUFFile) -> None:
        model_type = file.get_metadata("tokenizer.ggml.model", str)
        if model_type in _NO_VOCABULARY_MODELS:
            file = replace(file, metadata={"tokenizer.ggml.tokens": []})
            model_type = "test"
        if model_type not in _CODECS:
            raise UnsupportedError(f"{file.path}: the tokenizer model {model_type!r} is not supported")
        self.vocabulary = vocabulary = TokenizerVocabulary(file)
        self._codec = codec = _CODECS[model_type](vocabulary)
        self.bos, final_token = codec.get_boundary_tokens()
        self.eos = vocabulary.get_token_id("eos", codec.eos)
        self.add_bos = codec.read_flag("add_bos_token", codec.add_bos)
        self.add_space_prefix = codec.read_flag("add_space_prefix", codec.add_space_prefix)
        self._clean_spaces = codec.read_flag("clean_spaces", codec.clean_spaces)
        self._prefix_ids = self._get_added_ids("BOS", self.bos, self.add_bos)
        self._suffix_ids = self._get_added_ids("EOS", final_token, codec.read_flag("add_eos_token", codec.add_eos))
        self._pair_template = file.get_metadata("tokenizer.chat_template.rerank", str, "")
        self._piece_cache: dict[int, bytes] = {}

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self.vocabulary, self.eos)

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids of all tokens that end generation."""
        return self.special_tokens.end_ids

    def tokenize(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """Return the token ids of `text`.

        `add_special` adds BOS and EOS if the metadata enables them. `parse_special` parses control tokens.
        """
        ids = self._encode_text(text, parse_special)
        return self._prefix_ids + ids + self._suffix_ids if add_special else ids

    def tokenize_pair(self, query: str, document: str) -> tuple[list[int], int]:
        """Return a reranker's input ids, and the length of the first segment: `query` and its surrounding tokens.

        Both texts form one segment if the file has a `rerank` template or, like RoBERTa, adds a second separator.
        """
        if self._pair_template:
            _validate_text(query)
            _validate_text(document)
            masked_text = self._format_pair("\0" * len(query), "\0" * len(document))
            ids = self._encode_text(self._format_pair(query, document), True, masked_text)
            return ids, len(ids)
        query_ids = self.tokenize(query)
        add_separator = self._codec.read_flag("add_sep_token", self._codec.add_sep)
        separator_ids = self._get_added_ids("SEP", self.vocabulary.get_token_id("seperator"), add_separator)
        ids = query_ids + separator_ids + self._encode_text(document, False) + self._suffix_ids
        return ids, len(ids if separator_ids else query_ids)

    def tokenize_chat(self, text: str, masked_text: str) -> list[int]:
        """Tokenize a rendered chat, without duplicating BOS. `masked_text` masks the messages' control tokens."""
        ids = self._encode_text(text, True, masked_text)
        while self.bos is not None and ids[:2] == [self.bos, self.bos]:
            del ids[0]
        return ids if ids[:1] == self._prefix_ids else self._prefix_ids + ids

    def detokenize(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, including control tokens. Invalid UTF-8 becomes U+FFFD."""
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
            raise InputError(f"ids must be a list of token ids, not {type(ids).__name__}")
        pieces = [self.token_to_piece(token) for token in ids]
        if pieces and self.add_space_prefix:
            pieces[0] = pieces[0].removeprefix(b" ")
        text = b"".join(pieces).decode(errors="replace")
        if self._clean_spaces:
            for pattern, replacement in _SPACE_CLEANUP_RULES:
                text = re.sub(pattern, replacement, text)
        return text

    def token_to_piece(self, token: int) -> bytes:
        """Return the bytes of `token`, which can be an incomplete UTF-8 sequence."""
        try:
            token = operator.index(token)
        except TypeError:
            raise InputError(f"a token id must be an integer, not {type(token).__name__}") from None
        if token not in self._piece_cache:
            self._piece_cache[token] = self._decode_token(token)
        return self._piece_cache[token]

    def _get_added_ids(self, role: str, token: int | None, is_enabled: bool) -> list[int]:
        if not is_enabled:
            return []
        if token is None:
            raise FormatError(f"{self.vocabulary.file.path}: the metadata requires a {role} token, but defines none")
        return [token]

    def _format_pair(self, query: str, document: str) -> str:
        texts = {"{query}": query, "{document}": document}
        return re.sub(r"\{query\}|\{document\}", lambda field: texts[field[0]], self._pair_template)

    def _encode_text(self, text: str, parse_controls: bool, masked_text: str | None = None) -> list[int]:
        _validate_text(text)
        if isinstance(self._codec, IdOnlyCodec):
            return self._codec.encode_text(text)
        parts = self.special_tokens.split_text(text, parse_controls, masked_text)
        if parts and isinstance(parts[0], str):
            parts[0] = self._codec.prepare_first_fragment(parts[0])
        ids = []
        for part in parts:
            ids += [part] if isinstance(part, int) else self._codec.encode_text(part)
        return ids

    def _decode_token(self, token: int) -> bytes:
        tokens = self.vocabulary.tokens
        if not tokens and token >= 0:
            return b""
        if not 0 <= token < len(tokens):
            raise InputError(f"the token id {token} is outside the vocabulary of {len(tokens)} tokens")
        token_type = self.vocabulary.types[token]
        if token in self.special_tokens.ids:
            return tokens[token].encode()
        if token_type == TokenType.BYTE and (byte_match := _BYTE_TOKEN.fullmatch(tokens[token])):
            return bytes.fromhex(byte_match[1])
        is_text = TokenType.NORMAL <= token_type <= TokenType.USER_DEFINED
        return self._codec.decode_token(token) if is_text else b""


def _validate_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"text is not valid Unicode: it contains the lone surrogate {text[error.start]!a}") from None
