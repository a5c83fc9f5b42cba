from functools import partial

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    compile_for_cpu,
    compute_nmse,
    convert_graph,
    count_emitted_ops,
    count_executed_ops,
    create_f32_leaf,
    create_leaf,
    create_random_array,
    evaluate_tensor,
)

N_TOKENS = ggml.symbol("n_tokens")
N_SEQS = ggml.symbol("n_seqs")


def create_uniform_input(name, *ne, low=-1.0, high=1.0):
    """Return an input with uniform values seeded by `name` and `ne`, or without values if `ne` has a symbol."""
    if not all(isinstance(n, int) for n in ne):
        return ggml.new_tensor("f32", ne, name)
    return create_leaf(np.random.default_rng([*name.encode(), *ne]).uniform(low, high, ne[::-1]), name)


def build_ssm_conv(n_tokens, n_seqs, width=4, create_input=create_uniform_input):
    return ggml.ssm_conv(create_input("x", width - 1 + n_tokens, 6, n_seqs), create_input("kernel", width, 6))


def build_ssm_scan(
    n_tokens, n_seqs, width=3, n_groups=2, decays=1, max_decay_rate=0.05, n_states=1, create_input=create_uniform_input
):
    slots = (
        ggml.new_tensor("i32", [n_seqs], "ids")
        if n_seqs is N_SEQS
        else create_leaf(np.arange(n_seqs, dtype="i4"), "ids")
    )
    a = create_input("a", decays, 4, low=-max_decay_rate, high=0)
    b, c = (create_input(name, 8, n_groups, n_tokens, n_seqs) for name in "bc")
    x = create_input("x", width, 4, n_tokens, n_seqs)
    dt = create_input("dt", 4, n_tokens, n_seqs, low=-3, high=3)
    return ggml.ssm_scan(create_input("state", 8, width, 4, n_seqs), x, dt, a, b, c, slots, n_states)


def build_delta_net(
    n_tokens, n_seqs, width=16, n_key_heads=2, n_key_seqs=None, n_gates=1, n_states=1, create_input=create_uniform_input
):
    q, k = (ggml.l2_norm(create_input(name, width, n_key_heads, n_tokens, n_key_seqs or n_seqs), 1e-6) for name in "qk")
    gate = create_input("gate", n_gates, 4, n_tokens, n_seqs, low=-0.1, high=0)
    beta = create_input("beta", 1, 4, n_tokens, n_seqs, low=0)
    v = create_input("v", width, 4, n_tokens, n_seqs)
    state = create_input("state", width, width, 4, n_seqs)
    return ggml.gated_delta_net(q, k, v, gate, beta, state, n_states)


def build_wkv6(n_tokens, n_seqs, create_input=create_uniform_input):
    k, v, r, decay = (create_input(name, 16, 3, n_tokens * n_seqs) for name in "kvrw")
    return ggml.rwkv_wkv6(k, v, r, create_input("bonus", 16, 3), decay, create_input("state", 16 * 16 * 3, n_seqs))


def build_wkv7(n_tokens, n_seqs, create_input=create_uniform_input):
    # ggml's kernel needs a head size that is a multiple of 64.
    r, decay, k, v, a, b = (create_input(name, 64, 2, n_tokens * n_seqs) for name in "rwkvab")
    return ggml.rwkv_wkv7(
        r, decay, k, v, ggml.l2_norm(a, 1e-7), ggml.l2_norm(b, 1e-7), create_input("state", 64 * 128, n_seqs)
    )


def build_gated_linear_attention(n_tokens, n_seqs, create_input=create_uniform_input):
    operands = (create_input(name, 16, 3, n_tokens * n_seqs) for name in "kvqw")
    return ggml.gated_linear_attn(*operands, create_input("state", 16 * 16 * 3, n_seqs), 0.25)


def build_triangular_solve(size, column_count):
    return ggml.solve_tri(
        create_uniform_input("a", size, size, 3, 2, low=0.1), create_uniform_input("b", column_count, size, 3, 2)
    )


def build_delta_net_with_shared_qkv():
    x = ggml.permute(
        ggml.concat(*(create_uniform_input(name, 16, 2, 4, low=-0.3, high=0.3) for name in "xy"), 1), 0, 2, 1, 3
    )
    gate = create_uniform_input("gate", 1, 4, 4, high=0)
    beta = create_uniform_input("beta", 1, 4, 4, low=0)
    return ggml.gated_delta_net(x, x, x, gate, beta, create_uniform_input("state", 16, 16, 4))


def build_ssm_scan_with_slot_ids():
    _, *operands, _ = build_ssm_scan(5, 2).src
    return ggml.ssm_scan(create_uniform_input("state", 8, 3, 4, 5), *operands, create_leaf(np.array([4, 1], "i4")))


