"""MUL_MAT and MUL_MAT_ID through the OpenVINO operation."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml.types import get_type
from op_table.kernels.matrix import MatrixShape
from op_table.kernels.selection import create_random_blocks
from op_table.target import Target
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.translate.converter import Converter
from tests.support.graphs import compute_nmse, count_emitted_ops, create_leaf, create_random_array


def create_weight(type_name, *shape):
    blocks = create_random_blocks(get_type(type_name), MatrixShape(*shape), np.random.default_rng(0))
    return ggml.new_tensor(type_name, shape[::-1], role="weight", data=blocks.reshape(-1))


def assert_matches_standard_ops(isa, result, kernel_count=1):
    graph = ovf.Graph.of(result)
    converter = Converter(Target(instruction_set=isa))
    model = converter.convert_graph(graph)
    assert count_emitted_ops(model)["QuantizedMatMul"] == kernel_count
    compiled = Compiler(Device.for_inference("CPU", "exact")).compile_model(model, {})
    leaves = [leaf for leaf in graph.leaves if leaf.role == "input"]
    actual = compiled([leaf.read_bytes().view(leaf.type.dtype).reshape(leaf.shape) for leaf in leaves])[0]
    assert compute_nmse(ovf.run(graph, precision="exact")[0], actual) < 1e-4


@pytest.mark.parametrize("batch_shape", [(1,), (3, 5), (2, 3, 5)])
def test_mul_mat_with_batch_axes(host_isa, batch_shape):
    x = create_leaf(create_random_array(*batch_shape, 64))
    assert_matches_standard_ops(host_isa, ggml.mul_mat(create_weight("q4_0", 1, 19, 64), x))


def test_two_matrices_with_one_input_are_not_merged(host_isa):
    x = create_leaf(create_random_array(2, 64))
    first, second = (ggml.mul_mat(create_weight(name, 1, 16, 64), x) for name in ("q4_0", "q8_0"))
    assert_matches_standard_ops(host_isa, first - second, kernel_count=2)


def test_view_of_a_weight(host_isa):
    weight = create_weight("q4_0", 1, 20, 96)
    view = ggml.view_2d(weight, 64, 7, weight.nb[1], 3 * weight.nb[1] + weight.nb[0])
    assert_matches_standard_ops(host_isa, ggml.mul_mat(view, create_leaf(create_random_array(2, 64))))


@pytest.mark.parametrize("inputs_per_token", [1, 2, 4])
def test_mul_mat_id(host_isa, inputs_per_token):
    x = create_leaf(create_random_array(9, inputs_per_token, 64))
    ids = create_leaf(np.random.default_rng(0).integers(-1, 6, (9, 4), "i4"))
    assert_matches_standard_ops(host_isa, ggml.mul_mat_id(create_weight("mxfp4", 6, 24, 64), x, ids))


def test_other_weights_use_standard_ops(host_isa):
    x = create_leaf(create_random_array(2, 3, 64))
    result = ggml.mul_mat(create_weight("q4_0", 2, 8, 64), x) + ggml.mul_mat(create_weight("q2_0", 1, 8, 64), x)
    assert_matches_standard_ops(host_isa, result, kernel_count=0)
