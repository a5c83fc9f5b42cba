"""Fused nodes, against the standard translators of the nodes that they replace."""

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml import RopeMode
from op_table.kernels.program import FUSED_OP
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.runners.stateless import StatelessRunner
from tests.support import tiny_models
from tests.support.families import write_family
from tests.support.graphs import count_executed_ops, create_leaf, create_quantized_weight, create_random_array
from tests.support.hybrids import HYBRIDS, write_hybrid

pytestmark = pytest.mark.usefixtures("host_isa")

TOKENS = ggml.symbol("n_tokens")
WIDTH = 96


def create_vector(*ne):
    return create_leaf(create_random_array(*ne[::-1]), role="weight")


def split_heads(x, head_size=12):
    return ggml.reshape(x, head_size, WIDTH // head_size, TOKENS)


def rotate(x, **options):
    positions = ggml.new_tensor("i32", [TOKENS], "positions")
    return ggml.rope(split_heads(x, 24), positions, None, **{"n_dims": 24, "mode": RopeMode.NEOX} | options)


def sum_weighted_rows(x):
    factors = ggml.reshape(ggml.cont(ggml.split(x, 8)[0]), 1, 8, TOKENS)
    return ggml.out_prod(split_heads(x), factors)


def gather_top_values(x):
    return ggml.get_rows(ggml.reshape(x, 1, WIDTH, TOKENS), ggml.top_k(x, 5))


def add_expert_biases(x):
    return ggml.add_id(split_heads(x), create_vector(12, WIDTH), ggml.top_k(x, 8))


def normalize_sum(x):
    return x / ggml.clamp(ggml.sum_rows(ggml.sqr(x)), 1, 1e4)


ROW_CASES = {
    "bias and gains": lambda x: ggml.rms_norm(x + create_vector(WIDTH), 1e-5) * create_vector(WIDTH),
    "norm of each head": lambda x: ggml.rms_norm(split_heads(x), 1e-2) * create_vector(12),
    "layer norm": lambda x: ggml.norm(x, 1e-5) * create_vector(WIDTH) + create_vector(WIDTH),
    "layer norm of each head": lambda x: ggml.norm(split_heads(x), 1e-2),
    "factor of each head": lambda x: split_heads(x) * create_vector(1, 8),
    "scale": lambda x: ggml.scale(x, 0.3, -2),
    "squared relu": lambda x: ggml.sqr(ggml.relu(x)),
    "sigmoid": ggml.sigmoid,
    "silu": ggml.silu,
    "gelu": ggml.gelu,
    "exact gelu": ggml.gelu_erf,
    "softplus": ggml.softplus,
    "swiglu of views": lambda x: ggml.swiglu(*map(ggml.cont, ggml.split(x, 45, 45))),
    "geglu of halves": lambda x: ggml.geglu(x, None),
    "exact geglu of halves": lambda x: ggml.geglu_erf(x, None),
    "clamped swiglu": lambda x: ggml.swiglu_oai(x, ggml.scale(x, -0.5), 1.702, 7),
    "strided copy": lambda x: ggml.silu(ggml.cont(ggml.split(split_heads(x), 5, 7)[1])),
    "rope": rotate,
    "partial rope with a magnitude": lambda x: rotate(x, n_dims=10, attn_factor=1.3),
    "router": lambda x: ggml.mul_mat(create_vector(WIDTH, 11), x),
    "softmax": lambda x: ggml.soft_max(split_heads(x)),
    "top values": gather_top_values,
    "expert biases": add_expert_biases,
    "normalized sum": normalize_sum,
    "weighted sum": sum_weighted_rows,
}


def run_fused_graph(graph, inputs):
    """Return the outputs and the ops of the fused graph."""
    compiler = Compiler(Device.for_inference("CPU", "auto")).select_matmuls(graph)
    graph = compiler.fuse_kernels(graph)
    converter = compiler.create_converter()
    compiled = compiler.compile_model(converter.convert_graph(graph), {"INFERENCE_PRECISION_HINT": "f32"})
    results = compiled({port.any_name: inputs[port.any_name] for port in compiled.inputs})
    return results.to_tuple(), [node.op for node in graph.nodes if node.is_compute_op]


@pytest.mark.parametrize("name", ROW_CASES)
def test_row_function_matches_its_translator(name):
    x = ggml.new_tensor("f32", [WIDTH, TOKENS], "x")
    result = ROW_CASES[name](x)
    graph = ovf.Graph.of(result, ggml.mul_mat(create_quantized_weight("q8_0", WIDTH, 8), x))
    token_count = 101  # several blocks of tokens
    inputs = {
        "x": create_random_array(1, 1, token_count, WIDTH) * np.geomspace(0.01, 100, token_count, dtype="f4")[:, None],
        "positions": np.arange(token_count, dtype="i4").reshape(1, 1, 1, -1),
    }
    (actual, _), ops = run_fused_graph(graph, inputs)
    assert set(ops[ops.index(FUSED_OP) :]) == {FUSED_OP, "CONT"} and ops.count(FUSED_OP) == 1
    reference = ovf.Graph.of(result).bind(n_tokens=token_count)
    (expected,) = ovf.run(
        reference,
        inputs={leaf.name: inputs[leaf.name] for leaf in reference.leaves if leaf.role == "input"},
        precision="exact",
    )
    row_maxima = abs(expected.reshape(token_count, -1)).max(1, keepdims=True)
    assert (abs(actual - expected).reshape(token_count, -1) <= 2e-6 * row_maxima).all()


def test_top_k_takes_the_first_of_equal_values():
    x = ggml.new_tensor("f32", [WIDTH, TOKENS], "x")
    graph = ovf.Graph.of(ggml.top_k(x, 70), ggml.mul_mat(create_quantized_weight("q8_0", WIDTH, 8), x))
    values = create_random_array(1, 1, 9, WIDTH).clip(-0.3, 1)
    (actual, _), ops = run_fused_graph(graph, {"x": values})
    assert "TOP_K" not in ops and actual.dtype == "i4"
    np.testing.assert_array_equal(actual, np.argsort(-values, kind="stable")[..., :70])


def test_layer_norm_of_rows_with_a_large_mean():
    x = ggml.new_tensor("f32", [WIDTH, TOKENS], "x")
    graph = ovf.Graph.of(ggml.norm(x, 0), ggml.mul_mat(create_quantized_weight("q8_0", WIDTH, 8), x))
    deviations = np.resize(np.array([1, -1], "f4"), (1, 1, 3, WIDTH))
    (actual, _), ops = run_fused_graph(graph, {"x": deviations + 10_000})
    assert "NORM" not in ops
    np.testing.assert_array_equal(actual, deviations)


def test_fused_node_reads_a_tensor_before_it_is_overwritten():
    x = ggml.new_tensor("f32", [WIDTH, TOKENS], "x")
    copy = ggml.sin(x)
    before = ggml.scale(copy, 2)
    product = ggml.mul_mat(create_quantized_weight("q8_0", WIDTH, 8), before)
    overwritten = ggml.cpy(ggml.cos(x), copy)
    values = create_random_array(1, 1, 3, WIDTH)
    (actual_before, actual_after, _), _ = run_fused_graph(
        ovf.Graph.of(before, ggml.scale(overwritten, 2), product), {"x": values}
    )
    np.testing.assert_allclose(actual_before, 2 * np.sin(values), atol=1e-6)
    np.testing.assert_allclose(actual_after, 2 * np.cos(values), atol=1e-6)


@pytest.fixture
def write_quantized_model(tmp_path, monkeypatch):
    """A function that writes a tiny model of a family, with its matrices in Q8_0."""
    write_gguf = tiny_models.write_gguf

    def quantize_tensor(name, values):
        is_matrix = (
            np.ndim(values) > 1 and name.endswith(".weight") and not any(part in name for part in ("norm", "gate_inp"))
        )
        return (values, "q8_0") if is_matrix and values.shape[-1] % 32 == 0 else values

    def write_quantized_gguf(path, metadata, tensors):
        return write_gguf(path, metadata, {name: quantize_tensor(name, values) for name, values in tensors.items()})

    monkeypatch.setattr(tiny_models, "write_gguf", write_quantized_gguf)
    return lambda name: (write_hybrid if name in HYBRIDS else write_family)(tmp_path / "model.gguf", name)


def compute_step_logits(model):
    """Return the logits of a prefill, of a step that verifies draft tokens, and of single tokens."""
    token_ids = tiny_models.create_token_ids(100)
    sequence = model.sequence()
    parts = [token_ids[:61], token_ids[61:81], *([token_id] for token_id in token_ids[81:])]
    return np.concatenate([sequence.extend(part, "all") for part in parts])


FAMILY_NAMES = ["qwen3moe", "gemma4", "gpt-oss", "deepseek2", "mpt", "mamba2", "qwen35", "gemma2", "llama4"]


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_fusion_adds_no_error_to_a_model(write_quantized_model, monkeypatch, name):
    """The median of each kind of step excludes the positions at which rounding selects another expert."""
    path = write_quantized_model(name)
    expected = compute_step_logits(ovf.load(path, context=256, precision="exact"))

    def measure_errors(model):
        assert count_executed_ops(model.compiled)["Reference"]
        errors = ((compute_step_logits(model) - expected) ** 2).sum(1) / (expected**2).sum(1)
        return np.array([*map(np.median, np.split(errors, [61, 81]))])

    fused_errors = measure_errors(ovf.load(path, context=256))
    monkeypatch.setattr(Compiler, "fuses_kernels", False)
    assert (fused_errors < 2 * measure_errors(ovf.load(path, context=256))).all()


def test_stateless_runner_makes_one_kernel_call_for_each_layer(write_quantized_model):
    path = write_quantized_model("gemma2")
    model = ovf.load(path, context=256)
    assert isinstance(model.runner, StatelessRunner)
    assert count_executed_ops(model.compiled)["Reference"] == 4  # two layers, the first queries and the logits
    assert not count_executed_ops(ovf.load(path, context=256, kernels="openvino").compiled)["Reference"]
