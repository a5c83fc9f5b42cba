import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from op_table.ggml import RopeMode
from ov_frontend import models
from ov_frontend.exports import dynamic
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.passes import apply_passes
from tests.support.graphs import compute_nmse, count_executed_ops
from tests.support.tiny_models import N_VOCAB, create_tiny_model_tensors, create_token_ids, write_tiny_model

EXACT_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def compute_all_logits(path, token_ids, **options):
    return ovf.load(path, precision="exact", **options).sequence().extend(token_ids, logits="all")


def test_converted_model_has_genai_ports_and_states(llama_path):
    model = ovf.convert(llama_path)
    ports = [
        (port.any_name, port.element_type.get_type_name(), str(port.partial_shape))
        for port in model.inputs + model.outputs
    ]
    assert ports == [
        *((name, "i64", "[?,?]") for name in ("input_ids", "attention_mask", "position_ids")),
        ("beam_idx", "i32", "[?]"),
        ("logits", "f32", f"[?,?,{N_VOCAB}]"),
    ]
    assert {variable.get_info().variable_id for variable in model.get_variables()} == {
        f"past_key_values.{layer}.{part}present.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")
    }
    assert model.output().get_node().input_value(0).get_node().get_type_name() == "MatMul"


def test_saved_converted_model_runs_padded_batch(llama_path, model, tmp_path):
    ov.save_model(ovf.convert(llama_path, "exact"), tmp_path / "m.xml", compress_to_fp16=False)
    compiled = ov.compile_model(tmp_path / "m.xml", "CPU", EXACT_PROPERTIES)
    assert count_executed_ops(compiled)["ScaledDotProductAttention"] == 2
    request = compiled.create_infer_request()
    long_prompt = create_token_ids(9)
    short_prompt = create_token_ids(6, seed=1)
    token_ids = np.array([long_prompt, [0] * 3 + short_prompt])
    attention_mask = np.array([[1] * 9, [0] * 3 + [1] * 6])
    positions = np.maximum(attention_mask.cumsum(1) - 1, 0)
    steps = [
        (token_ids[:, start:end], attention_mask[:, :end], positions[:, start:end], np.arange(2, dtype="i4"))
        for start, end in [(0, 7), (7, 8), (8, 9)]
    ]
    actual = np.concatenate([request.infer(step)["logits"] for step in steps], 1)
    assert compute_nmse(model.sequence().extend(long_prompt, "all"), actual[0]) < 1e-10
    assert compute_nmse(model.sequence().extend(short_prompt, "all"), actual[1, 3:]) < 1e-10


@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize(("architecture", "type_name"), [("llama", "q4_0"), ("qwen2", "q8_0"), ("qwen3", "q4_1")])
def test_attention_rope_norms_and_decompression_are_fused(tmp_path, architecture, type_name, precision):
    path = write_tiny_model(tmp_path / "m.gguf", architecture, type_name=type_name, n_embd=128)
    compiled = ovf.load(path, precision=precision, kernels="openvino").compiled
    op_counts = count_executed_ops(compiled)
    assert (op_counts["PagedAttention"], op_counts["RoPE"], op_counts["RMS"]) == (
        2,
        4,
        9 if architecture == "qwen3" else 5,
    )
    assert not op_counts.keys() & {"MatMul", "Softmax", "Transpose"}
    matmuls = [op for op in compiled.get_runtime_model().get_ops() if op.get_rt_info()["layerType"] == "FullyConnected"]
    # Matrices of at most 4 columns hold Q4_1's offsets.
    matrices = [op.input(1) for op in matmuls if op.input(1).get_shape()[-1] > 4]
    assert {matrix.get_element_type().bitwidth for matrix in matrices} == {int(type_name[1])}


def test_passes_preserve_logits_and_record_origins(llama_path, model, monkeypatch):
    graph = models.build_decoder(read_gguf(llama_path)).graph
    optimized = apply_passes(graph)
    assert {node.params.mode for node in optimized.nodes if node.op == "ROPE"} == {RopeMode.NEOX}
    assert [len(node.origins) for node in optimized.nodes if node.op == "MUL_MAT"] == [3, 1, 2, 1] * 2 + [1]
    monkeypatch.setattr(dynamic, "apply_passes", lambda graph: graph)
    token_ids = create_token_ids(40)
    assert compute_nmse(compute_all_logits(llama_path, token_ids), model.sequence().extend(token_ids, "all")) < 1e-10


def test_fused_qkv_tensor_matches_separate_tensors(model, tmp_path):
    tensors = create_tiny_model_tensors()
    overrides = {}
    for layer in (0, 1):
        names = [f"blk.{layer}.attn_{part}.weight" for part in "qkv"]
        overrides |= dict.fromkeys(names)
        overrides[f"blk.{layer}.attn_qkv.weight"] = np.vstack([tensors[name][0] for name in names])
    actual = compute_all_logits(write_tiny_model(tmp_path / "m.gguf", tensors=overrides), create_token_ids(20))
    assert compute_nmse(model.sequence().extend(create_token_ids(20), "all"), actual) < 1e-10


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors"),
    [
        ("llama", {"rope.freq_base": 5e5}, {"rope_freqs.weight": np.geomspace(1, 8, 16)}),
        ("llama", {"rope.scale_linear": 4.0}, {}),
        ("qwen2", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
        (
            "qwen3",
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 750},
            {},
        ),
    ],
)
def test_logits_match_llama_cpp_at_long_positions(llama_logits, tmp_path, architecture, settings, tensors):
    path = write_tiny_model(
        tmp_path / "m.gguf", architecture, settings | {"context_length": 3000}, tensors=tensors, n_embd=128
    )
    token_ids = create_token_ids(3000)
    assert compute_nmse(llama_logits(path, token_ids)[-200:], compute_all_logits(path, token_ids)[-200:]) < 1e-4


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_logits_depend_only_on_relative_positions(llama_path, precision):
    compiled = ov.compile_model(
        ovf.convert(llama_path, precision), "CPU", EXACT_PROPERTIES if precision == "exact" else {}
    )
    token_ids = np.array([create_token_ids(12)])

    def compute_logits(first_position):
        positions = first_position + np.arange(12)[None]
        return compiled.create_infer_request().infer(
            [token_ids, np.ones_like(token_ids), positions, np.zeros(1, "i4")]
        )[0]

    assert compute_nmse(compute_logits(0), compute_logits(30001)) < (1e-5 if precision == "exact" else 2e-3)
