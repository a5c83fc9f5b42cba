import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml, registry
from op_table.emit import tanh
from tests.support.graphs import create_leaf, create_random_array, evaluate_tensor


def test_unsupported_ops_are_listed_before_weights_are_read():
    lazy_weight = ggml.new_tensor("f32", [32], role="weight", data=lambda: pytest.fail("a weight was read"))
    x = ggml.relu(lazy_weight)
    nodes = [
        ggml.node(op, "f32", [32], x).named(name) for op, name in [("WARP", "a"), ("WARP", "b"), ("SILU_BACK", "")]
    ]
    with pytest.raises(ovf.UnsupportedError) as error:
        ovf.convert(ovf.Graph.of(*nodes, ggml.cast(x, "q8_0").named("packed")))
    assert str(error.value) == (
        "cannot translate WARP (no translator) at 'a', 'b'; SILU_BACK (a training op) at node 3; "
        "CPY (a write into q8_0) at 'packed'"
    )


def test_custom_op_can_be_registered(monkeypatch):
    monkeypatch.setitem(registry.TRANSLATORS, "SOFT_CAP", None)
    ggml.declare("SOFT_CAP", "cap:f")

    @registry.translates("SOFT_CAP")
    def translate_soft_cap(op):
        return tanh(op.input(0) / op.params.cap) * op.params.cap

    actual = evaluate_tensor(ggml.node("SOFT_CAP", "f32", [2], create_leaf([0.0, 500.0]), cap=2.5))
    np.testing.assert_allclose(actual.ravel(), [0, 2.5])


def test_ambiguous_port_names_get_tensor_index():
    a = create_leaf([1.0], "x")
    b = create_leaf([2.0], "x")
    c = create_leaf([3.0])
    state = create_leaf([0.0], "state", "state")
    total = (a + b + c + create_leaf([4.0], "w", "weight")).named("total")
    graph = ovf.Graph.of(total, writes=[ggml.cpy(total, state)])
    model = ovf.convert(graph)
    get_index = graph.tensors.index
    assert [port.any_name for port in model.inputs] == [
        f"x_{get_index(a)}",
        f"x_{get_index(b)}",
        f"_{get_index(c)}",
        "state",
    ]
    assert [port.names for port in model.outputs] == [{"total"}, {"state.out"}]


def test_output_may_be_leaf_empty_or_repeated():
    x = create_leaf([1.0, 2.0])
    weight = create_leaf([3.0], role="weight")
    results = ovf.run(ovf.Graph.of(x, weight, x, ggml.neg(ggml.view_1d(x, 0, 0))))
    assert [result.ravel().tolist() for result in results] == [[1, 2], [3], [1, 2], []]


def test_run_accepts_inputs_by_name():
    graph = ovf.Graph.of(ggml.neg(ggml.new_tensor("f32", [3, ggml.symbol("n")], "x")))
    np.testing.assert_array_equal(
        ovf.run(graph.bind(n=2), inputs={"x": create_random_array(2, 3)})[0][0, 0], -create_random_array(2, 3)
    )


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda graph: ovf.run(graph), ovf.InputError, "bind its symbols: n"),
        (lambda graph: graph.bind(m=1), ovf.InputError, "no symbol m"),
        (lambda graph: ovf.run(graph.bind(n=2)), ovf.InputError, "has no data"),
        (lambda graph: ovf.run(graph.bind(n=2), inputs={"y": 1}), ovf.InputError, "no input y"),
        (
            lambda graph: ovf.run(graph.bind(n=2), inputs={"x": create_random_array(3, 2)}),
            ovf.InputError,
            r"not \(3, 2\)",
        ),
        (lambda graph: ovf.run(graph, precision="high"), ovf.InputError, "precision"),
        (lambda graph: ovf.run(graph, device="TPU"), ovf.DeviceError, "no device 'TPU'.*CPU"),
        (lambda graph: ovf.run("a.ggraph"), ovf.InputError, "Graph.load"),
        (
            lambda graph: ggml.mul_mat(create_leaf(create_random_array(2, 3)), create_leaf(create_random_array(2, 4))),
            ovf.InputError,
            "cannot multiply",
        ),
        (lambda graph: ggml.view_1d(create_leaf(create_random_array(4)), 3, 8), ovf.InputError, "outside"),
        (
            lambda graph: ggml.reshape(ggml.transpose(create_leaf(create_random_array(2, 3))), 6),
            ovf.InputError,
            "not contiguous",
        ),
    ],
)
def test_invalid_call_raises_descriptive_error(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call(ovf.Graph.of(ggml.neg(ggml.new_tensor("f32", [3, ggml.symbol("n")], "x"))))


def test_deep_graph_does_not_hit_recursion_limit(tmp_path):
    x = create_leaf([0.0])
    for _ in range(3000):
        x = ggml.scale(x, 1, 1)
    ovf.Graph.of(x).save(tmp_path / "deep")
    assert len(ovf.convert(ovf.Graph.load(tmp_path / "deep")).get_ops()) > 3000