SCANS = {
    "mamba 1": partial(build_ssm_scan, width=1, n_groups=1, decays=8),
    "mamba 2": build_ssm_scan,
    "delta": build_delta_net,
    "delta by channel": partial(build_delta_net, n_gates=16),
    "rwkv 6": build_wkv6,
    "rwkv 7": build_wkv7,
    "gated linear": build_gated_linear_attention,
}
RECURRENT_OPS = {"conv": build_ssm_conv, **SCANS}
CASES = {
    **{f"{name}, {n} tokens": partial(build, n, 2) for name, build in RECURRENT_OPS.items() for n in (1, 7)},
    "conv of width 1": partial(build_ssm_conv, 5, 1, width=1),
    "conv of width 9": partial(build_ssm_conv, 5, 3, width=9),
    "mamba 1 with groups and wide heads": partial(build_ssm_scan, 5, 2, decays=8),
    "mamba 2, full chunks": partial(build_ssm_scan, 128, 1, n_groups=1),
    "mamba 2, partial chunk": partial(build_ssm_scan, 150, 2, n_groups=4),
    "mamba 2, large decay rates": partial(build_ssm_scan, 70, 1, max_decay_rate=1e4),
    "mamba 2, earlier states": partial(build_ssm_scan, 70, 2, n_states=3),
    "mamba 2, every state": partial(build_ssm_scan, 3, 2, n_states=3),
    "mamba 2, selected slots": build_ssm_scan_with_slot_ids,
    "delta, odd head size": partial(build_delta_net, 70, 1, width=7, n_key_heads=4),
    "delta, shared sequences": partial(build_delta_net, 5, 4, n_key_heads=1, n_key_seqs=2),
    "delta, earlier states": partial(build_delta_net, 9, 2, n_states=4),
    "delta by channel, every state": partial(build_delta_net, 4, 2, n_gates=16, n_states=4),
    "delta of one permuted tensor": build_delta_net_with_shared_qkv,
    **{f"triangle of {size}": partial(build_triangular_solve, size, 5) for size in (1, 2, 11, 64)},
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-9


def create_token_leaf(*values):
    """Return a leaf for one sequence and one head. `values` has a scalar or a row for each token."""
    return create_leaf(np.array(values, "f4").reshape(len(values), 1, -1))


def create_matrix_leaf(*rows):
    return create_f32_leaf(rows)


def assert_values(result, expected):
    np.testing.assert_allclose(evaluate_tensor(result).ravel(), expected, rtol=1e-5, atol=1e-6)


def test_ssm_conv_known_values():
    assert_values(
        ggml.ssm_conv(create_matrix_leaf([1, 2, 3], [4, 5, 6]), create_matrix_leaf([1, 10], [-1, 0])), [21, -4, 32, -5]
    )


@pytest.mark.parametrize(
    ("decays", "expected"), [([0.5], [5 + 8, 2.5, 2.5, 6]), ([0.5, 0.25], [5 + 4, 2.5, 2.5, 3])], ids=["2", "1"]
)
def test_ssm_scan_known_values(decays, expected):
    dt = create_matrix_leaf(*[[np.log(np.e - 1)]] * 2)  # its softplus is 1
    x = create_token_leaf(1, 2)
    b = create_token_leaf([1, 0], [0, 1])
    c = create_token_leaf([1, 1], [1, 0])
    slot = create_leaf(np.zeros(1, "i4"))
    assert_values(
        ggml.ssm_scan(create_matrix_leaf([8, 16]), x, dt, create_matrix_leaf(np.log(decays)), b, c, slot), expected
    )


def test_delta_net_known_values():
    q = create_token_leaf(1, 2)
    k = create_token_leaf(1, 1)
    v = create_token_leaf(4, 8)
    gate = np.log([0.5, 1])
    beta = create_token_leaf(0.5, 0.25)
    result = ggml.gated_delta_net(q, k, v, create_token_leaf(*gate), beta, create_matrix_leaf([4]), n_states=2)
    assert_values(result, [3, 8.5, 4.25, 3])


def test_rwkv6_known_values():
    result = ggml.rwkv_wkv6(
        create_token_leaf(1, 2),
        create_token_leaf(3, 4),
        create_token_leaf(1, 2),
        create_matrix_leaf([10]),
        create_token_leaf(0.5, 2),
        create_matrix_leaf([2]),
    )
    assert_values(result, [32, 168, 16])


def test_rwkv7_known_values():
    r, decay, k, v, a, b = (create_token_leaf(*pair) for pair in [(1, 2), (0.5, 1), (1, 2), (3, 4), (1, -1), (2, 0.5)])
    assert_values(ggml.rwkv_wkv7(r, decay, k, v, a, b, create_matrix_leaf([2])), [8, 24, 12])


def test_gated_linear_attention_known_values():
    k, v, q, decay = (create_token_leaf(*pair) for pair in [(1, 2), (3, 4), (1, 2), (0.5, 2)])
    assert_values(ggml.gated_linear_attn(k, v, q, decay, create_matrix_leaf([2]), 0.5), [2, 16, 16])


def test_solve_tri_reads_only_lower_triangle():
    a = create_matrix_leaf([2, np.nan, np.inf], [1, 1, 9], [3, 2, 4])
    assert_values(ggml.solve_tri(a, create_matrix_leaf([2], [3], [19])), [1, 2, 3])


@pytest.mark.parametrize("name", SCANS)
def test_split_scan_matches_single_pass(name):
    def run_scan(start, stop, state=None):
        def create_input(name, *ne, **limits):
            if name == "state":
                return create_uniform_input(name, *ne) if state is None else create_leaf(state.reshape(ne[::-1]))
            axis = 1 if name == "dt" else 2
            if len(ne) <= 2:
                return create_uniform_input(name, *ne, **limits)
            all_values = create_uniform_input(name, *ne[:axis], 100, **limits).read_bytes().view("f4").reshape(100, -1)
            return create_leaf(all_values[start:stop].reshape(ne[::-1]))

        result = SCANS[name](stop - start, 1, create_input=create_input)
        state_size = result.src[0 if result.op == "SSM_SCAN" else -1].size
        return np.split(evaluate_tensor(result).ravel(), [-state_size])

    outputs, state = run_scan(0, 100)
    first_outputs, intermediate_state = run_scan(0, 30)
    second_outputs, final_state = run_scan(30, 100, intermediate_state)
    assert compute_nmse(outputs, np.concatenate([first_outputs, second_outputs])) < 1e-10
    assert compute_nmse(state, final_state) < 1e-10


SYMBOLIC_CASES = {
    **{name: RECURRENT_OPS[name] for name in ("conv", "mamba 1", "mamba 2", "delta", "delta by channel")},
    "mamba 2, earlier states": partial(build_ssm_scan, n_states=3),
    "delta, earlier states": partial(build_delta_net, n_states=3),
}


@pytest.mark.parametrize("name", SYMBOLIC_CASES)
def test_symbolic_sizes_match_static(name):
    model = compile_for_cpu(ovf.Graph.of(SYMBOLIC_CASES[name](N_TOKENS, N_SEQS)))
    for n_tokens, n_seqs in [(70, 2), (1, 3), (5, 1)]:
        result = SYMBOLIC_CASES[name](n_tokens, n_seqs)
        inputs = {x.name: x.read_bytes().view(x.type.dtype).reshape(x.shape) for x in ovf.Graph.of(result).leaves}
        if len(model.inputs) > len(inputs):  # no input of the convolution has a dimension equal to n_tokens
            inputs["n_tokens"] = np.int32(n_tokens)
        assert compute_nmse(evaluate_tensor(result), model(inputs)[0]) < 1e-10


@pytest.mark.parametrize("name", SCANS)
def test_op_count_is_independent_of_token_count(name):
    single_token, short, long = (convert_graph(ovf.Graph.of(SCANS[name](n_tokens, 2))) for n_tokens in (1, 70, 700))
    assert [count_emitted_ops(model)["Loop"] for model in (single_token, short, long)] == [0, 1, 1]
    assert count_emitted_ops(short) == count_emitted_ops(long)
    bodies = [op.get_function() for model in (short, long) for op in model.get_ops() if op.get_type_name() == "Loop"]
    assert count_emitted_ops(bodies[0]) == count_emitted_ops(bodies[1])


@pytest.mark.parametrize("name", SCANS)
def test_zero_tokens_leave_state_unchanged(name):
    expected = next(x for x in ovf.Graph.of(SCANS[name](1, 2)).leaves if x.name == "state")
    np.testing.assert_array_equal(evaluate_tensor(SCANS[name](0, 2)).ravel(), expected.read_bytes().view("f4"))


@pytest.mark.parametrize("precision", ["exact", "auto"])
@pytest.mark.parametrize("sizes", [(9, 1), (N_TOKENS, N_SEQS)], ids=["static", "symbolic"])
def test_delta_net_is_fused(sizes, precision):
    nodes = count_executed_ops(compile_for_cpu(ovf.Graph.of(build_delta_net(*sizes)), precision))
    assert (nodes["GatedDeltaNet"], nodes["TensorIterator"]) == (1, 0)


def test_ssm_conv_of_transposed_input_executes_no_transpose():
    rows = create_uniform_input("x", 6, N_TOKENS + 3, N_SEQS)
    result = ggml.ssm_conv(ggml.transpose(rows), ggml.from_numpy(create_random_array(6, 4)))
    assert count_executed_ops(compile_for_cpu(ovf.Graph.of(result)))["Transpose"] == 0


@pytest.mark.parametrize("build", [build_ssm_scan, build_delta_net])
@pytest.mark.parametrize("n_states", [-1, 0, 2, 2**31 - 1])
def test_invalid_state_count_raises_format_error(build, n_states):
    result = build(3, 1)
    result.op_params = (n_states, *result.op_params[1:])
    with pytest.raises(ovf.FormatError, match="malformed"):
        evaluate_tensor(result)


@pytest.mark.parametrize("name", [*RECURRENT_OPS, "triangle"])
def test_mismatched_operand_shape_raises_format_error(name):
    result = RECURRENT_OPS.get(name, build_triangular_solve)(3, 2)
    operands = result.src
    for index in range(len(operands)):
        result.src = (*operands[:index], create_uniform_input("mismatched", 5, 5, 5), *operands[index + 1 :])
        with pytest.raises(ovf.FormatError, match="malformed"):
            evaluate_tensor(result)
