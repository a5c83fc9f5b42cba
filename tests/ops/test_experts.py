"""Mixtures of experts."""

from dataclasses import replace

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml.blocks import decode_blocks
from tests.support.graphs import (
    compile_for_cpu,
    compute_nmse,
    convert_graph,
    count_emitted_ops,
    create_leaf,
    create_quantized_weight,
    create_random_array,
    evaluate_tensor,
)

# Experts that are weights translate to GroupedMatMul; experts that are inputs translate to tiled matmuls.
parametrize_role = pytest.mark.parametrize("role", ["weight", "input"])


def create_expert_ids(n_tokens, n_used, n_experts, min_id=0):
    """Return random expert ids, which may repeat within a token."""
    return np.random.default_rng(n_tokens).integers(min_id, n_experts, (n_tokens, n_used), "i4")


def build_routed_matmul(experts, n_tokens, n_used, n_rows=1, min_id=0):
    width, _, n_experts, _ = experts.ne
    ids = create_leaf(create_expert_ids(n_tokens, n_used, n_experts, min_id))
    return ggml.mul_mat_id(experts, create_leaf(create_random_array(n_tokens, n_rows, width)), ids)


def list_matmul_weight_types(compiled_model):
    """Return the weight element type of each GatherMatmul in the runtime model."""
    matmuls = [
        op for op in compiled_model.get_runtime_model().get_ops() if op.get_rt_info()["layerType"] == "GatherMatmul"
    ]
    return [op.get_input_element_type(1).get_type_name() for op in matmuls]


CASES = {
    "one token": lambda role: build_routed_matmul(create_leaf(create_random_array(8, 5, 16), role=role), 1, 2),
    "a row for each slot": lambda role: build_routed_matmul(
        create_leaf(create_random_array(8, 5, 16), role=role), 33, 4, n_rows=4
    ),
    "rows that repeat": lambda role: build_routed_matmul(
        create_leaf(create_random_array(8, 5, 16), role=role), 7, 6, n_rows=2
    ),
    "unused slots": lambda role: build_routed_matmul(
        create_leaf(create_random_array(3, 5, 16), role=role), 20, 3, min_id=-1
    ),
    "more experts than slots": lambda role: build_routed_matmul(
        create_leaf(create_random_array(100, 5, 3), role=role), 4, 3
    ),
    "one expert": lambda role: build_routed_matmul(create_leaf(create_random_array(1, 8, 1), role=role), 16, 1),
    "one output": lambda role: build_routed_matmul(create_leaf(create_random_array(4, 1, 16), role=role), 5, 2),
    "half of each matrix": lambda role: build_routed_matmul(
        ggml.view_3d(create_leaf(create_random_array(4, 6, 8), role=role), 8, 3, 4, 32, 192, 96), 5, 2
    ),
    "biases": lambda role: ggml.add_id(
        create_leaf(create_random_array(2, 9, 3, 7)),
        create_leaf(create_random_array(4, 7), role=role),
        create_leaf(create_expert_ids(9, 3, 4, min_id=-1)),
    ),
}


@parametrize_role
@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, role, reference):
    result = CASES[case](role)
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-10


@parametrize_role
def test_mul_mat_id_known_values(role):
    experts = create_leaf(np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[2, 0], [0, 3]]], "f4"), role=role)
    x = create_leaf(np.array([[[1, 2]], [[3, 4]]], "f4"))
    result = ggml.mul_mat_id(experts, x, create_leaf(np.array([[2, -1, 0], [1, 1, 2]], "i4")))
    assert evaluate_tensor(result)[0].tolist() == [[[2, 6], [0, 0], [1, 2]], [[4, 3], [4, 3], [6, 12]]]


def test_add_id_known_values():
    biases = create_leaf(np.array([[np.nan, np.nan], [10, 20], [30, 40], [np.nan, np.nan]], "f4"))
    result = ggml.add_id(create_leaf(np.ones((1, 3, 2), "f4")), biases, create_leaf(np.array([[2, -1, 1]], "i4")))
    assert evaluate_tensor(result)[0, 0].tolist() == [[31, 41], [1, 1], [11, 21]]


@parametrize_role
def test_nan_in_unselected_experts_does_not_propagate(role):
    finite_experts = create_random_array(6, 5, 16)
    x = create_leaf(create_random_array(3, 1, 16))
    ids = create_leaf(np.array([[1, 4], [-1, 2], [4, 4]], "i4"))
    experts_with_nan = finite_experts.copy()
    experts_with_nan[[0, 3, 5]] = np.nan
    expected, actual = (
        evaluate_tensor(ggml.mul_mat_id(create_leaf(experts, role=role), x, ids))
        for experts in (finite_experts, experts_with_nan)
    )
    assert np.array_equal(expected, actual)


