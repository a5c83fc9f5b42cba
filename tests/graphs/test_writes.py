"""The write cases of docs/writes.md."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    compile_for_cpu,
    convert_graph,
    count_emitted_ops,
    create_leaf,
    create_random_array,
    evaluate_tensor,
)

slot = ggml.symbol("slot")
n_seqs = ggml.symbol("n_seqs")


def run_and_compare_with_ggml(reference, graph, symbols, **arrays):
    """Return the squeezed outputs of `graph`, after asserting that they equal ggml's for the same inputs."""
    model = compile_for_cpu(graph)
    inputs = {name: np.array(array, ndmin=4) for name, array in arrays.items()}
    inputs |= {name: np.array(value, "i4") for name, value in symbols.items()}
    outputs = model({port.any_name: inputs[port.any_name] for port in model.inputs}).to_tuple()
    assert_outputs_equal(outputs, reference.compute_graph(graph.bind(**symbols), arrays))
    return [np.squeeze(output) for output in outputs]


def run_static_and_compare_with_ggml(reference, graph):
    """Return the outputs of a graph without symbols, after asserting that they equal ggml's."""
    outputs = ovf.run(graph)
    assert_outputs_equal(outputs, reference.compute_graph(graph))
    return outputs


def assert_outputs_equal(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected)


def list_data_movement_ops(graph):
    """Return the types of the ops that move floats. Ops on indices and shapes are excluded."""
    model = convert_graph(graph)
    op_types = [op.get_type_name() for op in model.get_ordered_ops() if op.get_output_element_type(0).is_real()]
    return [op_type for op_type in op_types if op_type in ("ScatterUpdate", "Concat", "Slice", "Gather")]


def test_case_1_recurrent_state(reference):
    states = ggml.new_tensor("f32", [6, 5], "states", cache="slots")
    packed = ggml.new_tensor("f32", [4 * n_seqs + 6 * n_seqs], "packed")  # a scan's outputs, then its states
    tail = ggml.view_2d(packed, 6, n_seqs, 24, 16 * n_seqs)
    graph = ovf.Graph.of(writes=[ggml.cpy(tail, ggml.view_2d(states, 6, n_seqs, 24, 24 * slot))])
    assert list_data_movement_ops(graph) == ["Slice", "ScatterUpdate"]
    for first_slot, sequence_count in [(0, 5), (2, 2), (4, 1)]:
        before = create_random_array(5, 6)
        update = create_random_array(10 * sequence_count)
        symbols = {"slot": first_slot, "n_seqs": sequence_count}
        (after,) = run_and_compare_with_ggml(reference, graph, symbols, states=before, packed=update)
        before[first_slot : first_slot + sequence_count] = update[4 * sequence_count :].reshape(sequence_count, 6)
        np.testing.assert_array_equal(after, before)


def test_case_2_conv_state(reference):
    n_valid = ggml.symbol("n_valid", max=8)
    states = ggml.new_tensor("f32", [20, 4], "states", cache="slots")
    columns = ggml.new_tensor("f32", [3 + 8, 5, 2], "columns")  # the old window, then a chunk of 8 tokens
    window = ggml.view_3d(columns, 3, 5, 2, *columns.nb[1:3], 4 * n_valid)
    graph = ovf.Graph.of(writes=[ggml.cpy(window, ggml.view_2d(states, 15, 2, 80, 80 * slot + 4 * 5))])
    assert sorted(list_data_movement_ops(graph)) == ["Gather", "Gather", "ScatterUpdate", "ScatterUpdate"]
    assert all(op.get_output_partial_shape(0).is_static for op in convert_graph(graph).get_ops())
    for first_slot, valid_count in [(0, 8), (2, 3), (1, 0)]:
        before = create_random_array(4, 20)
        update = create_random_array(2, 5, 11)
        symbols = {"slot": first_slot, "n_valid": valid_count}
        (after,) = run_and_compare_with_ggml(reference, graph, symbols, states=before, columns=update)
        before[first_slot : first_slot + 2, 5:] = update[..., valid_count : valid_count + 3].reshape(2, 15)
        np.testing.assert_array_equal(after, before)


