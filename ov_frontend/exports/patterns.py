"""Converts regular expressions and character maps to the formats that OpenVINO Tokenizers reads."""

import re
from collections.abc import Mapping

import numpy as np

_PATTERN_TOKEN = re.compile(r"\\[pPx]\{\w+\}|\\.|--|&&|.", re.DOTALL)
_IS_VALUE = 1 << 31
_HAS_LEAF = 1 << 8


def to_pcre(pattern: str) -> str:
    """Convert `pattern` to PCRE2, which has a different code point escape and no set operators."""
    pattern = re.sub(r"\\u(\w{4})|\\U(\w{8})", lambda match: rf"\x{{{match[1] or match[2]}}}", pattern)
    items = _PATTERN_TOKEN.findall(pattern)[::-1]
    parts = []
    while items:
        item = items.pop()
        parts.append(_convert_character_class(items) if item == "[" else item)
    return "".join(parts)


def _convert_character_class(items: list[str]) -> str:
    """Pop the rest of a character class from `items` and convert it. An operand is a nested class or a member list."""
    operands = [""]
    operators = []
    while (item := items.pop()) != "]":
        if item in ("--", "&&"):
            operators.append("!" if item == "--" else "=")
            operands.append("")
        else:
            operands[-1] += f"(?:{_convert_character_class(items)})" if item == "[" else item
    first, *others = (text if text.startswith("(?:") else f"[{text}]" for text in operands)
    lookaheads = "".join(f"(?{operator}{other})" for operator, other in zip(operators, others, strict=True))
    return f"(?:{lookaheads}{first})" if lookaheads else first


def escape_literal(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z_\x80-\U0010ffff]", lambda match: rf"\x{{{ord(match[0]):x}}}", text)


def serialize_character_map(rules: Mapping[str, str]) -> bytes:
    """Serialize `rules`, whose keys are single characters, as the double-array trie that `CharacterMap` reads.

    The children of each node occupy one block of 256 units.
    """
    encoded_rules = {key.encode(): value.encode() + b"\0" for key, value in rules.items()}
    prefixes = sorted({key[:end] for key in encoded_rules for end in range(len(key))})
    bases = {prefix: 256 * block for block, prefix in enumerate(prefixes, 1)}
    first_value_index = 256 * (len(prefixes) + 1)
    bases |= {key: index for index, key in enumerate(encoded_rules, first_value_index)}
    units = np.full(
        first_value_index + -(-len(encoded_rules) // 256) * 256, _IS_VALUE, "<u4"
    )  # a value unit matches no input byte
    units[0] = bases[b""] << 10
    for node in bases.keys() - {b""}:
        index = bases[node[:-1]] ^ node[-1]
        units[index] = (index ^ bases[node]) << 10 | _HAS_LEAF * (node in encoded_rules) | node[-1]
    units[first_value_index:][: len(encoded_rules)] |= np.cumsum([0, *map(len, encoded_rules.values())], dtype="<u4")[
        :-1
    ]
    return units.nbytes.to_bytes(4, "little") + units.tobytes() + b"".join(encoded_rules.values())
