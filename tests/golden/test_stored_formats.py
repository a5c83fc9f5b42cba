"""Stored files must load in every later release. Never regenerate these: add a file for each new format."""

from pathlib import Path

import pytest

import ov_frontend as ovf
from tests.support.graphs import compute_nmse

GOLDEN_DIRECTORY = Path(__file__).parent


def test_graph_format_1_loads():
    """The graph writes a Q8_0 matmul with ones to a cache's middle row; `out` is 0.5 * transpose(cache) + 2."""
    graph = ovf.Graph.load(GOLDEN_DIRECTORY / "format-1.ggraph")
    row_sums = [127 + 31, 127 + sum(range(-15, 16))]
    out, cache = ovf.run(graph, precision="exact")
    assert cache.squeeze().tolist() == [[0, 0], row_sums, [0, 0]]
    assert out.squeeze().tolist() == [[2, total / 2 + 2, 2] for total in row_sums]
    assert graph.result(graph.outputs[0]).ravel().tolist() == out.ravel().tolist()
    assert (graph.description, graph.outputs[0].name, graph.outputs[1].cache) == ("format 1", "out", "slots")


@pytest.fixture(scope="module")
def hybrid_model():
    """Load a model with a Mamba-2 layer and a RoPE attention layer, so it has recurrent state and a KV cache."""
    return ovf.load(GOLDEN_DIRECTORY / "hybrid.gguf", precision="exact")


@pytest.mark.parametrize("kv_type", ["f32", "f16"])
def test_sequence_format_1_loads(hybrid_model, kv_type):
    restored = hybrid_model.sequence(GOLDEN_DIRECTORY / f"format-1-{kv_type}.sequence")
    tokens = [3, 1, 4, 1, 5, 9, 2, 6]
    assert restored.tokens == tokens
    assert compute_nmse(hybrid_model.sequence().extend([*tokens, 5, 3]), restored.extend([5, 3])) < 1e-5