def test_case_3_defrag_remainder(reference):
    n_moved = ggml.symbol("n_moved")
    before = create_random_array(5, 6)
    states = create_leaf(before, "states", cache="slots")
    rows = ggml.new_tensor("i32", [n_moved], "rows")
    write = ggml.cpy(ggml.get_rows(states, rows), ggml.view_2d(states, 6, n_moved, 24, 24 * (slot + n_seqs)))
    graph = ovf.Graph.of(writes=[write])
    assert list_data_movement_ops(graph) == ["Gather", "ScatterUpdate"]
    symbols = {"n_moved": 2, "slot": 1, "n_seqs": 2}
    (after,) = run_and_compare_with_ggml(reference, graph, symbols, states=before, rows=np.array([0, 3], "i4"))
    np.testing.assert_array_equal(after, before[[0, 1, 2, 0, 3]])

    empty_write = graph.bind(n_moved=0, slot=1, n_seqs=2)
    assert list_data_movement_ops(empty_write) == []
    np.testing.assert_array_equal(ovf.run(empty_write)[0][0, 0], before)


def test_case_4_flat_view(reference):
    before = create_random_array(20)
    update = create_random_array(2, 3)
    flat = create_leaf(before, role="state")
    write = ggml.cpy(create_leaf(update), ggml.view_1d(flat, 6, 4 * 5))
    graph = ovf.Graph.of(ggml.cont(flat), writes=[write])
    assert list_data_movement_ops(graph) == ["Slice", "Slice", "Concat"]
    before[5:11] = update.ravel()
    np.testing.assert_array_equal(run_static_and_compare_with_ggml(reference, graph)[0].ravel(), before)


@pytest.mark.parametrize("transposed", [False, True])
def test_case_5_whisper_decoder_kv(reference, transposed):
    n_tokens = ggml.symbol("n_tokens", max=10)
    n_past = ggml.symbol("n_past", max=10 - n_tokens)
    cache = ggml.new_tensor("f16", [2 * 10 * 4], "cache", role="state")  # 2 layers of 10 tokens of 4 values
    update = ggml.new_tensor("f32", [4, n_tokens], "update")
    layer_offset = 2 * 10 * 4
    if transposed:
        write = ggml.cpy(ggml.transpose(update), ggml.view_2d(cache, n_tokens, 4, 2 * 10, layer_offset + 2 * n_past))
        cache_view = ggml.transpose(ggml.view_2d(cache, n_past + n_tokens, 4, 2 * 10, layer_offset))
    else:
        write = ggml.cpy(update, ggml.view_1d(cache, 4 * n_tokens, layer_offset + 2 * 4 * n_past))
        cache_view = ggml.view_2d(cache, 4, n_past + n_tokens, 2 * 4, layer_offset)
    graph = ovf.Graph.of(ggml.cast(cache_view, "f32"), writes=[write])  # no edge leads from the write to the read
    assert list_data_movement_ops(graph).count("ScatterUpdate") == 1
    assert "Gather" not in list_data_movement_ops(graph)
    (scatter,) = (op for op in convert_graph(graph).get_ops() if op.get_type_name() == "ScatterUpdate")
    assert np.prod(scatter.get_output_shape(0)) == 40  # the region of one layer

    memory = create_random_array(80).astype("f2")
    tokens = create_random_array(10, 4)
    other_layer = memory[:40].copy()
    for start, end in [(0, 3), (3, 4), (4, 10)]:
        symbols = {"n_past": start, "n_tokens": end - start}
        actual, memory = run_and_compare_with_ggml(reference, graph, symbols, cache=memory, update=tokens[start:end])
        np.testing.assert_array_equal(actual, tokens[:end].astype("f2"))
    np.testing.assert_array_equal(memory[:40], other_layer)


