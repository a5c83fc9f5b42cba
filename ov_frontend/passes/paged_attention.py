"""Replaces each attention node and its cache writes by one node, which only the JIT-compiled kernels can compute."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from op_table import ggml
from op_table.ggml.graph import Graph
from op_table.ggml.params import declare, encode_params
from op_table.ggml.tensor import Tensor
from op_table.kernels.floats import LANE_COUNT
from op_table.kernels.program import ATTENTION

CACHE_ROWS = "cache_rows"  # an input: each token's index in its sequence, and the sequence's start in the block table

declare(ATTENTION, "layer window scale:f")


class Mask(Protocol):
    @property
    def window(self) -> int: ...
    @property
    def alibi(self) -> float: ...
    @property
    def sinks(self) -> Sequence[float]: ...


def can_replace_attention(graph: Graph, masks: Sequence[Mask]) -> bool:
    head_sizes = [size for node in graph.nodes if node.op == "FLASH_ATTN_EXT" for size in _list_head_sizes(node)]
    return bool(masks) and not any(mask.alibi for mask in masks) and not any(size % LANE_COUNT for size in head_sizes)


def replace_attention(graph: Graph, masks: Sequence[Mask]) -> Graph:
    """`graph` has one token in each batch entry, and `masks` has an item for each attention node."""
    graph = graph.copy()
    writes = {node.owner: node for node in graph.nodes if node.op == "CPY" and node.owner.cache == "append"}
    attention_nodes = [node for node in graph.nodes if node.op == "FLASH_ATTN_EXT"]
    cache_rows = ggml.new_tensor("i32", [2, attention_nodes[0].ne[3]], CACHE_ROWS)
    copies = {}
    for layer, (node, mask) in enumerate(zip(attention_nodes, masks, strict=True)):
        queries, key_cache, value_cache, *_ = filter(None, node.src)
        new_rows = filter(None, (writes[cache].src[0] for cache in (key_cache, value_cache)))
        copies[node] = [*map(ggml.cont, (queries, *new_rows))]  # fusion removes those that are not needed
        node.op_params = encode_params(ATTENTION, {"layer": layer, "window": mask.window, "scale": node.params.scale})
        node.op = ATTENTION
        node.src = *copies[node], cache_rows, _create_sinks(mask.sinks, ggml.to_int(node.ne[1]))
    nodes = (tensor for node in graph.nodes if node.owner not in writes for tensor in (*copies.get(node, ()), node))
    return Graph([*nodes], graph.outputs)


def _list_head_sizes(attention: Tensor) -> list[int]:
    return [ggml.to_int(tensor.ne[0]) for tensor in filter(None, attention.src[:3])]


def _create_sinks(sinks: Sequence[float], head_count: int) -> Tensor:
    logits = np.array(sinks or [-math.inf] * head_count, "f4")
    return ggml.new_tensor("f32", [1, head_count], role="weight", data=logits.view("u1"))
