"""The description of the GGUF file to write, which is built without reading the checkpoint's weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TensorMapping:
    """Maps the checkpoint tensor `source` to the GGUF tensor `name`. `shape` is outermost first."""

    name: str
    source: str
    shape: tuple[int, ...]
    interleaved_head_size: int | None = None  # rows per head, whose two halves are interleaved for ggml's RoPE
    tied_to: str | None = None  # the checkpoint tensor that is used if `source` is absent or equal to it
    keep_8_bit: bool = False  # use Q8_0 in a 4-bit file
    keep_f32: bool = False
    is_transposed: bool = False  # the checkpoint stores the input dimension outermost
    skipped_rows: int = 0  # leading rows of `source` that are dropped
    scale: float = 1

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else (self.shape[0] + self.skipped_rows, *self.shape[1:])


@dataclass(frozen=True)
class Plan:
    architecture: str
    metadata: dict[str, Any]
    tensors: list[TensorMapping]
    computed_tensors: dict[str, NDArray[np.float32]]
    ignored_tensors: re.Pattern[str]  # matches the checkpoint tensors that are safe to omit
    normalize_name: Callable[[str], str] = str  # maps a checkpoint tensor name to a `TensorMapping.source`
