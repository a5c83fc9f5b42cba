"""The current value of each tensor of a graph, while the converter processes its nodes in order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from op_table import access
from op_table.emit import full
from op_table.ggml.blocks import Array, decode_blocks
from op_table.ggml.geometry import View
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.kernels.matrix import KernelMatrix, MatrixShape, pack_matrix
from op_table.kernels.selection import find_kernel, load_kernel
from op_table.kernels.weight_formats import WeightFormat
from op_table.numerics import get_port_type
from op_table.target import Target
from op_table.value import Value
from op_table.weights.decompression import PackedWeight, create_dense_constant, pack_weight
from ov_frontend.translate.buffers import AppendBuffer, Buffer, split_into_regions

# A cache of converted weights. Models that are translated with the same dict share their constants' memory.
ConstantCache = dict[Hashable, Any]


class Memory:
    def __init__(self, graph: Graph, target: Target, constants: ConstantCache) -> None:
        self._target = target
        self._constants = constants
        self.buffers: dict[Tensor, Buffer | AppendBuffer] = {}
        self.shared_values: dict[Hashable, Any] = {}
        self._accesses = _collect_mutable_leaf_accesses(graph)
        for leaf in self._accesses:
            if leaf.role == "weight":
                self.define_tensor(leaf, [create_dense_constant(leaf)])

    def define_tensor(self, tensor: Tensor, values: Sequence[Value]) -> None:
        """Create the buffer of `tensor`, which must own its memory, from the consecutive `values`."""
        view = tensor.elements
        if not view.is_dense:
            (value,) = values
            values = [access.write_view(full([view.end], 0, value.dtype), view, value)]
        if tensor in self._accesses:
            values = split_into_regions(values[0], self._accesses[tensor])
        self.buffers[tensor] = Buffer(values, always_scatter=tensor.cache == "slots")

    def write_tensor(self, tensor: Tensor, value: Value) -> None:
        self._get_buffer(tensor).write_view(tensor.elements, value)

    def read_tensor(self, tensor: Tensor) -> Value:
        if tensor.size == 0:
            return full(tensor.shape, 0, get_port_type(tensor.type))
        if not self._is_constant(tensor):
            return self._get_buffer(tensor).read_view(tensor.elements)
        if _has_symbols(tensor):
            return access.read_view(self.read_tensor(tensor.owner), tensor.elements)
        if packed_weight := self.get_packed_weight(tensor):
            return packed_weight.decompress_weight()
        return self._get_constant(tensor, create_dense_constant)

    def get_packed_weight(self, tensor: Tensor) -> PackedWeight | None:
        if tensor.type.block_size == 1 or tensor.size == 0 or not self._is_constant(tensor) or _has_symbols(tensor):
            return None
        return self._get_constant(tensor, lambda weight: pack_weight(weight, self._target))

    def has_kernel(self, node: Tensor) -> bool:
        kernel = find_kernel(node, self._target.instruction_set)
        return bool(kernel and (weight := node.src[0]) and self._is_constant(weight))

    def get_kernel_matrix(self, weight: Tensor) -> KernelMatrix:
        isa = self._target.instruction_set
        kernel = load_kernel(WeightFormat(weight.type, isa)) if isa else None
        assert kernel

        def pack_for_kernel(weight: Tensor) -> KernelMatrix:
            data = pack_matrix(kernel.format, weight.read_blocks()[0])
            return KernelMatrix(kernel, MatrixShape.from_tensor(weight), data)

        return self._get_constant(weight, pack_for_kernel, kernel)

    def get_float_array(self, weight: Tensor) -> Array:
        """It is a copy, so a change to the model's file cannot affect it."""
        return self._get_constant(
            weight, lambda _: np.array(decode_blocks(weight.type, weight.read_blocks()), "f4"), "f32"
        )

    def keep_alive(self, owner: object) -> None:
        self._constants[id(owner)] = owner

    def _get_constant[T](self, weight: Tensor, convert_weight: Callable[[Tensor], T], layout: Hashable = None) -> T:
        key = _compute_cache_key(weight, layout)
        if key not in self._constants:
            cache_constant(self._constants, weight, convert_weight(weight), layout)
        return self._constants[key][0]

    def _is_constant(self, tensor: Tensor) -> bool:
        return tensor.owner.role == "weight" and tensor.owner not in self._accesses

    def _get_buffer(self, tensor: Tensor) -> Buffer | AppendBuffer:
        if tensor.owner not in self.buffers:
            raise ValueError(f"{tensor.owner!r} is used before it is computed")
        return self.buffers[tensor.owner]


def cache_constant(constants: ConstantCache, weight: Tensor, constant: object, layout: Hashable = None) -> None:
    """Store `weight` as it is converted for `layout`: a kernel, a type, or None for standard operations."""
    # The reference to the data prevents reuse of its id, which is part of the key.
    constants[_compute_cache_key(weight, layout)] = constant, weight.owner.data


def _compute_cache_key(weight: Tensor, layout: Hashable) -> Hashable:
    return id(weight.owner.data), weight.type, weight.elements, layout


def _has_symbols(tensor: Tensor) -> bool:
    return not all(isinstance(n, int) for n in (*tensor.ne, *tensor.nb, tensor.view_offs))


def _collect_mutable_leaf_accesses(graph: Graph) -> dict[Tensor, list[View]]:
    """Return the views that `graph` reads or writes in each leaf that it writes."""
    effective_nodes = [node for node in graph.nodes if node.has_effect]
    mutable_leaves = {node.owner for node in effective_nodes if node.owner.is_leaf}
    accesses = defaultdict(list)
    for node in effective_nodes:
        for tensor in (node, *node.src):
            if tensor and tensor.owner in mutable_leaves and tensor.size != 0:
                accesses[tensor.owner].append(tensor.elements)
    return dict(accesses)
