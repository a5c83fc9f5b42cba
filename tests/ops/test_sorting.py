"""ARGSORT, TOP_K and ARGMAX."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import compile_for_cpu, create_leaf, create_random_array, evaluate_tensor

INF = np.inf


def create_tied_values(*shape):
    """Return an array with many equal values, including infinities."""
    return np.random.default_rng(shape).choice(np.array([-INF, -INF, 0, 1, INF], "f4"), shape)


CASES = {
    "ascending": lambda: ggml.argsort(create_leaf(create_random_array(2, 3, 2, 60))),
    "descending": lambda: ggml.argsort(create_leaf(create_random_array(3, 257)), ggml.SortOrder.DESC),
    "rows of length 1": lambda: ggml.argsort(create_leaf(create_random_array(3, 1))),
    "ties ascending": lambda: ggml.argsort(create_leaf(create_tied_values(9, 16))),
    "ties descending": lambda: ggml.argsort(create_leaf(create_tied_values(9, 16)), ggml.SortOrder.DESC),
    "argsort_top_k": lambda: ggml.cont(ggml.argsort_top_k(create_leaf(create_random_array(2, 5, 64)), 8)),
    "argmax": lambda: ggml.argmax(create_leaf(create_random_array(10, 1000))),
    "argmax of one row": lambda: ggml.argmax(create_leaf(create_random_array(2))),
    "argmax of ties": lambda: ggml.argmax(create_leaf(create_tied_values(50, 3))),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    assert np.array_equal(reference.compute_tensor(result), evaluate_tensor(result))


@pytest.mark.parametrize("create_values", [create_random_array, create_tied_values])
@pytest.mark.parametrize(("length", "k"), [(2, 1), (16, 16), (75, 3), (2049, 500)])
def test_top_k_values_match_ggml(create_values, length, k, reference):
    x = create_values(2, 1, 3, length)
    result = ggml.top_k(create_leaf(x), k)
    expected = reference.compute_tensor(result)
    actual = evaluate_tensor(result)
    assert (np.diff(np.sort(actual)) > 0).all()
    assert np.array_equal(*(np.sort(np.take_along_axis(x, indices, -1)) for indices in (expected, actual)))


def test_known_values():
    x = create_leaf(np.array([[2, -INF, 5, 2], [-INF, -INF, -INF, -INF]], "f4"))
    assert evaluate_tensor(ggml.argsort(x))[0, 0].tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]
    assert evaluate_tensor(ggml.argsort(x, ggml.SortOrder.DESC))[0, 0].tolist() == [[2, 0, 3, 1], [0, 1, 2, 3]]
    assert sorted(evaluate_tensor(ggml.top_k(x, 3))[0, 0, 0]) == [0, 2, 3]
    assert evaluate_tensor(ggml.argmax(x)).ravel().tolist() == [2, 3]


def test_symbolic_sizes_match_static():
    length = ggml.symbol("length")
    x = ggml.new_tensor("f32", (length, ggml.symbol("n_tokens")), "x")
    model = compile_for_cpu(ovf.Graph.of(ggml.argsort(x), ggml.top_k(x, ggml.minimum(length, 4)), ggml.argmax(x)))
    for shape in [(1, 3), (7, 40), (2, 5)]:
        values = create_random_array(1, 1, *shape)
        sorted_indices, top_indices, max_indices = model({"x": values}).to_tuple()
        assert np.array_equal(sorted_indices, values.argsort())
        assert np.array_equal(np.sort(top_indices), np.sort(sorted_indices[..., -4:]))
        assert np.array_equal(max_indices.ravel(), values.argmax(-1).ravel())


def test_invalid_parameters_raise():
    x = create_leaf(create_random_array(4))
    with pytest.raises(ovf.InputError, match="fewer than 5"):
        ggml.top_k(x, 5)
    with pytest.raises(ovf.FormatError, match="count = 5 exceeds"):
        evaluate_tensor(ggml.node("TOP_K", "i32", [5], x))
    with pytest.raises(ovf.InputError, match="sort order"):
        ggml.argsort(x, 2)
    with pytest.raises(ovf.FormatError, match="SortOrder"):
        evaluate_tensor(ggml.node("ARGSORT", "i32", [4], x, order=2))
