"""Ops that score and select KV cache cells."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    compile_for_cpu,
    create_i32_leaf,
    create_leaf,
    create_quantized_weight,
    create_random_array,
    evaluate_tensor,
)

INF = np.inf


def create_masked_leaf(*shape, dtype="f4"):
    return create_leaf(
        np.where(create_random_array(*shape, seed=1) > 0.7, -INF, create_random_array(*shape)).astype(dtype)
    )


def create_index_leaf(size, *shape):
    """Return random indices, some below 0 and some at or above `size`."""
    return create_leaf(np.random.default_rng(shape).integers(-2, size + 2, shape, "i4"))


def build_indexer(k, n_masks):
    width, _, n_cells, batch = k.ne
    q = create_leaf(create_random_array(batch, 3, 4, width))
    weights = create_leaf(create_random_array(batch, 1, 3, 4))
    return ggml.lightning_indexer(q, k, weights, create_masked_leaf(n_masks, 1, 3, n_cells, dtype="f2"))


CASES = {
    "indexer": lambda: build_indexer(create_leaf(create_random_array(1, 7, 1, 32)), 1),
    "indexer of a batch": lambda: build_indexer(create_leaf(create_random_array(4, 7, 1, 32).astype("f2")), 2),
    "indexer with packed keys": lambda: build_indexer(create_quantized_weight("q4_1", 32, 1, 5, 2), 1),
    "cells": lambda: ggml.top_k_mask(create_masked_leaf(3, 20, dtype="f2"), create_index_leaf(20, 3, 6)),
    "broadcast mask": lambda: ggml.top_k_mask(create_masked_leaf(1, 2, 2, 20), create_index_leaf(20, 2, 2, 6, 6)),
    "scores": lambda: ggml.top_k_mask(
        create_masked_leaf(3, 20), create_index_leaf(12, 3, 9), create_masked_leaf(3, 12)
    ),
    "one index": lambda: ggml.top_k_mask(
        create_leaf(create_random_array(3)), create_leaf(np.array([1], "i4")), create_leaf(create_random_array(3))
    ),
    "blocks": lambda: ggml.top_k_mask(
        create_masked_leaf(3, 20), create_index_leaf(5, 3, 2), blocks=create_index_leaf(20, 5, 4)
    ),
    "only extra cells": lambda: ggml.top_k_mask(
        create_masked_leaf(3, 20), create_index_leaf(20, 3, 0), extra=create_index_leaf(20, 3, 4)
    ),
    "all operands": lambda: ggml.top_k_mask(
        create_masked_leaf(3, 40, dtype="f2"),
        create_index_leaf(9, 2, 3, 4),
        create_masked_leaf(2, 3, 9),
        create_index_leaf(40, 9, 4),
        create_index_leaf(40, 2, 3, 2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    expected = reference.compute_tensor(result)
    np.testing.assert_allclose(
        evaluate_tensor(result), expected, rtol=0, atol=1e-6 * abs(expected[np.isfinite(expected)]).max()
    )


def test_indexer_ignores_heads_with_negative_scores():
    q = np.array([[1, 0], [0, 1]], "f4")
    k = np.array([[[1, 2]], [[3, -4]], [[5, 6]]], "f4")
    weights = np.array([10, 1], "f4")
    mask = np.array([0, 0.5, -INF], "f2")
    assert evaluate_tensor(ggml.lightning_indexer(*map(create_leaf, (q, k, weights, mask)))).ravel().tolist() == [
        12,
        30.5,
        -INF,
    ]


@pytest.mark.parametrize("precision", ["exact", "auto"])
def test_top_k_mask_keeps_unmasked_blocks_and_extra_cells(precision):
    mask = create_leaf(np.arange(6, dtype="f2"))
    scores = create_leaf(np.array([0, -INF, 0], "f4"))
    indices, blocks, extra = map(create_i32_leaf, ([1, 2, -1, 3], [[0, 1], [2, 3], [4, 6]], [1, -1]))
    result = evaluate_tensor(ggml.top_k_mask(mask, indices, scores, blocks, extra), precision)
    assert result.ravel().tolist() == [-INF, 1, -INF, -INF, 4, -INF]


def test_symbolic_sizes_match_static():
    def build_sparse_mask(q, k, weights, mask):
        scores = ggml.lightning_indexer(q, k, weights, mask)
        return ggml.top_k_mask(mask, ggml.top_k(scores, ggml.minimum(mask.ne[0], 4)), scores)

    def get_shapes(n_tokens, n_cells):
        return {
            "q": (1, n_tokens, 16, 8),
            "k": (1, n_cells, 1, 8),
            "w": (1, 1, n_tokens, 16),
            "m": (1, 1, n_tokens, n_cells),
        }

    symbolic = get_shapes(ggml.symbol("n_tokens"), ggml.symbol("n_cells"))
    model = compile_for_cpu(
        ovf.Graph.of(
            build_sparse_mask(*(ggml.new_tensor("f32", shape[::-1], name) for name, shape in symbolic.items()))
        )
    )
    for sizes in [(3, 3), (1, 20)]:
        arrays = {name: create_random_array(*shape) for name, shape in get_shapes(*sizes).items()}
        assert np.array_equal(model(arrays)[0], evaluate_tensor(build_sparse_mask(*map(create_leaf, arrays.values()))))
