import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    assert_symbolic_length_matches_static,
    compute_nmse,
    create_leaf,
    create_random_array,
    evaluate_tensor,
)

F32_MIN = np.finfo("f4").min


@pytest.mark.parametrize("pooling_type", ["max", "avg"])
@pytest.mark.parametrize(
    ("pool", "parameters"),
    [
        (ggml.pool_1d, (3, 2, 1)),
        (ggml.pool_1d, (2, 3, 3)),
        (ggml.pool_1d, (11, 11, 0)),
        (ggml.pool_2d, (3, 2, 2, 1, 1, 0)),
        (ggml.pool_2d, (4, 1, 4, 1, 4, 2)),
    ],
)
def test_pooling_matches_ggml(pool, pooling_type, parameters, reference):
    result = pool(create_leaf(create_random_array(2, 3, 5, 11).astype("f2")), pooling_type, *parameters)
    np.testing.assert_allclose(evaluate_tensor(result), reference.compute_tensor(result), atol=1e-6)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "antialias", "bicubic"])
@pytest.mark.parametrize(
    ("input_ne", "output_ne"),
    [((2, 5, 7, 3), (5, 15, 11, 4)), ((23, 7, 5, 3), (6, 5, 2, 1)), ((1, 4, 3), (2, 1, 3))],
)
def test_interpolation_matches_ggml(input_ne, output_ne, mode, align_corners, reference):
    options = {"mode": "bilinear", "antialias": True} if mode == "antialias" else {"mode": mode}
    result = ggml.interpolate(
        create_leaf(create_random_array(*input_ne[::-1])), *output_ne, align_corners=align_corners, **options
    )
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-7


@pytest.mark.parametrize(
    ("build", "values", "expected"),
    [
        (lambda x: ggml.pool_1d(x, "avg", 2, 2, 1), [2, 4, 6, 8], [2, 5, 8]),
        (lambda x: ggml.pool_1d(x, "avg", 1, 1, 1), [2, 4], [0, 2, 4, 0]),
        (lambda x: ggml.pool_1d(x, "max", 2, 2, 2), [-2, -4, -np.inf, -np.inf], [F32_MIN, -2, F32_MIN, F32_MIN]),
        (lambda x: ggml.pool_2d(x, "avg", 2, 2, 2, 2, 1, 0), [[4, 8], [4, 12]], [2, 5]),
        (lambda x: ggml.pool_2d(x, "max", 1, 2, 1, 1, 0, 0), [[1, 8], [4, 2]], [4, 8]),
        (lambda x: ggml.node("POOL_2D", "f32", [3], x, kind=1, k0=2, k1=1, s0=1, s1=1), [2, 4, 6], [3, 5, 3]),
        (lambda x: ggml.upscale(x, 2), [1, 2], [[1, 1, 2, 2], [1, 1, 2, 2]]),
        (lambda x: ggml.interpolate(x, 3), [1, 2], [1, 1, 2]),
        (lambda x: ggml.interpolate(x, 4, mode="bilinear"), [0, 4], [0, 1, 3, 4]),
        (lambda x: ggml.interpolate(x, 3, mode="bilinear", align_corners=True), [0, 4], [0, 2, 4]),
        (lambda x: ggml.interpolate(x, 2, mode="bilinear", antialias=True), [0, 0, 7, 7], [1, 6]),
        (lambda x: ggml.interpolate(x, 5, mode="bicubic", align_corners=True), [0, 0, 32], [0, -3, 0, 16, 32]),
    ],
)
def test_known_values(build, values, expected):
    np.testing.assert_allclose(
        evaluate_tensor(build(create_leaf(np.array(values, "f4")))).squeeze(), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ggml.pool_1d(x, "avg", 3, 2, 1),
        lambda x: ggml.pool_2d(x, "max", 3, 2, 2, 2, 1, 0),
        lambda x: ggml.upscale(x, 3),
    ],
)
def test_symbolic_length_matches_static(build):
    assert_symbolic_length_matches_static(build, (7, 12), 4)


@pytest.mark.parametrize(
    ("op", "parameters"),
    [
        ("POOL_1D", {"kind": 2, "k0": 1, "s0": 1}),
        ("POOL_1D", {"k0": 1, "s0": 0}),
        ("POOL_1D", {"k0": 0, "s0": 1}),
        ("POOL_2D", {"k0": 3, "k1": 1, "s0": 1, "s1": 1}),
        ("UPSCALE", {"mode": 3}),
    ],
)
def test_invalid_parameter_raises_format_error(op, parameters):
    with pytest.raises(ovf.FormatError, match=op):
        evaluate_tensor(ggml.node(op, "f32", [4], create_leaf(create_random_array(4)), **parameters))


def test_unknown_pooling_type_error_lists_valid_types():
    with pytest.raises(ovf.InputError, match="'min' is not one of max, avg"):
        ggml.pool_1d(create_leaf(create_random_array(4)), "min", 2, 2, 0)