@pytest.mark.parametrize(
    ("type_name", "element_type"),
    [("q4_0", "i4"), ("q4_K", "i4"), ("q5_1", "i8"), ("q6_K", "i8"), ("q8_0", "i8"), ("mxfp4", "i8"), ("iq4_nl", "i8")],
)
def test_quantized_experts_stay_packed_and_match_dequantized(type_name, element_type):
    experts = create_quantized_weight(type_name, 256, 64, 4)
    result = build_routed_matmul(experts, 9, 2, min_id=-1)
    graph = ovf.Graph.of(result)
    constants = [op for op in convert_graph(graph).get_ops() if op.get_type_name() == "Constant"]
    assert sum(op.get_byte_size() for op in constants) < 1.2 * experts.size
    assert element_type in list_matmul_weight_types(compile_for_cpu(graph))
    dequantized = create_leaf(decode_blocks(experts.type, experts.read_blocks()))
    assert (
        compute_nmse(evaluate_tensor(build_routed_matmul(dequantized, 9, 2, min_id=-1)), evaluate_tensor(result))
        < 1e-10
    )


def test_single_block_expert_matches_mul_mat():
    expert = create_quantized_weight("q5_1", 32)
    x = create_leaf(create_random_array(3, 1, 32))
    result = ggml.mul_mat_id(expert, x, create_leaf(np.zeros((3, 1), "i4")))
    assert compute_nmse(evaluate_tensor(ggml.mul_mat(expert, x)), evaluate_tensor(result)) < 1e-10


def build_expert_layer(up, down, biases, x, scores):
    ids = ggml.argsort_top_k(scores, 2)
    return ggml.add_id(ggml.mul_mat_id(down, ggml.mul_mat_id(up, x, ids), ids), biases, ids)


@parametrize_role
def test_symbolic_token_count_matches_static(role):
    n_tokens = ggml.symbol("n_tokens")
    down = create_random_array(1, 5, 7, 16)
    weights = (
        create_quantized_weight("q4_1", 64, 16, 5),
        create_leaf(down, "down", role),
        create_leaf(create_random_array(5, 7), role="weight"),
    )
    inputs = ggml.new_tensor("f32", (64, 1, n_tokens), "x"), ggml.new_tensor("f32", (5, n_tokens), "scores")
    model = compile_for_cpu(ovf.Graph.of(build_expert_layer(*weights, *inputs)))
    for token_count in (1, 40, 3):
        x = create_random_array(1, token_count, 1, 64)
        scores = create_random_array(1, 1, token_count, 5)
        actual = model({"x": x, "scores": scores} | ({"down": down} if role == "input" else {}))[0]
        assert (
            compute_nmse(evaluate_tensor(build_expert_layer(*weights, create_leaf(x), create_leaf(scores))), actual)
            < 1e-10
        )


def test_layer_sorts_expert_ids_once_and_round_trips_through_ir(tmp_path):
    x = create_random_array(1, 3, 1, 64)
    scores = create_random_array(1, 1, 3, 5)
    weights = (
        create_quantized_weight("q4_0", 64, 32, 5),
        create_quantized_weight("q8_0", 32, 16, 5),
        create_leaf(create_random_array(5, 16), role="weight"),
    )
    result = build_expert_layer(*weights, create_leaf(x, "x"), create_leaf(scores, "scores"))
    ov.save_model(convert_graph(ovf.Graph.of(result)), tmp_path / "layer.xml", compress_to_fp16=False)
    model = ov.Core().read_model(tmp_path / "layer.xml")
    assert count_emitted_ops(model)["GroupedMatMul"] == 2
    assert count_emitted_ops(model)["TopK"] == 2  # one for the router, one to sort the token-expert pairs
    restored = ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert sorted(list_matmul_weight_types(restored)) == ["i4", "i8"]
    assert compute_nmse(evaluate_tensor(result), restored({"x": x, "scores": scores})[0]) < 1e-10


@pytest.mark.parametrize("shape", [(4, 2, 8), (2, 1, 8), (4, 1, 4)])
def test_incompatible_shapes_raise(shape):
    valid_node = build_routed_matmul(create_leaf(create_random_array(4, 5, 8)), 4, 3)
    x = create_leaf(create_random_array(*shape))
    experts, _, ids = valid_node.src
    with pytest.raises(ovf.InputError, match="cannot route"):
        ggml.mul_mat_id(experts, x, ids)
    with pytest.raises(ovf.FormatError, match="cannot route"):
        evaluate_tensor(replace(valid_node, src=(experts, x, ids)))


@parametrize_role
def test_routing_is_exact_in_16_bit_precision(role):
    experts = create_random_array(1, 8, 16, 32)
    x = create_random_array(1, 300, 1, 32)
    ids = create_expert_ids(300, 3, 8, min_id=-1)[None, None]
    result = ggml.mul_mat_id(create_leaf(experts, "experts", role), create_leaf(x, "x"), create_leaf(ids, "ids"))
    inputs = {"x": x, "ids": ids} | ({"experts": experts} if role == "input" else {})
    assert compute_nmse(evaluate_tensor(result), compile_for_cpu(ovf.Graph.of(result), "auto")(inputs)[0]) < 1e-4
