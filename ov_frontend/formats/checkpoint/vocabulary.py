"""A checkpoint's base vocabulary, before added and special tokens are applied."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ov_frontend.formats.token_type import TokenType


class VocabularyToken(NamedTuple):
    text: str
    token_type: TokenType = TokenType.NORMAL
    score: float = 0.0


@dataclass(frozen=True)
class CheckpointVocabulary:
    """Tokens by id, and the `tokenizer.ggml.*` metadata that configures tokenization."""

    tokens: dict[int, VocabularyToken]
    metadata: dict[str, Any]
