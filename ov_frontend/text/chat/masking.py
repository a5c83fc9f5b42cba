"""Distinguishes control tokens in message text from those that the template emits.

Before rendering, the first character of each control token in a message is replaced by a placeholder. The rendered text
then contains only the template's control tokens, and unmasking restores the original with every offset unchanged.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from op_table.errors import InputError
from ov_frontend.text.chat.messages import is_list

# CJK Extension B ideographs are caseless and printable, so `upper`, `trim` and `repr` do not change them.
_PLACEHOLDER_CODE_POINTS = range(0x20000, 0x2A6D7)


class ControlTokenMask:
    def __init__(self, tokens: Sequence[str], input_text: str) -> None:
        self._tokens = tokens
        used_characters = set(input_text)
        unused_characters = (
            character for character in map(chr, _PLACEHOLDER_CODE_POINTS) if character not in used_characters
        )
        initials = sorted({token[0] for token in tokens})
        self._placeholders = dict(zip(initials, unused_characters, strict=False))
        if len(self._placeholders) < len(initials):
            raise InputError(
                "cannot mask control tokens: messages contain too many distinct CJK Extension B ideographs"
            )

    def mask_tokens(self, text: str) -> str:
        """Mask each complete control token in `text`."""
        if any(initial in text for initial in self._placeholders):
            for token in self._tokens:
                while token in text:  # repeats if occurrences of the token overlap
                    text = text.replace(token, self._placeholders[token[0]] + token[1:])
        return text

    def mask_initials(self, text: str) -> str:
        """Mask every character that can begin a control token, so that concatenation cannot form one."""
        for initial, placeholder in self._placeholders.items():
            text = text.replace(initial, placeholder)
        return text

    def unescape_placeholders(self, rendered: str) -> str:
        """Restore the placeholders that `tojson(ensure_ascii=True)` escaped."""
        for placeholder in self._placeholders.values():
            rendered = rendered.replace(json.dumps(placeholder)[1:-1], placeholder)
        return rendered

    def unmask_text(self, rendered: str) -> str:
        for initial, placeholder in self._placeholders.items():
            rendered = rendered.replace(placeholder, initial)
        return rendered


def map_strings(function: Callable[[str], str], value: Any, max_depth: int = 200) -> Any:
    """Return a deep copy of the JSON-like `value`, with `function` applied to each string and key."""
    if max_depth < 0:  # the depth that Python's recursion limit allows varies by version
        raise RecursionError
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {map_strings(function, key): map_strings(function, item, max_depth - 1) for key, item in value.items()}
    if is_list(value):
        return [map_strings(function, item, max_depth - 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(f"messages, tools and template_args must contain only JSON data, not {type(value).__name__}")