@pytest.mark.parametrize(("n_audio", "expected_ops"), [(8, ["Concat"]), (6, ["ScatterUpdate"] * 2 + ["Concat"])])
def test_case_6_whisper_cross_kv(reference, n_audio, expected_ops):
    before = create_random_array(2, 8, 4)  # 2 layers, each padded to 8 positions
    cache = create_leaf(before.ravel(), cache="slots")
    layers = create_random_array(2, n_audio, 4, seed=1)
    writes = [ggml.cpy(create_leaf(layers[i]), ggml.view_1d(cache, 4 * n_audio, 128 * i)) for i in range(2)]
    reads = [ggml.relu(ggml.view_2d(cache, 4, 8, 16, 128 * i)) for i in range(2)]
    graph = ovf.Graph.of(*reads, writes=writes)
    assert [op_type for op_type in list_data_movement_ops(graph) if op_type != "Slice"] == expected_ops
    before[:, :n_audio] = layers
    *actual, after = run_static_and_compare_with_ggml(reference, graph)
    np.testing.assert_array_equal(after.reshape(2, 8, 4), before)
    np.testing.assert_array_equal(np.squeeze(actual), np.maximum(before, 0))


def test_copy_converts_type_and_shape():
    values = create_random_array(4, 6)
    graph = ovf.Graph.of(writes=[ggml.cpy(create_leaf(values), create_leaf(np.zeros((2, 12), "f2"), role="state"))])
    assert set(count_emitted_ops(convert_graph(graph, "auto"))) == {
        "Parameter",
        "Constant",
        "Convert",
        "Reshape",
        "Result",
    }
    np.testing.assert_array_equal(ovf.run(graph)[0], values.astype("f2").reshape(1, 1, 2, 12))


def test_append_cache_becomes_model_state():
    n_tokens = ggml.symbol("n_tokens")
    n_past = ggml.symbol("n_past")
    cache = ggml.new_tensor("f32", [4, n_past + n_tokens], "history", cache="append")
    new_rows = ggml.view_4d(cache, 4, n_tokens, 1, 1, *cache.nb[1:], 16 * n_past)
    write = ggml.cpy(ggml.new_tensor("f32", [4, n_tokens], "update"), new_rows)
    request = compile_for_cpu(ovf.Graph.of(ggml.neg(cache), writes=[write])).create_infer_request()
    rows = create_random_array(1, 1, 5, 4)
    for start, end in [(0, 2), (2, 5)]:
        actual = request.infer({"update": rows[:, :, start:end], "beam_idx": np.zeros(1, "i4")})[0]
        np.testing.assert_array_equal(actual, -rows[:, :, :end])
    assert [state.name for state in request.query_state()] == ["history"]


def test_exact_precision_preserves_f16_rounding():
    ties = (np.arange(1024, 1100) + 0.5) / 1024
    values = np.array(
        [
            *ties,
            *create_random_array(200) * 100,
            *create_random_array(50) * 1e-6,
            65519,
            65520,
            -1e9,
            np.inf,
            0,
            2**-25,
        ],
        "f4",
    )
    with np.errstate(over="ignore"):
        expected = values.astype("f2").astype("f4")
    np.testing.assert_array_equal(
        evaluate_tensor(ggml.cast(ggml.cast(create_leaf(values), "f16"), "f32")).ravel(), expected
    )


def test_bf16_cast_rounds_to_nearest_even_and_returns_f32():
    actual = evaluate_tensor(ggml.cast(create_leaf(np.array([257, 259, 258.9, -1e38, -np.inf], "f4")), "bf16")).ravel()
    assert actual.dtype == "f4"
    np.testing.assert_array_equal(actual, np.array([256, 260, 258, -1.171875 * 2.0**126, -np.inf], "f4"))


def test_integer_cast_truncates():
    assert evaluate_tensor(ggml.cast(create_leaf([1.9, -1.9, 2.5, -0.2]), "i32")).ravel().tolist() == [1, -1, 2, 0]


def test_int64_values_are_preserved():
    a = np.array([2**40, -3, 7])
    b = np.array([-(2**62), 2**40, 2**31])
    assert evaluate_tensor(ggml.concat(create_leaf(a), create_leaf(b, role="weight"), 0)).ravel().tolist() == [*a, *b]
    with pytest.raises(ovf.UnsupportedError, match="more than 32 bits"):
        evaluate_tensor(ggml.cast(create_leaf(a), "f32"))


def test_bf16_results_near_the_f32_maximum_round_to_nearest():
    values = np.array([257.5, 258.9, -259.1, 255.1], "f4") * np.float32(2.0**115)
    actual = evaluate_tensor(ggml.cast(create_leaf(values), "bf16")).ravel()
    assert (actual / np.float32(2.0**115)).tolist() == [258, 258, -260, 255]
