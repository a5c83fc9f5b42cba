"""The byte-to-character mapping of byte-level BPE vocabularies."""

# A printable byte maps to its Latin-1 character. The other bytes map to U+0100 onward, in order.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_TO_CHARACTER = [
    chr(0x100 + _UNPRINTABLE_BYTES.index(byte) if byte in _UNPRINTABLE_BYTES else byte) for byte in range(256)
]
_CHARACTER_TO_BYTE = {character: bytes([byte]) for byte, character in enumerate(BYTE_TO_CHARACTER)}


def decode_token_bytes(token: str) -> bytes:
    """Return the bytes that `token` encodes. A character outside the mapping is encoded as UTF-8."""
    return b"".join([_CHARACTER_TO_BYTE.get(character) or character.encode() for character in token])
