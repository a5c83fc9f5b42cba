import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from ov_frontend.passes.retyped_matrices import quantize_matrices
from tests.support.graphs import compute_nmse, create_leaf, create_quantized_weight, create_random_array


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_float_weight_is_quantized_for_all_consumers(dtype):
    matrix = create_leaf(create_random_array(300, 256).astype(dtype), role="weight")
    rows = create_leaf(np.array([0, 299], "i4"))
    graph = ovf.Graph.of(ggml.mul_mat(matrix, create_leaf(create_random_array(3, 256))), ggml.get_rows(matrix, rows))
    for expected, actual in zip(
        *(ovf.run(variant, precision="exact") for variant in (graph, quantize_matrices(graph))), strict=True
    ):
        assert 1e-6 < compute_nmse(expected, actual) < 1e-4


def test_ineligible_matrices_keep_their_type():
    viewed_weight = create_leaf(create_random_array(8, 128), role="weight")
    matrices = [
        create_quantized_weight("q4_0", 128, 8),
        create_leaf(create_random_array(8, 128)),
        create_leaf(create_random_array(8, 96), role="weight"),
        viewed_weight,
    ]
    matmuls = [ggml.mul_mat(matrix, create_leaf(create_random_array(1, matrix.ne[0]))) for matrix in matrices]
    graph = ovf.Graph.of(*matmuls, ggml.cont(ggml.transpose(viewed_weight)))
    assert [tensor.type for tensor in quantize_matrices(graph).leaves] == [tensor.type for tensor in graph.leaves]
