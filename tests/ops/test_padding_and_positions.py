"""Padding, rolling, ranges, triangles and windows."""

import numpy as np
import pytest

from op_table import ggml
from tests.support.graphs import (
    assert_parameter_raises_format_error,
    assert_symbolic_length_matches_static,
    compute_nmse,
    create_f32_leaf,
    create_leaf,
    create_random_input,
    evaluate_tensor,
)

CASES = {
    "pad": lambda: ggml.pad(create_random_input(5, 4, 3, 2), 1, 0, 2, 3),
    "pad a view": lambda: ggml.pad_ext(
        ggml.permute(create_random_input(5, 4, 3, 2), 2, 1, 0, 3), 1, 2, 3, 4, 5, 6, 7, 8
    ),
    "pad and crop": lambda: ggml.pad_ext(create_random_input(5, 4, 3), -2, 1, 2, -1, -1, -1),
    "pad circular": lambda: ggml.pad_ext_circular(create_random_input(5, 4, 3, 2), 1, 2, 4, 9, 0, 0, 2, -1),
    "reflect": lambda: ggml.pad_reflect_1d(create_random_input(5, 3, 2, 2), 4, 1),
    "reflect with zero padding": lambda: ggml.pad_reflect_1d(create_random_input(1, 3), 0, 0),
    "roll": lambda: ggml.roll(create_random_input(17, 7, 3, 2), -16, 6, -2, 1),
    "arange": lambda: ggml.arange(-10, 10, 0.3),
    "arange of one": lambda: ggml.arange(3, 3.5),
    "timesteps": lambda: ggml.timestep_embedding(create_f32_leaf([0, 1.5, 999]), 320, 10000),
    "timesteps of odd width": lambda: ggml.timestep_embedding(create_random_input(5), 7, 1000),
    "timesteps of width 1": lambda: ggml.timestep_embedding(create_random_input(5), 1, 1000),
    "diag": lambda: ggml.diag(create_random_input(5, 1, 3, 2, dtype="f2")),
    "upper": lambda: ggml.tri(create_random_input(5, 5, 3, 2), "upper"),
    "upper_diag": lambda: ggml.tri(create_random_input(5, 5, 3, dtype="f2"), "upper_diag"),
    "lower": lambda: ggml.tri(create_random_input(5, 5), "lower"),
    "lower_diag": lambda: ggml.tri(create_random_input(1, 1, 2), "lower_diag"),
    "win_part": lambda: ggml.win_part(create_random_input(2, 7, 5), 3),
    "win_unpart": lambda: ggml.win_unpart(create_random_input(2, 3, 3, 6), 7, 5, 3),
    "get_rel_pos": lambda: ggml.get_rel_pos(create_random_input(3, 7, dtype="f2"), 4, 4),
    "add_rel_pos": lambda: ggml.add_rel_pos(
        create_random_input(9, 8, 5), create_random_input(3, 4, 2, 5), create_random_input(3, 4, 2, 5, seed=1)
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-7


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: ggml.pad_ext(create_f32_leaf([1, 2]), 1, 0, 0, 1), [[0, 1, 2], [0, 0, 0]]),
        (lambda: ggml.pad_ext_circular(create_f32_leaf([1, 2, 3]), 1, 4), [3, 1, 2, 3, 1, 2, 3, 1]),
        (lambda: ggml.pad_reflect_1d(create_f32_leaf([1, 2, 3]), 2, 1), [3, 2, 1, 2, 3, 2]),
        (lambda: ggml.roll(create_f32_leaf([[1, 2, 3], [4, 5, 6]]), 1, -1), [[6, 4, 5], [3, 1, 2]]),
        (lambda: ggml.arange(1, 2.1, 0.5), [1, 1.5, 2]),
        (lambda: ggml.timestep_embedding(create_f32_leaf([np.pi]), 5, 4), [-1, 0, 0, 1, 0]),
        (lambda: ggml.diag(create_f32_leaf([1, np.inf])), [[1, 0], [0, np.inf]]),
        (lambda: ggml.tri(create_f32_leaf([[1, -np.inf], [3, 4]]), "lower_diag"), [[1, 0], [3, 4]]),
        (lambda: ggml.tri(create_f32_leaf([[1, 2], [3, 4]]), "upper"), [[0, 2], [0, 0]]),
        (lambda: ggml.win_part(create_f32_leaf([[1], [2], [3]]), 2), [[[1, 2], [0, 0]], [[3, 0], [0, 0]]]),
        (lambda: ggml.win_unpart(create_f32_leaf(np.arange(8).reshape(2, 2, 2, 1)), 3, 2, 2), [[0, 1, 4], [2, 3, 6]]),
        (lambda: ggml.get_rel_pos(create_leaf(np.array([[1], [2], [3]], "f2")), 2, 2), [[2, 1], [3, 2]]),
        (
            lambda: ggml.add_rel_pos(create_f32_leaf([100] * 4), create_f32_leaf([1, 2]), create_f32_leaf([10, 20])),
            [111, 112, 121, 122],
        ),
    ],
)
def test_known_values(build, expected):
    np.testing.assert_allclose(evaluate_tensor(build()).squeeze(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ggml.pad_ext(x, 2, -1, 1),
        lambda x: ggml.pad_circular(x, 3, 1),
        lambda x: ggml.pad_reflect_1d(x, 2, 3),
        lambda x: ggml.roll(x, -2),
        lambda x: ggml.tri(ggml.mul_mat(*[ggml.cont(ggml.transpose(x))] * 2), "lower"),
        ggml.diag,
        lambda x: ggml.timestep_embedding(x, 5, 100),
    ],
)
def test_symbolic_length_matches_static(build):
    assert_symbolic_length_matches_static(build, (4, 7))


@pytest.mark.parametrize(
    ("case", "parameter_index", "value"),
    [
        ("pad circular", 0, 2**31 - 1),
        ("reflect", 0, 5),
        ("arange", 2, 0),
        ("timesteps", 0, 4),
        ("timesteps", 1, 0),
        ("upper", 0, -1),
        ("win_part", 2, 0),
        ("win_unpart", 0, 2),
    ],
)
def test_invalid_parameter_raises_format_error(case, parameter_index, value):
    assert_parameter_raises_format_error(CASES[case](), parameter_index, value)
