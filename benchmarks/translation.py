"""Measures the time to translate graphs of increasing size: decoder-like layers that write to one flat cache."""

import time

import numpy as np
from common import describe_cpu, print_row

import ov_frontend as ovf
from ov_frontend import ggml

WIDTH = 64
CONTEXT = 32
NODES_PER_LAYER = 10


def build_graph(n_nodes: int) -> ovf.Graph:
    n_layers = n_nodes // NODES_PER_LAYER
    row_bytes = 2 * WIDTH
    cache = ggml.new_tensor("f16", [n_layers * CONTEXT * WIDTH], "cache", role="state")
    x = ggml.new_tensor("f32", [WIDTH, 4], "x")
    writes = []
    for layer in range(n_layers):
        matrix, norm_weight = (ggml.from_numpy(np.ones(shape, "f4")) for shape in ((WIDTH, WIDTH), WIDTH))
        key = ggml.mul_mat(matrix, ggml.rms_norm(x, 1e-5) * norm_weight)
        offset = layer * CONTEXT * row_bytes
        writes.append(ggml.cpy(key, ggml.view_1d(cache, 4 * WIDTH, offset + 5 * row_bytes)))
        scores = ggml.soft_max(ggml.mul_mat(ggml.view_2d(cache, WIDTH, CONTEXT, row_bytes, offset), key))
        x = x + ggml.silu(scores)
    return ovf.Graph.of(x, writes=writes)


print(f"{describe_cpu()}\n")
print_row("Nodes", "Seconds", "For each 1,000", header=True)
ovf.convert(build_graph(100))
for n_nodes in (1_000, 10_000, 30_000):
    graph = build_graph(n_nodes)
    start = time.perf_counter()
    ovf.convert(graph)
    seconds = time.perf_counter() - start
    print_row(f"{len(graph.nodes):,}", f"{seconds:.2f}", f"{seconds / len(graph.nodes) * 1000:.2f}")
