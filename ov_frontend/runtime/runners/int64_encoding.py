"""Dictionary encoding of 64-bit integers, for plugins that compute them in 32 bits.

ggml only copies i64 values or uses them as row indices, so any other value can be replaced by a negative code.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from op_table.errors import UnsupportedError
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import I64

_DATA_MOVEMENT_OPS = {"CPY", "CONT", "DUP", "CONCAT", "REPEAT", "GET_ROWS", "SET", "SET_ROWS"}


@dataclass(frozen=True)
class Int64Dictionary:
    values: Array  # sorted; the code of `values[index]` is `~index`

    def encode_int64(self, array: Array) -> Array:
        return np.where(np.isin(array, self.values), ~np.searchsorted(self.values, array), array)

    def decode_int64(self, array: Array) -> Array:
        return np.where(array < 0, self.values.take(~array, mode="clip"), array)

    def encode_weights(self, graph: Graph) -> Graph:
        def encode_tensor(tensor: Tensor) -> Tensor:
            if tensor.type == I64 and tensor.role == "weight":
                tensor.data = self.encode_int64(tensor.read_bytes().view("i8")).view("u1")
            return tensor

        return graph.map_tensors(encode_tensor)


def create_int64_dictionary(graph: Graph, inputs: Mapping[Tensor, Array]) -> Int64Dictionary | None:
    """Return None if every i64 value fits in 32 bits."""
    leaves = [leaf for leaf in graph.leaves if leaf.type == I64]
    arrays = [inputs[leaf].ravel() if leaf in inputs else leaf.read_bytes().view("i8") for leaf in leaves]
    values = np.concatenate([np.zeros(0, "i8"), *arrays])
    if np.array_equal(values, values.astype("i4")):
        return None
    for node in graph.nodes:
        if node.is_compute_op and any(source and source.type == I64 for source in node.src):
            is_cast = (node.type == I64) != (node.src[0] is not None and node.src[0].type == I64)
            if is_cast or node.op not in _DATA_MOVEMENT_OPS:
                raise UnsupportedError(f"{node!r} computes on integers that need more than 32 bits")
    return Int64Dictionary(np.unique(values[(values < 0) | (values >= 2**31)]))
