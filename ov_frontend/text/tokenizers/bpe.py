"""BPE with an explicit merge list: the `gpt2`, `gemma4` and `whitespace` tokenizer models."""

import logging
from abc import abstractmethod
from functools import cached_property

import regex

from op_table.errors import UnsupportedError
from ov_frontend.formats.byte_alphabet import BYTE_TO_CHARACTER, decode_token_bytes
from ov_frontend.text.tokenizers.codec import Codec
from ov_frontend.text.tokenizers.merging import merge_symbols
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, TokenEncoding
from ov_frontend.text.tokenizers.words import SPACE_MARK, WordCache, to_lowercase
from ov_frontend.text.vocabulary import TokenizerVocabulary

log = logging.getLogger(__name__)


def read_pre_tokenizer(vocabulary: TokenizerVocabulary) -> PreTokenizer:
    path = vocabulary.file.path
    name = vocabulary.read_setting("pre", "")
    if not name:
        log.warning("%s has no tokenizer.ggml.pre, so tokenization may be wrong; convert the model again", path)
    elif name not in PRE_TOKENIZERS:
        raise UnsupportedError(f"{path}: the pre-tokenizer {name!r} is not supported")
    return PRE_TOKENIZERS[name or "default"]


def create_gpt2_codec(vocabulary: TokenizerVocabulary) -> Codec:
    pre_tokenizer = read_pre_tokenizer(vocabulary)
    if pre_tokenizer.token_encoding is TokenEncoding.BYTES:
        return ByteLevelBPE(vocabulary, pre_tokenizer)
    return (MetaspaceBPE if pre_tokenizer.token_encoding is TokenEncoding.METASPACE else CharacterBPE)(
        vocabulary, pre_tokenizer
    )


def create_gemma4_codec(vocabulary: TokenizerVocabulary) -> Codec:
    codec = MetaspaceBPE(vocabulary, PRE_TOKENIZERS["gemma4"])
    codec.bos = codec.eos = None
    return codec


class BPE(Codec):
    bos: int | None = 11
    eos: int | None = 11
    prepend_schemes: tuple[str, ...] = ("never",)

    def __init__(self, vocabulary: TokenizerVocabulary, pre_tokenizer: PreTokenizer) -> None:
        super().__init__(vocabulary)
        scheme = vocabulary.read_setting("metaspace.prepend_scheme", "never")
        if scheme not in self.prepend_schemes:
            raise UnsupportedError(f"{vocabulary.file.path}: the Metaspace prepend scheme {scheme!r} is not supported")
        self.add_space_prefix = scheme == "first"
        self.add_bos = pre_tokenizer.add_bos
        self.add_sep = pre_tokenizer.add_sep
        self.clean_spaces = pre_tokenizer.clean_spaces
        self.fixed_flags = ("add_bos_token",) * pre_tokenizer.force_bos
        self.fixed_flags += ("add_space_prefix",) * self.add_space_prefix
        self._pre_tokenizer = pre_tokenizer
        self._merges = vocabulary.read_array("merges", str)
        self._word_cache = WordCache(self._encode_word)

    def encode_text(self, text: str) -> list[int]:
        return self._word_cache.encode_words(self._split_words(text))

    def _split_words(self, text: str) -> list[str]:
        return self._pre_tokenizer.split_text(text)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        # Reversed, so that a duplicate merge keeps its first rank.
        return dict(zip(reversed(self._merges), reversed(range(len(self._merges))), strict=True))

    def _encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ids_by_text
        if word in ids and self._pre_tokenizer.should_skip_merges(word.startswith("\n")):
            return [ids[word]]
        symbols = merge_symbols(word, self._ranks, " ")
        try:
            return [ids[symbol] for symbol in symbols]
        except KeyError:
            return [
                token
                for symbol in symbols
                for token in ([ids[symbol]] if symbol in ids else self._encode_fallback(symbol))
            ]

    @abstractmethod
    def _encode_fallback(self, symbol: str) -> list[int]:
        """Return the ids for a `symbol` that is not in the vocabulary."""


class ByteLevelBPE(BPE):
    def decode_token(self, token: int) -> bytes:
        return decode_token_bytes(self.vocabulary.tokens[token])

    def _encode_word(self, word: str) -> list[int]:
        return super()._encode_word(word.encode().decode("latin-1").translate(BYTE_TO_CHARACTER))

    def _encode_fallback(self, symbol: str) -> list[int]:
        # Some vocabularies lack rare bytes. llama.cpp keeps only the printable ASCII characters of a missing symbol.
        ids = self.vocabulary.ids_by_text
        return [ids[character] for character in symbol if character.isascii() and character in ids]


class MetaspaceBPE(BPE):
    prepend_schemes = ("never", "first")

    def prepare_first_fragment(self, text: str) -> str:
        return f" {text}" if self.add_space_prefix and not text.startswith((" ", SPACE_MARK)) else text

    def _split_words(self, text: str) -> list[str]:
        lines = super()._split_words(text.replace(" ", SPACE_MARK))
        return [word for line in lines for word in self.vocabulary.word_boundary_pattern.split(line) if word]

    def _encode_fallback(self, symbol: str) -> list[int]:
        return self.vocabulary.encode_byte_tokens(symbol, skip_missing=True)


class CharacterBPE(BPE):
    def decode_token(self, token: int) -> bytes:
        return self.vocabulary.tokens[token].encode()

    def _encode_fallback(self, symbol: str) -> list[int]:
        if self._pre_tokenizer.use_unknown_token:
            return [self.vocabulary.get_unknown_id(None, symbol)]
        return self.vocabulary.encode_byte_tokens(symbol, skip_missing=True)


class WhitespaceBPE(CharacterBPE):
    """Whitespace only separates words, and produces no token."""

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        if (name := vocabulary.read_setting("pre", "")) != "whitespace":
            raise UnsupportedError(
                f"{vocabulary.file.path}: the pre-tokenizer {name!r} is not supported "
                "with the tokenizer model 'whitespace'"
            )
        super().__init__(vocabulary, PRE_TOKENIZERS[name])
        self._lowercase = vocabulary.read_setting("normalizer.lowercase", False)

    def _split_words(self, text: str) -> list[str]:
        return regex.findall(r"\S+", "".join(map(to_lowercase, text)) if self._lowercase else text)
