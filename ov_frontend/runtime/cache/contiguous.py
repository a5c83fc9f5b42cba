"""The KV cache of a stateless model: contiguous tensors for each sequence, which a step reads in place."""

import weakref

import numpy as np
import openvino as ov

from op_table.ggml.blocks import Array
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.cache.base import KVCache, SequenceState


class ContiguousKVCache(KVCache):
    """Each tensor is [1, heads, rows, head size]. It is reallocated only when a step needs another row count."""

    def __init__(self, row_shapes: dict[str, list[int]], element_type: str, device: Device) -> None:
        super().__init__(row_shapes)
        self._device = device
        self._element_type = getattr(ov.Type, element_type)
        self._tensors = weakref.WeakKeyDictionary[SequenceState, dict[str, ov.Tensor]]()

    def bind_sequence(self, request: InferRequest, sequence: SequenceState, n_rows: int) -> None:
        """Bind the tensors of `sequence` to `request`, with exactly `n_rows` rows."""
        if n_rows != self._get_capacity(sequence):
            self._reallocate_tensors(sequence, n_rows)
        for name, tensor in self._tensors[sequence].items():
            request.bind_tensor(name, tensor)

    def reserve_rows(self, sequence: SequenceState, n_rows: int) -> None:
        if n_rows > self._get_capacity(sequence):
            self._reallocate_tensors(sequence, n_rows)

    def read_rows(self, name: str, sequence: SequenceState) -> Array:
        if name not in (tensors := self._tensors.get(sequence, {})):
            return np.zeros((0, *self.row_shapes[name]), self._element_type.to_dtype())
        return tensors[name].data[0, :, : len(sequence.token_ids)].swapaxes(0, 1)

    def append_rows(self, name: str, sequence: SequenceState, rows: Array) -> None:
        if len(rows):
            self._tensors[sequence][name].data[0].swapaxes(0, 1)[len(sequence.token_ids) :][: len(rows)] = rows

    def _reallocate_tensors(self, sequence: SequenceState, n_rows: int) -> None:
        tensors = self._tensors.setdefault(sequence, {})
        for name, (n_heads, head_size) in self.row_shapes.items():
            cached = self.read_rows(name, sequence).swapaxes(0, 1)
            array = self._device.allocate_zeros(self._element_type, [1, n_heads, n_rows, head_size])
            array[0, :, : cached.shape[1]] = cached
            tensors[name] = ov.Tensor(array, shared_memory=True)

    def _get_capacity(self, sequence: SequenceState) -> int:
        """The last tensor is reallocated last, so an interrupted reallocation is repeated."""
        return next((tensor.shape[2] for tensor in reversed(self._tensors.get(sequence, {}).values())), 0)
