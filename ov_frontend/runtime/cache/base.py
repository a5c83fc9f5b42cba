"""The interfaces of caches. Each cache holds its data for a sequence until the sequence is dropped."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from op_table.ggml.blocks import Array


@dataclass(eq=False, slots=True, weakref_slot=True)
class SequenceState:
    """The key of one sequence in every cache."""

    token_ids: list[int] = field(default_factory=list)  # the tokens whose results the caches hold


class Cache(ABC):
    """Each method is called before `token_ids` changes."""

    def get_reusable_length(self, sequence: SequenceState, length: int) -> int:
        """Return the largest length, up to `length`, that `sequence` can be trimmed to."""
        return length

    @abstractmethod
    def trim_sequence(self, sequence: SequenceState, length: int) -> None:
        """Discard everything after the first `length` tokens. `length` must be reusable."""

    @abstractmethod
    def copy_prefix(self, source: SequenceState, destination: SequenceState, length: int) -> None:
        """Give the empty `destination` the first `length` tokens of `source`. `length` must be reusable."""


class KVCache(Cache):
    """Keys and values, with one row for each token."""

    def __init__(self, row_shapes: dict[str, list[int]]) -> None:
        self.row_shapes = row_shapes  # [heads, head size], by the name of each key or value tensor

    def trim_sequence(self, sequence: SequenceState, length: int) -> None:
        """The next step overwrites the rows after `length`."""

    def copy_prefix(self, source: SequenceState, destination: SequenceState, length: int) -> None:
        self.reserve_rows(destination, length)
        for name in self.row_shapes:
            self.append_rows(name, destination, self.read_rows(name, source)[:length])

    @abstractmethod
    def reserve_rows(self, sequence: SequenceState, n_rows: int) -> None:
        """Make the rows of `sequence` writable up to `n_rows`."""

    @abstractmethod
    def read_rows(self, name: str, sequence: SequenceState) -> Array:
        """Return [tokens, heads, head size], in f16 or f32."""

    @abstractmethod
    def append_rows(self, name: str, sequence: SequenceState, rows: Array) -> None:
        """Write `rows`, which must be reserved, after the rows of `sequence.token_ids`."""


def get_common_prefix_length(first: list[int], second: list[int]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))
