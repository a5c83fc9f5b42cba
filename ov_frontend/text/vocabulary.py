"""A GGUF file's token list, and the metadata that all tokenizer algorithms share."""

import logging
import re
from functools import cached_property

from op_table.errors import FormatError, InputError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.token_type import TokenType
from ov_frontend.text.tokenizers.words import SPACE_MARK

log = logging.getLogger(__name__)


class TokenizerVocabulary:
    """Validates the token arrays on construction and indexes them on first use. Keys omit `tokenizer.ggml.`."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.tokens = self.read_array("tokens", str)
        self.types = self._read_per_token_array("token_type", int, TokenType.NORMAL)

    @cached_property
    def ids_by_text(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def word_boundary_pattern(self) -> re.Pattern[str]:
        """Matches before each `SPACE_MARK` that no token spans, so splitting there does not change the ids."""
        spanning_tokens = [token for token in self.tokens if SPACE_MARK in token[1:]]
        preceding_characters = {SPACE_MARK}.union(
            *(re.findall(f"(?s).(?={SPACE_MARK})", token) for token in spanning_tokens)
        )
        return re.compile(f"(?={SPACE_MARK})(?<![{re.escape(''.join(preceding_characters))}])")

    def read_scores(self) -> list[float]:
        return self._read_per_token_array("scores", float, 0.0)

    def read_setting[T](self, key: str, default: T) -> T:
        return self.file.get_metadata(f"tokenizer.ggml.{key}", type(default), default)

    def read_array[T](self, key: str, element_type: type[T]) -> list[T]:
        values = self.file.get_metadata(f"tokenizer.ggml.{key}", list)
        # A GGUF array has one element type, so only the first item is checked. Integers are accepted as floats.
        if values and not isinstance(values[0], (int, float) if element_type is float else element_type):
            raise FormatError(f"{self.file.path}: tokenizer.ggml.{key} must be an array of {element_type.__name__}")
        return values

    def _read_per_token_array[T](self, key: str, element_type: type[T], default: T) -> list[T]:
        if f"tokenizer.ggml.{key}" not in self.file.metadata:
            return [default] * len(self.tokens)
        values = self.read_array(key, element_type)
        if len(values) < len(self.tokens):
            raise FormatError(
                f"{self.file.path}: tokenizer.ggml.{key} has {len(values)} entries for {len(self.tokens)} tokens"
            )
        return values

    def read_blob(self, key: str) -> bytes:
        """Return the int8 or uint8 array `key` as bytes, or empty bytes if the key is absent."""
        values = self.read_array(key, int) if f"tokenizer.ggml.{key}" in self.file.metadata else []
        return bytes([value & 0xFF for value in values])

    def list_text_token_ids(self) -> list[int]:
        """Return the ids that ordinary text can encode to, which excludes control tokens."""
        text_types = {TokenType.NORMAL, TokenType.USER_DEFINED}
        return [token for token in range(len(self.tokens)) if self.types[token] in text_types]

    def encode_byte_tokens(self, text: str, skip_missing: bool = False) -> list[int]:
        """Return the ids of the `<0xNN>` tokens for the UTF-8 bytes of `text`."""
        token_texts = [f"<0x{byte:02X}>" for byte in text.encode()]
        ids = [self.ids_by_text[token_text] for token_text in token_texts if token_text in self.ids_by_text]
        if len(ids) < len(token_texts) and not skip_missing:
            raise self._make_encoding_error(text)
        return ids

    def get_unknown_id(self, default: int | None, text: str) -> int:
        """Return the unknown token's id, or raise an InputError that quotes `text` if there is no such token."""
        if (token := self.get_token_id("unknown", default)) is None:
            raise self._make_encoding_error(text)
        return token

    def _make_encoding_error(self, text: str) -> InputError:
        return InputError(f"the vocabulary of {self.file.path} cannot encode {text[:80]!r}")

    def get_token_id(self, role: str, default: int | None = None) -> int | None:
        """Return the token id for a `role` such as `bos`, else `default`. An out-of-range id is treated as absent."""
        declared_id = self.read_setting(f"{role}_token_id", -1)
        if declared_id >= len(self.tokens):
            log.debug("%s: the %s token %d is outside the vocabulary", self.file.path, role, declared_id)
        candidates = (declared_id, default)
        return next((token for token in candidates if token is not None and 0 <= token < len(self.tokens)), None)
