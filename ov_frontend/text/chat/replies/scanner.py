"""Matches tag patterns in a text that is still being generated.

A pattern is literal text, in which a space matches any whitespace and `$field` matches an entry of `_FIELDS`.
A reader is a generator that yields whenever it needs more text, so its result does not depend on token boundaries.
"""

__lazy_modules__ = ["regex"]

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import NamedTuple

import regex

from ov_frontend.text.special_tokens import SpecialTokens

type Reader[T] = Generator[None, None, T]
type Writer = Callable[[str], object]

_FIRST_PLACEHOLDER = 0xDC00  # a lone surrogate, which decoded text never contains
_DELIMITERS = r"""\s<>"'()\[\]{},\udc00-\udfff"""
_WORD = rf"[^{_DELIMITERS}]{{1,256}}?(?=[{_DELIMITERS}]|:\d)"
_FIELDS = {
    " ": r"\s*",
    "$name": f"(?P<name>{_WORD})",
    "$type": f"(?P<type>{_WORD})",
    "$word": _WORD,
    "$key": r'(?P<key>[^\n<>"\udc00-\udfff]{1,256}?)',
    "$literal": r"(?P<key>[\w.+-]+)(?=[^\w.+-])",
    "$escape": r"(?P<key>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2})",
    "$character": r"(?P<key>[\s\S])",
}
_FIELD = re.compile(f"({'|'.join(map(re.escape, _FIELDS))})")


class MalformedCallError(Exception):
    """The text after a call's opening tag is not a valid call."""


class Tag(NamedTuple):
    pattern: str
    start: int
    name: str = ""
    key: str = ""
    type: str = ""


class TagTokens:
    """The control tokens in a format's `patterns`. Each is scanned as one placeholder character.

    Ordinary tokens with the same text therefore do not match the pattern.
    """

    def __init__(self, special_tokens: SpecialTokens, patterns: Iterable[str]) -> None:
        pattern_text = "\0".join(patterns)
        tokens = [
            token for token in special_tokens.by_descending_length if token.is_structural and token.text in pattern_text
        ]
        self.placeholders = {token.id: chr(_FIRST_PLACEHOLDER + index) for index, token in enumerate(tokens)}
        self._texts = {ord(self.placeholders[token.id]): token.text for token in tokens}
        self._deletions = dict.fromkeys(self._texts)
        self.compile_pattern = lru_cache(1024)(self._compile_pattern)
        self.compile_initials = lru_cache(1024)(self._compile_initials)

    def insert_placeholders(self, pattern: str) -> str:
        for code_point, text in self._texts.items():
            pattern = pattern.replace(text, chr(code_point))
        return pattern

    def expand_placeholders(self, text: str) -> str:
        return text.translate(self._texts)

    def remove_placeholders(self, text: str) -> str:
        return text.translate(self._deletions)

    def starts_with_control_token(self, pattern: str) -> bool:
        return pattern.startswith(tuple(self._texts.values()))

    def _compile_pattern(self, pattern: str) -> regex.Pattern[str]:
        return _compile_fields(self.insert_placeholders(pattern))

    def _compile_initials(self, patterns: tuple[str, ...]) -> re.Pattern[str]:
        return re.compile("|".join({re.escape(self.insert_placeholders(pattern)[0]) for pattern in patterns}) or "(?!)")


@lru_cache(4096)
def _compile_fields(pattern: str) -> regex.Pattern[str]:
    return regex.compile("".join(_FIELDS.get(part) or re.escape(part) for part in _FIELD.split(pattern)))


class Scanner:
    def __init__(self, tokens: TagTokens) -> None:
        self.tokens = tokens
        self.text = ""
        self.position = 0
        self.is_finished = False  # whether `text` is complete

    def match_tag(self, *patterns: str) -> Reader[Tag | None]:
        """Consume the first of `patterns` that matches at the current position."""
        for pattern in patterns:
            match_text = self.tokens.compile_pattern(pattern).match
            while (match := match_text(self.text, self.position, partial=not self.is_finished)) and match.partial:
                yield
            if match:
                self.position = match.end()
                return Tag(pattern, match.start(), **match.groupdict())
        return None

    def expect_tag(self, *patterns: str) -> Reader[Tag]:
        if not (tag := (yield from self.match_tag(*patterns))):
            raise MalformedCallError
        return tag

    def read_whitespace(self) -> Reader[str]:
        start = self.position
        while True:
            self.position = len(self.text) - len(self.text[self.position :].lstrip())
            if self.position < len(self.text) or self.is_finished:
                return self.text[start : self.position]
            yield

    def read_until_tag(self, patterns: tuple[str, ...], write: Writer) -> Reader[Tag | None]:
        """Pass text to `write` up to the next tag, and consume that. Each pattern must start with literal text."""
        find_initial = self.tokens.compile_initials(patterns).search
        while True:
            initial = find_initial(self.text, self.position)
            end = initial.start() if initial else len(self.text)
            if end > self.position:
                write(self.text[self.position : end])
                self.position = end
            if initial:
                if tag := (yield from self.match_tag(*patterns)):
                    return tag
                write(initial[0])
                self.position += 1
            elif self.is_finished:
                return None
            else:
                yield
