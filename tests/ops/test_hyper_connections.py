"""Hyper-connections: residual connections with several streams."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    compile_for_cpu,
    compute_nmse,
    create_f32_leaf,
    create_leaf,
    create_random_array,
    evaluate_tensor,
)


def create_random_leaves(*shapes):
    return [create_leaf(create_random_array(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def create_f32_leaves(*values):
    return [create_f32_leaf(array) for array in values]


CASES = {
    "one iteration": lambda: ggml.dsv4_hc_comb(*create_random_leaves((1, 24), (3,), (24,)), 1e-2, 1),
    "twenty iterations": lambda: ggml.dsv4_hc_comb(*create_random_leaves((17, 24), (5,), (24,)), 1e-6, 20),
    "weighted": lambda: ggml.dsv4_hc_pre(*create_random_leaves((17, 5, 31), (17, 5))),
    "gated": lambda: ggml.dsv4_hc_pre_gated(*create_random_leaves((17, 4, 31), (17, 4, 31)), 0.25),
    "mixed": lambda: ggml.dsv4_hc_post(*create_random_leaves((17, 31), (17, 4, 31), (17, 4), (17, 4, 4))),
    "unmixed": lambda: ggml.dsv4_hc_post(*create_random_leaves((1, 31), (1, 4, 31), (1, 4))),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-10


def test_comb_matrix_is_doubly_stochastic():
    operands = create_f32_leaves([9, 9, 9, 9, np.log(3), 0, 0, 0], [5, 5, 2], [0] * 8)
    assert np.allclose(evaluate_tensor(ggml.dsv4_hc_comb(*operands, 0, 20)), [[0.75, 0.25], [0.25, 0.75]])


def test_pre_known_values():
    x, weights, gate = create_f32_leaves([[1, 2], [3, 4]], [10, 1], [[0, 100], [-100, 0]])
    assert evaluate_tensor(ggml.dsv4_hc_pre(x, weights)).ravel().tolist() == [13, 24]
    assert np.allclose(evaluate_tensor(ggml.dsv4_hc_pre_gated(x, gate, 2)), [1, 8])


def test_post_known_values():
    x, residual, output_weights, matrix = create_f32_leaves([100], [[1], [2]], [1, 3], [[1, 10], [0, 1]])
    assert evaluate_tensor(ggml.dsv4_hc_post(x, residual, output_weights)).ravel().tolist() == [101, 302]
    assert evaluate_tensor(ggml.dsv4_hc_post(x, residual, output_weights, matrix)).ravel().tolist() == [101, 312]


def test_symbolic_token_count_matches_static():
    scale, base = (create_leaf(create_random_array(size), role="weight") for size in (3, 24))

    def build_block(streams, mixes):
        pre_weights, post_weights, _ = ggml.split(mixes, 4, 4, 16)
        matrix = ggml.dsv4_hc_comb(mixes, scale, base, 1e-6, 3)
        return ggml.dsv4_hc_post(ggml.dsv4_hc_pre(streams, pre_weights), streams, post_weights, matrix)

    n_tokens = ggml.symbol("n_tokens")
    inputs = ggml.new_tensor("f32", (8, 4, n_tokens), "streams"), ggml.new_tensor("f32", (24, n_tokens), "mixes")
    model = compile_for_cpu(ovf.Graph.of(build_block(*inputs)))
    for token_count in (1, 5):
        arrays = {
            "streams": create_random_array(1, token_count, 4, 8),
            "mixes": create_random_array(1, 1, token_count, 24),
        }
        assert compute_nmse(evaluate_tensor(build_block(*map(create_leaf, arrays.values()))), model(arrays)[0]) < 1e-10


@pytest.mark.parametrize(("n_iter", "error"), [(0, ovf.FormatError), (2**31 - 1, ovf.UnsupportedError)])
def test_out_of_range_iteration_count_raises(n_iter, error):
    with pytest.raises(error, match="iteration"):
        evaluate_tensor(
            ggml.node("DSV4_HC_COMB", "f32", (4, 4), *create_random_leaves((24,), (3,), (24,)), n_iter=n_iter)
        )
