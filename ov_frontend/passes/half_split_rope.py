"""Rewrites interleaved (NORMAL) RoPE as half-split (NEOX) RoPE, which is the pattern that the plugins fuse.

Applying one permutation to the rows of the query and key matrices leaves every dot product unchanged.
"""

from collections import Counter
from functools import partial

import numpy as np

from op_table.ggml import RopeMode, to_int
from op_table.ggml.graph import Graph
from op_table.ggml.params import encode_params
from op_table.ggml.tensor import Bytes, Tensor

type UseCounts = Counter[Tensor | None]


def half_split_rope(graph: Graph) -> Graph:
    use_counts = Counter([*(source for node in graph.nodes for source in node.src), *graph.outputs])
    cache_writes = {node.owner: node for node in graph.nodes if node.op == "CPY" and node.owner.cache == "append"}
    rope_nodes = set()
    rope_by_weight: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        # A key cache that no other node reads has two uses: this node, and the view that is written.
        if node.op == "FLASH_ATTN_EXT" and node.src[1] in cache_writes and use_counts[node.src[1]] == 2:
            matches = [_match_rope(heads, use_counts) for heads in (node.src[0], cache_writes[node.src[1]].src[0])]
            for rope, weights in filter(None, matches) if all(matches) else ():
                rope_nodes.add(rope)
                rope_by_weight |= dict.fromkeys(weights, rope)

    def rewrite_tensor(tensor: Tensor) -> Tensor:
        (original,) = tensor.origins
        if original in rope_nodes:
            tensor.op_params = encode_params(original.op, vars(original.params) | {"mode": RopeMode.NEOX})
        elif original in rope_by_weight:
            tensor.data = partial(_deinterleave_rows, original, rope_by_weight[original])
        return tensor

    return graph.map_tensors(rewrite_tensor)


def _match_rope(tensor: Tensor | None, use_counts: UseCounts) -> tuple[Tensor, list[Tensor]] | None:
    """Return the interleaved RoPE node and the weights that produce `tensor`, if no other node depends on them."""
    while tensor and use_counts[tensor] == 1:
        if tensor.op == "ROPE":
            weights = _find_feature_weights(tensor.src[0], use_counts)
            is_interleaved = (tensor.params.mode, tensor.params.n_offs) == (RopeMode.NORMAL, 0)
            return (tensor, weights) if weights and is_interleaved else None
        tensor = tensor.src[0] if _commutes_with_permutation(tensor) or tensor.op == "RMS_NORM" else None
    return None


def _find_feature_weights(tensor: Tensor | None, use_counts: UseCounts) -> list[Tensor] | None:
    """Return the matrices and vectors that have one row or element per feature of `tensor`, or None."""
    if not tensor or use_counts[tensor] != 1:
        return None
    if tensor.role == "weight":
        return [tensor] if tensor.ne[1:] == (1, 1, 1) and tensor.type.block_size == 1 else None
    if tensor.op == "MUL_MAT":
        matrix = tensor.src[0]
        return [matrix] if matrix and matrix.role == "weight" and use_counts[matrix] == 1 else None
    if _commutes_with_permutation(tensor):
        return _find_feature_weights(tensor.src[0], use_counts)
    if tensor.op == "ADD":  # adds a bias or a LoRA term
        left_weights, right_weights = (_find_feature_weights(source, use_counts) for source in tensor.src)
        return left_weights + right_weights if left_weights and right_weights else None
    return None


def _commutes_with_permutation(node: Tensor) -> bool:
    """Return whether `node` treats all features identically and preserves their order."""
    if node.op == "MUL":
        return all(factor and factor.ne[0] == 1 for factor in node.src[1:])
    return node.op == "RESHAPE" or (node.op == "PERMUTE" and node.nb[0] == node.type.block_bytes)


def _deinterleave_rows(weight: Tensor, rope: Tensor) -> Bytes:
    """Return the rows or bias elements of `weight`, with each head's even rotated dimensions before its odd ones."""
    head_size = to_int(rope.ne[0])
    n_dims = rope.params.n_dims
    permutation = np.r_[0:n_dims:2, 1:n_dims:2, n_dims:head_size]
    row_bytes = to_int(weight.nb[0] if weight.ne[1] == 1 else weight.nb[1])
    return weight.read_bytes().reshape(-1, head_size, row_bytes).take(permutation, 1).ravel()
