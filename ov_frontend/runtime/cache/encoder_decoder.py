"""T5's cross-attention and self-attention caches. Sequences of any lengths are padded into one batch."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from op_table.ggml.blocks import Array
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.shape_buckets import round_cache_rows
from ov_frontend.runtime.cache.base import SequenceState


@dataclass(eq=False)
class _Entry:
    """Each array is [tensors, heads, rows, head size]."""

    cross_attention: Array
    self_attention: Array
    n_encoder_tokens: int


class EncoderDecoderCache:
    """Its rows depend on the encoder's input, so sequences share no prefix."""

    def __init__(
        self, request: InferRequest, device: Device, context: int, cross_names: list[str], self_names: list[str]
    ) -> None:
        self._request = request
        self._device = device
        self._context = context
        self._cross_names = cross_names
        self._self_names = self_names
        self._entries = weakref.WeakKeyDictionary[SequenceState, _Entry]()
        self._bound_entries: list[_Entry] = []  # their arrays are views of the request's inputs

    def __contains__(self, sequence: SequenceState) -> bool:
        return sequence in self._entries

    def add_sequence(self, sequence: SequenceState, cross_attention: Array) -> None:
        self._entries[sequence] = _Entry(cross_attention, cross_attention[:, :, :0], cross_attention.shape[2])

    def bind_sequences(self, sequences: Sequence[SequenceState], lengths: Sequence[int]) -> Array:
        """Bind `sequences`, which have `lengths` cached rows, and return their encoder attention mask."""
        entries = [self._entries[sequence] for sequence in sequences]
        is_full = any(length == entry.self_attention.shape[2] for entry, length in zip(entries, lengths, strict=True))
        if is_full or self._bound_entries != entries:
            self._assign_slots(entries, lengths)
        return np.arange(entries[0].cross_attention.shape[2]) < [[entry.n_encoder_tokens] for entry in entries]

    def store_new_rows(self, row_indices: Sequence[int]) -> None:
        """Copy the request's new self-attention row of each bound sequence to its index in `row_indices`."""
        new_rows = np.stack([self._request[f"{name}.out"] for name in self._self_names], 1)
        for entry, index, rows in zip(self._bound_entries, row_indices, new_rows, strict=True):
            entry.self_attention[:, :, index] = rows[:, :, 0]

    def _assign_slots(self, entries: list[_Entry], lengths: Sequence[int]) -> None:
        self._bound_entries = []
        cross_rows = [entry.cross_attention[:, :, : entry.n_encoder_tokens] for entry in entries]
        self_rows = [entry.self_attention[:, :, :length] for entry, length in zip(entries, lengths, strict=True)]
        cross_batch = self._bind_batch(self._cross_names, cross_rows, free_rows=0)
        self_batch = self._bind_batch(self._self_names, self_rows, free_rows=1)
        for slot, entry in enumerate(entries):
            entry.cross_attention = cross_batch[:, slot]
            entry.self_attention = self_batch[:, slot]
        self._bound_entries = entries

    def _bind_batch(self, names: list[str], arrays: list[Array], free_rows: int) -> Array:
        """Copy `arrays` into one [tensors, sequences, heads, rows, head size] array, and bind its tensors."""
        _, n_heads, _, head_size = arrays[0].shape
        required_rows = max(array.shape[2] for array in arrays) + free_rows
        n_rows = self._context if self._device.static else round_cache_rows(required_rows)
        element_type = self._request.compiled_model.input(names[0]).element_type
        batch = self._device.allocate_tensor(element_type, (len(names), len(arrays), n_heads, n_rows, head_size)).data
        batch[...] = 0
        for slot, array in enumerate(arrays):
            batch[:, slot, :, : array.shape[2]] = array
        for name, array in zip(names, batch, strict=True):
            self._request.bind_tensor(name, ov.Tensor(array, ov.Shape(array.shape), element_type))
        return batch
