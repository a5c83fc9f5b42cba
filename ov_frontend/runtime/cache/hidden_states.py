"""The final hidden states of a model's sequences, which are the inputs of its draft head."""

import weakref
from dataclasses import dataclass, field

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.runtime.cache.base import Cache, SequenceState

_MAX_F16 = float(np.finfo("f2").max)
_NO_ROWS = np.zeros((0, 1), "f2")  # it broadcasts to any width


@dataclass
class DraftHeadState:
    inputs: Array  # row i is the hidden state of token i - 1, in f16; row 0 is zeros
    # The head's most recent sequence for these tokens. It may be shorter, or continue with other tokens.
    sequence: SequenceState = field(default_factory=SequenceState)


class HiddenStateCache(Cache):
    """Keeps every row, so that the head can start late, skip steps, and continue any prefix."""

    def __init__(self) -> None:
        self._states = weakref.WeakKeyDictionary[SequenceState, DraftHeadState]()

    def get_state(self, sequence: SequenceState) -> DraftHeadState:
        return self._states.setdefault(sequence, DraftHeadState(_NO_ROWS))

    def append_rows(self, sequence: SequenceState, rows: Array) -> None:
        """Store the hidden states of the tokens after `sequence.token_ids`."""
        state = self.get_state(sequence)
        start = len(sequence.token_ids) + 1
        end = start + len(rows)
        if end > len(state.inputs):
            inputs = np.zeros((2 * end, rows.shape[1]), "f2")  # unwritten pages take no memory
            inputs[: len(state.inputs)] = state.inputs
            state.inputs = inputs
        state.inputs[start:end] = rows.clip(-_MAX_F16, _MAX_F16)

    def trim_sequence(self, sequence: SequenceState, length: int) -> None:
        """The rows after `length` stay until they are overwritten: the head reads them before a replay."""

    def copy_prefix(self, source: SequenceState, destination: SequenceState, length: int) -> None:
        state = self.get_state(source)
        self._states[destination] = DraftHeadState(state.inputs[: length + 1].copy(), state.sequence)
