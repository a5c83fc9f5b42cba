"""Converts matrices to another storage type. This rounds the weights, so `precision="exact"` must not use it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from op_table import ggml
from op_table.ggml.blocks import Array, decode_blocks
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Bytes, Tensor
from op_table.ggml.types import F16, Q8_WIDE, Type
from ov_frontend.formats.checkpoint.quantize import quantize_values

_CHUNK_ELEMENTS = 1 << 16  # small enough to stay in a core's cache


def quantize_matrices(graph: Graph, target_type: Type = Q8_WIDE) -> Graph:
    """Quantize float matrices to 8 bits, which halves the bytes that a memory-bound decode step reads."""
    return _convert_matrices(graph, target_type, lambda values: quantize_values(values.astype("f4"), target_type))


def dequantize_matrices(graph: Graph) -> Graph:
    """Dequantize matrices to f16, so that a large, compute-bound batch does not also decompress them."""
    return _convert_matrices(graph, F16, lambda values: values.astype("f2").view("u1"))


def _convert_matrices(graph: Graph, target_type: Type, encode_values: Callable[[Array], Bytes]) -> Graph:
    view_sources = {node.view_src for node in graph.nodes}
    matrices = {node.src[0] for node in graph.nodes if node.op == "MUL_MAT"} - view_sources

    def convert_tensor(tensor: Tensor) -> Tensor:
        (original,) = tensor.origins
        needs_conversion = tensor.role == "weight" and tensor.type.is_quantized != target_type.is_quantized
        if original not in matrices or not needs_conversion or ggml.to_int(tensor.ne[0]) % target_type.block_size:
            return tensor
        read_data = partial(_transcode_matrix, original, encode_values)
        leaf = ggml.new_tensor(target_type, tensor.ne, tensor.name, role="weight", data=read_data)
        return replace(leaf, origins=tensor.origins)

    return graph.map_tensors(convert_tensor)


def _transcode_matrix(matrix: Tensor, encode_values: Callable[[Array], Bytes]) -> Bytes:
    blocks = matrix.read_bytes().reshape(-1, matrix.type.block_bytes)
    step = _CHUNK_ELEMENTS // matrix.type.block_size
    chunks = (decode_blocks(matrix.type, blocks[start : start + step]) for start in range(0, len(blocks), step))
    with np.errstate(all="ignore"):  # a corrupt weight propagates to the outputs, so a warning adds nothing
        return np.concatenate([*map(encode_values, chunks)])
