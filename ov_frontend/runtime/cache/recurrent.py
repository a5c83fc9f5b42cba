"""The recurrent state of convolutions and scans. It has a fixed size, and can be trimmed only to a checkpoint."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import openvino as ov

from op_table.ggml.blocks import Array
from op_table.kernels.state_slots import StateSlots
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.cache.base import Cache, SequenceState


class _Checkpoint(NamedTuple):
    length: int
    state: Array


class RecurrentCache(Cache):
    """Keeps at most one checkpoint for each sequence."""

    def __init__(self, state_sizes: dict[str, int]) -> None:
        self.state_sizes = state_sizes  # the element count of each tensor, for one sequence
        self._checkpoints = weakref.WeakKeyDictionary[SequenceState, _Checkpoint]()

    @abstractmethod
    def read_state(self, sequence: SequenceState) -> Array:
        """Return all the state tensors as one f32 vector, which no later step changes."""

    @abstractmethod
    def write_state(self, sequence: SequenceState, state: Array | None) -> None:
        """Replace the state with a vector from `read_state`, or with zeros if `state` is None."""

    def save_checkpoint(self, sequence: SequenceState) -> None:
        self._checkpoints[sequence] = _Checkpoint(len(sequence.token_ids), self.read_state(sequence))

    def get_reusable_length(self, sequence: SequenceState, length: int) -> int:
        if length == len(sequence.token_ids):
            return length
        checkpoint = self._checkpoints.get(sequence)
        return checkpoint.length if checkpoint and checkpoint.length <= length else 0

    def trim_sequence(self, sequence: SequenceState, length: int) -> None:
        if length < len(sequence.token_ids):
            if not length:
                self._checkpoints.pop(sequence, None)
            self.write_state(sequence, self._checkpoints[sequence].state if length else None)

    def copy_prefix(self, source: SequenceState, destination: SequenceState, length: int) -> None:
        if length:
            if checkpoint := self._checkpoints.get(source):
                self._checkpoints[destination] = checkpoint
            is_current = length == len(source.token_ids)
            self.write_state(destination, self.read_state(source) if is_current else self._checkpoints[source].state)


class SlotCache(RecurrentCache):
    """Holds the states of a step's sequences in adjacent slots, and swaps out the states of all others.

    The slots are double-buffered: a step reads one buffer and writes the other, so a failed step changes nothing, and
    undoing a step copies nothing.
    """

    def __init__(self, state_sizes: dict[str, int], device: Device) -> None:
        super().__init__(state_sizes)
        self._device = device
        self.kernel_slots = StateSlots([*state_sizes.values()])
        self._buffers = self._allocate_buffers(1)  # the one to read, then the one to write
        self._tensors: list[list[ov.Tensor]] = []  # views of the active slots of each buffer
        self._active_sequences: list[weakref.ref[SequenceState]] = []
        self._swapped_states = weakref.WeakKeyDictionary[SequenceState, Array]()

    @property
    def slot_count(self) -> int:
        return len(self._buffers[0][0])

    def bind_sequences(self, request: InferRequest, sequences: list[SequenceState]) -> None:
        if [reference() for reference in self._active_sequences] != sequences:
            self._assign_slots(sequences)
        for name, current, updated in zip(self.state_sizes, *self._tensors, strict=True):
            if name in request.input_names:  # otherwise a kernel reads it from `kernel_slots`
                request.bind_tensor(name, current)
                request.bind_tensor(f"{name}.out", updated)

    def swap_buffers(self) -> None:
        """Make the states that a successful step wrote the current ones."""
        self._buffers.reverse()
        self._tensors.reverse()
        self.kernel_slots.swap_buffers()

    def undo_step(self, sequence: SequenceState) -> None:
        """Restore the state before the last step, which must have succeeded and extended only `sequence`."""
        assert [reference() for reference in self._active_sequences] == [sequence]
        self.swap_buffers()

    def read_state(self, sequence: SequenceState) -> Array:
        for slot, reference in enumerate(self._active_sequences):
            if reference() is sequence:
                return np.concatenate([states[slot] for states in self._buffers[0]])
        state = self._swapped_states.get(sequence)
        return np.zeros(sum(self.state_sizes.values()), "f4") if state is None else state

    def write_state(self, sequence: SequenceState, state: Array | None) -> None:
        if any(reference() is sequence for reference in self._active_sequences):
            self._swap_out_states()
        if state is None:
            self._swapped_states.pop(sequence, None)
        else:
            self._swapped_states[sequence] = state

    def _assign_slots(self, sequences: Sequence[SequenceState]) -> None:
        self._swap_out_states()
        if len(sequences) > self.slot_count:
            self._buffers = self._allocate_buffers(len(sequences))
        ends = np.cumsum(list(self.state_sizes.values()))
        for slot, sequence in enumerate(sequences):
            state = self._swapped_states.get(sequence)
            parts = [0] * len(ends) if state is None else np.split(state, ends[:-1])
            for states, part in zip(self._buffers[0], parts, strict=True):
                states[slot] = part
        active_states = [[states[: len(sequences)] for states in buffer] for buffer in self._buffers]
        self._tensors = [[ov.Tensor(states, shared_memory=True) for states in buffer] for buffer in active_states]
        self.kernel_slots.set_buffers(*active_states)
        self._active_sequences = [weakref.ref(sequence) for sequence in sequences]
        for sequence in sequences:
            self._swapped_states.pop(sequence, None)

    def _swap_out_states(self) -> None:
        for sequence in filter(None, (reference() for reference in self._active_sequences)):
            self._swapped_states[sequence] = self.read_state(sequence)
        self._active_sequences = []

    def _allocate_buffers(self, slot_count: int) -> list[list[Array]]:
        shapes = [(slot_count, size) for size in self.state_sizes.values()]
        return [[self._device.allocate_zeros(ov.Type.f32, shape) for shape in shapes] for _ in range(2)]
