"""Word-level helpers that the tokenizer algorithms share."""

from collections.abc import Callable, Iterable
from functools import lru_cache

SPACE_MARK = "▁"

_MAX_CACHED_WORD_LENGTH = 64
_CACHE_CAPACITY = 1 << 16


class WordCache:
    """Caches the token ids of short words, because most words in a text are repeats."""

    def __init__(self, encode_word: Callable[[str], list[int]]) -> None:
        self._encode_uncached = encode_word
        self._encode_cached = lru_cache(_CACHE_CAPACITY)(encode_word)

    def encode_words(self, words: Iterable[str]) -> list[int]:
        encode_uncached = self._encode_uncached
        encode_cached = self._encode_cached
        ids: list[int] = []
        for word in words:
            ids += encode_cached(word) if len(word) <= _MAX_CACHED_WORD_LENGTH else encode_uncached(word)
        return ids


def to_lowercase(character: str) -> str:
    """Return `character` in lowercase as exactly one character, as llama.cpp does."""
    return character.lower()[0]
