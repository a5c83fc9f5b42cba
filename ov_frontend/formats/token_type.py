"""Token types, which have the same values in GGUF and SentencePiece."""

from enum import IntEnum


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6
