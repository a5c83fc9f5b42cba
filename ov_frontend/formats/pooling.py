"""Pooling types, which reduce token embeddings to one vector, with their GGUF values."""

from enum import IntEnum


class Pooling(IntEnum):
    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4
