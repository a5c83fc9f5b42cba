import json
from itertools import accumulate, pairwise

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.precision import ACTIVATION_SCALE
from ov_frontend.runtime.backend.shape_buckets import DecoderBuckets, TokenLimits
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech.tiny_models import write_tiny_whisper
from tests.support.families import write_family
from tests.support.graphs import compute_nmse
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_model(
        tmp_path_factory.mktemp("tiny-model") / "m.gguf", settings={"context_length": 8192}, type_name="q4_1"
    )


def compute_logits_in_chunks(model, token_ids, *lengths):
    """Extend one sequence by chunks of `lengths` tokens, and return the last logits of each chunk."""
    sequence = model.sequence()
    return np.concatenate(
        [sequence.extend(token_ids[start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]
    )


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_padding_does_not_change_recurrent_state(tmp_path, architecture):
    path = write_hybrid(tmp_path / "m.gguf", architecture)
    token_ids = create_token_ids(170)
    static = ovf.load(path, precision="exact", static=True, chunk=70)
    dynamic = ovf.load(path, precision="exact")
    lengths = (2, 1, 69, 1, 70, 3, 24)
    expected = compute_logits_in_chunks(dynamic, token_ids, *lengths)
    assert compute_nmse(expected, compute_logits_in_chunks(static, token_ids, *lengths)) < 1e-8


def test_prompt_can_fill_context(model_path):
    static = ovf.load(model_path, precision="exact", static=True, context=1100, chunk=100)
    token_ids = create_token_ids(1100)
    lengths = (549, 1, 1, 548, 1)  # the cache doubles after 550 tokens
    expected = compute_logits_in_chunks(ovf.load(model_path, precision="exact"), token_ids, *lengths)
    assert compute_nmse(expected, compute_logits_in_chunks(static, token_ids, *lengths)) < 1e-8
    with pytest.raises(ovf.InputError, match="1101 tokens do not fit in the context of 1100"):
        static.generate(create_token_ids(1101))


def test_cache_bucket_is_smallest_that_fits():
    buckets = DecoderBuckets(TokenLimits(context=4096, chunk=256), has_attention=True)
    row_counts = [buckets.select_shape(1, n_past).n_rows for n_past in (0, 511, 512, 2047, 4095)]
    assert row_counts == [512, 512, 1024, 2048, 4096]


def test_replies_and_saved_sequences_match_dynamic_model(model_path, tmp_path):
    static = ovf.load(model_path, precision="exact", static=True, chunk=8)
    dynamic = ovf.load(model_path, precision="exact")
    assert (static.context, dynamic.context) == (4096, 8192)
    prompts = [create_token_ids(9), create_token_ids(30), create_token_ids(17), create_token_ids(1, seed=1)]
    expected = [reply.tokens for reply in dynamic.generate_many(prompts, **GREEDY)]
    assert [reply.tokens for reply in static.generate_many(prompts, **GREEDY)] == expected
    for saving_model, loading_model in ((static, dynamic), (dynamic, static)):
        sequence = saving_model.sequence()
        sequence.extend(create_token_ids(40))
        sequence.save(tmp_path / "saved")
        assert compute_nmse(sequence.extend([7, 8]), loading_model.sequence(tmp_path / "saved").extend([7, 8])) < 1e-8


def test_weights_as_inputs_give_same_logits(model_path, monkeypatch):
    expected = compute_logits_in_chunks(ovf.load(model_path, precision="exact"), create_token_ids(12), 11, 1)
    monkeypatch.setattr(Device, "takes_weights_as_inputs", True)
    model = ovf.load(model_path, precision="exact", static=True, context=16, chunk=8)
    assert any(port.element_type == ov.Type.i4 for port in model.compiled.inputs)
    assert compute_nmse(expected, compute_logits_in_chunks(model, create_token_ids(12), 11, 1)) < 1e-8


def assert_npu_compatible(model):
    """Assert that `model` has none of the ops and shapes that crash the NPU compiler."""
    for node in model.get_ops():
        assert node.get_type_name() not in ("Loop", "GroupedMatMul", "ReadValue")
        assert all(port.partial_shape.is_static and 0 not in list(port.shape) for port in node.outputs())


@pytest.mark.parametrize("architecture", ["llama", "whisper", "bert", "t5", "gpt-oss", "deepseek2", *HYBRIDS])
def test_exported_models_are_npu_compatible(model_path, tmp_path, architecture):
    writers = {"llama": lambda _: model_path, "whisper": write_tiny_whisper, "bert": write_bert, "t5": write_t5}
    write_architecture = write_hybrid if architecture in HYBRIDS else write_family
    path = writers.get(architecture, lambda path: write_architecture(path, architecture))(tmp_path / "model")
    ovf.export(path, tmp_path / "npu", device="NPU", context=512 if architecture == "llama" else None)
    files = list((tmp_path / "npu").glob("*.xml"))
    assert len(files) >= 2
    for file in files:
        assert_npu_compatible(ov.Core().read_model(file))


def test_lazily_compiled_models_are_npu_compatible(model_path, monkeypatch):
    compile_model = Compiler.compile_model
    compiled_models = []

    def check_and_compile(compiler, model, properties):
        assert_npu_compatible(model)
        compiled_models.append(model)
        return compile_model(compiler, model, properties)

    monkeypatch.setattr(Compiler, "compile_model", check_and_compile)
    model = ovf.load(model_path, static=True, context=512, chunk=256)
    initial_count = len(compiled_models)
    model.sequence().extend(create_token_ids(300), "all")  # needs a head for all logits
    assert len(compiled_models) > initial_count > 0


def test_export_runs_as_documented(model_path, tmp_path):
    ovf.export(model_path, tmp_path, device="NPU", context=64, chunk=4, precision="exact")
    core = ov.Core()
    properties = {"INFERENCE_PRECISION_HINT": "f32"}
    host_model = core.compile_model(tmp_path / "prefill.prelude.xml", "CPU", properties)
    device_model = core.compile_model(tmp_path / "prefill.xml", "CPU", properties)
    positions = np.arange(4, dtype="i4")
    key_positions = np.concatenate([np.full(64, -1), positions, np.full(60, -1)]).astype("i4")
    host_outputs = host_model({"position_ids": positions[None], "key_positions": key_positions})
    inputs = {port.any_name: values for port, values in host_outputs.items()}
    inputs |= {"input_ids": np.array([5, 6, 7, 7], "i4"), "output_rows": np.array([2], "i4")}
    inputs |= {port.any_name: np.zeros(port.shape, "f4") for port in device_model.inputs if "_cache." in port.any_name}
    weight_bytes = np.fromfile(tmp_path / "weights.bin", "u1")
    for name, entry in json.loads((tmp_path / "weights.json").read_text()).items():
        tensor = inputs[name] = ov.Tensor(getattr(ov.Type, entry["type"]), entry["shape"])
        tensor.data.reshape(-1).view("u1")[:] = weight_bytes[entry["offset"] :][: tensor.byte_size]
    expected = ovf.load(model_path, precision="exact").sequence().extend([5, 6, 7])
    assert compute_nmse(expected, device_model(inputs)["logits"][0]) < 1e-8


def test_prefill_and_decode_share_packed_weights(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_0", n_embd=256)
    ovf.export(path, tmp_path / "npu", device="NPU")
    models = [ov.Core().read_model(tmp_path / f"npu/{name}.xml") for name in ("prefill", "decode")]
    prefill_weights, decode_weights = (
        {port.any_name: port for port in model.inputs if port.any_name.startswith("weight.")} for model in models
    )
    assert prefill_weights.keys() == decode_weights.keys()
    total_bytes = sum(np.prod(port.shape) * port.element_type.bitwidth / 8 for port in prefill_weights.values())
    assert 0.9 < total_bytes / (path.stat().st_size * 8 / 4.5) < 1.05  # 8 bits for each weight of 4.5


def test_failed_export_leaves_directory_unchanged(model_path, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(ovf.InputError, match="is not empty"):
        ovf.export(model_path, tmp_path, device="NPU")
    with pytest.raises(ovf.InputError, match="chunk must be"):
        ovf.export(model_path, tmp_path / "new", device="NPU", chunk=0)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_activation_scale_keeps_values_within_f16_range(tmp_path, monkeypatch):
    values, _ = create_tiny_model_tensors()["blk.0.ffn_down.weight"]
    path = write_tiny_model(tmp_path / "m.gguf", tensors={"blk.0.ffn_down.weight": (values * 3e4, "f32")})
    compile_model = Compiler.compile_model
    max_magnitudes = []

    def compile_with_all_outputs(compiler, model, properties):
        nodes = [node for node in model.get_ordered_ops() if node.get_type_name() not in ("Constant", "Result")]
        if model.friendly_name != "prelude":  # the host subgraph runs in f32
            model.add_outputs([node.output(0) for node in nodes if node.get_input_size()])
        return compile_model(compiler, model, properties)

    monkeypatch.setattr(Compiler, "compile_model", compile_with_all_outputs)
    for activation_scale in (1, ACTIVATION_SCALE):
        monkeypatch.setattr("ov_frontend.runtime.runners.step_models.ACTIVATION_SCALE", activation_scale)
        model = ovf.load(path, precision="exact", static=True, chunk=16)
        model.sequence().extend(create_token_ids(16))
        requests = next(iter(model.runner.models._requests.values()))._ov_requests[1:]  # after the host subgraph
        max_magnitudes.append(max(abs(tensor.data).max() for request in requests for tensor in request.output_tensors))
    assert max_magnitudes[1] < 65504 < max_magnitudes[0]


def test_decode_steps_are_accurate_in_default_precision(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_0", n_embd=256)
    lengths = (20, 1, 1)
    expected = compute_logits_in_chunks(ovf.load(path, precision="exact"), create_token_ids(22), *lengths)
    actual = compute_logits_in_chunks(ovf.load(path, static=True), create_token_ids(22), *lengths)
    assert compute_nmse(expected, actual) < 5e-3
