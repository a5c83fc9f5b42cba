"""SentencePiece's precompiled character map: normalization rules such as NFKC, stored as a trie over UTF-8 bytes."""

import struct
from functools import cached_property

from op_table.errors import FormatError

# The bit fields of a 32-bit trie unit, in the darts-clone library's layout.
_LABEL_MASK = 0x800000FF
_HAS_LEAF_BIT = 0x100
_WIDE_OFFSET_BIT = 0x200
_VALUE_MASK = 0x7FFFFFFF


class CharacterMap:
    """`blob` contains the trie's size in bytes, the trie, and the null-terminated replacement strings."""

    def __init__(self, blob: bytes, path: object) -> None:
        self._error_message = f"{path}: tokenizer.ggml.precompiled_charsmap is corrupt"
        trie_size = int.from_bytes(blob[:4], "little")
        if not 4 <= trie_size < len(blob) - 4:
            raise FormatError(self._error_message)
        self._trie = blob[4 : 4 + trie_size]
        self._replacements = blob[4 + trie_size :]

    def normalize_text(self, text: str) -> str:
        """Return `text` with the longest match at each offset replaced, from left to right."""
        try:
            return self._replace_matches(text.encode()).decode()
        except IndexError, ValueError:
            raise FormatError(self._error_message) from None

    @cached_property
    def _units(self) -> tuple[int, ...]:
        return struct.unpack_from(f"<{len(self._trie) // 4}I", self._trie)

    @cached_property
    def _offsets(self) -> list[int]:
        return [unit >> 10 << (8 if unit & _WIDE_OFFSET_BIT else 0) for unit in self._units]

    def _replace_matches(self, source: bytes) -> bytearray:
        units = self._units
        offsets = self._offsets
        output = bytearray()
        n_consumed = 0
        for start in range(len(source)):
            if start < n_consumed:
                continue
            node = offsets[0]
            end = start
            last_match = None
            while end < len(source) and (byte := source[end]) and units[node ^ byte] & _LABEL_MASK == byte:
                child = node ^ byte
                end += 1
                node = child ^ offsets[child]
                if units[child] & _HAS_LEAF_BIT:
                    last_match = end, units[node] & _VALUE_MASK
            if last_match:
                output += source[n_consumed:start]
                n_consumed, offset = last_match
                output += self._replacements[offset : self._replacements.index(0, offset)]
        return output + source[n_consumed:]
