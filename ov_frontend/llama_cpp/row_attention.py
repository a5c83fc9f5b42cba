"""Single-token attention that reads llama.cpp's cache layout without transposing it.

A cache row holds all heads of one token, and transposing the rows by head would cost more than the attention.
So each query is zero-padded to the width of a row, and one matmul with the cache computes the scores of all heads.
"""

from dataclasses import replace

import numpy as np

from op_table import ggml
from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor


def apply_row_attention(graph: Graph) -> Graph:
    """Return `graph` with its single-token attention rewritten. Each mask must leave at least one row unmasked."""
    graph = graph.copy()
    nodes = [
        new_node
        for node in graph.nodes
        for new_node in (_rewrite_attention(node) if _can_rewrite_attention(node) else [node])
    ]
    return Graph(nodes, graph.outputs)


def _can_rewrite_attention(node: Tensor) -> bool:
    if node.op != "FLASH_ATTN_EXT" or node.ne[2:] != (1, 1):
        return False
    caches = filter(None, node.src[1:3])
    return all(x.owner.role == "state" and (x.ne[2] == 1 or x.nb[2] == x.ne[0] * x.nb[0]) for x in caches)


def _rewrite_attention(attention: Tensor) -> list[Tensor]:
    """Return the nodes that replace `attention`. It is mutated into the last one, so its consumers need no update."""
    nodes = []

    def add_node(node: Tensor) -> Tensor:
        nodes.append(node)
        return node

    q, k, v, mask, *sinks = filter(None, attention.src)
    params = attention.params
    n_heads = to_int(q.ne[2])
    n_kv_heads = to_int(k.ne[2])
    kv_head_indices = np.arange(n_heads) // (n_heads // n_kv_heads)
    kv_head_mask = ggml.from_numpy(np.eye(n_kv_heads, dtype="f4")[kv_head_indices, :, None])
    queries = add_node(add_node(ggml.repeat(q, q.ne[0], n_kv_heads, n_heads)) * kv_head_mask)
    scores = add_node(ggml.mul_mat(_merge_heads(k), ggml.reshape(queries, q.ne[0] * n_kv_heads, n_heads)))
    scale = params.scale
    if params.logit_softcap:
        scores = add_node(ggml.tanh(add_node(ggml.scale(scores, scale / params.logit_softcap))))
        scale = params.logit_softcap
    weights = add_node(ggml.soft_max(ggml.reshape(scores, k.ne[1], 1, n_heads), mask, scale, params.max_bias, *sinks))
    rows = add_node(ggml.out_prod(_merge_heads(v), ggml.transpose(ggml.reshape(weights, k.ne[1], n_heads))))
    output_indices = ggml.from_numpy((np.arange(n_heads) * n_kv_heads + kv_head_indices).astype("i4"))
    attention.op = "GET_ROWS"
    attention.src = (ggml.reshape(rows, v.ne[0], n_kv_heads * n_heads), output_indices)
    return [*nodes, attention]


def _merge_heads(heads: Tensor) -> Tensor:
    return replace(heads, ne=(heads.ne[0] * heads.ne[2], heads.ne[1], 1, 1))
