"""The scan kernels, against the standard translators."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.kernels.state_slots import StateSlots
from ov_frontend.passes.fusion.scans import replace_scans
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from tests.support.graphs import compute_nmse, create_leaf, create_quantized_weight, create_random_array

pytestmark = pytest.mark.usefixtures("host_isa")

TOKENS = ggml.symbol("n_tokens")
SEQUENCES = ggml.symbol("n_seqs")


def create_input(name, *ne):
    return ggml.new_tensor("f32", [*ne, TOKENS, SEQUENCES], name)


def create_state(*ne):
    return ggml.reshape(ggml.new_tensor("f32", [int(np.prod(ne)), SEQUENCES], "state", cache="slots"), *ne, SEQUENCES)


def unpack_scan(result, x, state):
    write = ggml.cpy(ggml.view_1d(result, state.size, x.nbytes), state)
    return ovf.Graph.of(ggml.scale(ggml.reshape(ggml.view_1d(result, x.size, 0), *x.ne), 1), writes=[write])


def build_convolution(channel_count, kernel_size):
    state = create_state(channel_count, kernel_size - 1)
    rows = ggml.concat(state, create_input("x", channel_count), 1)
    write = ggml.cpy(ggml.view_3d(rows, *state.ne[:3], *rows.nb[1:3], TOKENS * rows.nb[1]), state)
    kernel = create_leaf(create_random_array(channel_count, kernel_size), role="weight")
    return ovf.Graph.of(ggml.ssm_conv(ggml.transpose(rows), kernel), writes=[write])


def build_selective_scan(head_count, head_size, state_size, group_count, decay_size):
    state = create_state(state_size, head_size, head_count)
    x = create_input("x", head_size, head_count)
    a = create_leaf(-abs(create_random_array(head_count, decay_size)) / 8, role="weight")
    b, c = (create_input(name, state_size, group_count) for name in "bc")
    ids = ggml.new_tensor("i32", [SEQUENCES], "ids")
    return unpack_scan(ggml.ssm_scan(state, x, create_input("dt", head_count), a, b, c, ids), x, state)


def build_delta_rule(head_count, head_size, group_count):
    state = create_state(head_size, head_size, head_count)
    q, k = (ggml.scale(create_input(name, head_size, group_count), 0.7 / head_size**0.5) for name in "qk")
    v = create_input("v", head_size, head_count)
    gate, beta = (ggml.sigmoid(create_input(name, 1, head_count)) for name in ("gate", "beta"))
    return unpack_scan(ggml.gated_delta_net(q, k, v, ggml.scale(gate, -0.1), beta, state), v, state)


CASES = {
    "convolution": lambda: build_convolution(8 * 35, 4),
    "Mamba": lambda: build_selective_scan(20, 1, 16, 1, 16),
    "Mamba 2": lambda: build_selective_scan(6, 9, 24, 2, 1),
    "delta rule": lambda: build_delta_rule(6, 16, 2),
}


def create_inputs(graph):
    leaves = (leaf for leaf in graph.leaves if leaf.role != "weight")
    return {
        leaf.name: np.arange(leaf.size, dtype="i4").reshape(leaf.shape)
        if leaf.name == "ids"
        else create_random_array(*leaf.shape, seed=seed)
        for seed, leaf in enumerate(leaves)
    }


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_states_match_the_translator(name):
    graph = CASES[name]()
    matmul = ggml.mul_mat(create_quantized_weight("q8_0", 32, 8), create_input("x", 32))
    compiler = Compiler(Device.for_inference("CPU", "auto")).select_matmuls(ovf.Graph.of(matmul))
    fused = compiler.fuse_kernels(replace_scans(graph, "ids"))
    assert [node.op for node in fused.nodes if node.is_compute_op] == ["FUSED", "CONT"]
    slots = StateSlots([graph.outputs[1].ne[0]])
    converter = compiler.create_converter(state_slots=slots)
    compiled = compiler.compile_model(converter.convert_graph(fused), {"INFERENCE_PRECISION_HINT": "f32"})
    for token_count, sequence_count in [(1, 1), (20, 5), (101, 2)]:  # one block, blocks of sequences, and of tokens
        reference = graph.bind(n_tokens=token_count, n_seqs=sequence_count)
        inputs = create_inputs(reference)
        expected, expected_state = ovf.run(reference, inputs=inputs, precision="exact")
        previous_state = inputs["state"][0, 0].copy()
        slots.set_buffers([previous_state], [actual_state := np.full_like(previous_state, np.nan)])
        actual = compiled({port.any_name: inputs[port.any_name] for port in compiled.inputs})[0]
        assert compute_nmse(expected, actual) < 1e-10
        assert compute_nmse(expected_state[0, 0], actual_state) < 1e-10
        np.testing.assert_array_equal(previous_state, inputs["state"][0, 0])


def test_scan_whose_new_state_has_another_reader_is_not_replaced():
    graph = CASES["delta rule"]()
    (write,) = (node for node in graph.nodes if node.op == "CPY")
    graph = ovf.Graph.of(graph.outputs[0], ggml.sqr(write.src[0]), writes=[write])
    assert "GATED_DELTA_NET" in {node.op for node in replace_scans(graph, "ids").nodes}
