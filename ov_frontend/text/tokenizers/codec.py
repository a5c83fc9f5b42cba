"""The interface of a tokenizer algorithm: it encodes ordinary text, and decodes an ordinary token to bytes."""

from abc import ABC, abstractmethod

from op_table.errors import InputError
from ov_frontend.text.tokenizers.words import SPACE_MARK
from ov_frontend.text.vocabulary import TokenizerVocabulary


class Codec(ABC):
    """The class attributes are the algorithm's defaults for keys that are absent from the metadata."""

    bos: int | None = None
    eos: int | None = None
    add_bos = add_eos = add_sep = False
    add_space_prefix = False
    clean_spaces = False
    fixed_flags: tuple[str, ...] = ()  # the metadata keys that llama.cpp ignores in favor of the default

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        self.vocabulary = vocabulary

    def read_flag(self, key: str, default: bool) -> bool:
        return default if key in self.fixed_flags else self.vocabulary.read_setting(key, default)

    def get_boundary_tokens(self) -> tuple[int | None, int | None]:
        """Return the ids of the tokens that are added before and after a text."""
        return self.vocabulary.get_token_id("bos", self.bos), self.vocabulary.get_token_id("eos", self.eos)

    def prepare_first_fragment(self, text: str) -> str:
        """Return the string to encode for `text`, the fragment at offset 0 of the input."""
        return text

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, which contains no special token."""

    def decode_token(self, token: int) -> bytes:
        """Return the bytes of `token`, which is not a special token."""
        return self.vocabulary.tokens[token].replace(SPACE_MARK, " ").encode()


class IdOnlyCodec(Codec):
    """The `test` tokenizer model. It cannot encode text and, like llama.cpp, decodes a token to its hexadecimal id."""

    def encode_text(self, text: str) -> list[int]:
        raise InputError(f"{self.vocabulary.file.path} has no tokenizer, so it accepts only token ids, not text")

    def decode_token(self, token: int) -> bytes:
        return b"%x" % token
