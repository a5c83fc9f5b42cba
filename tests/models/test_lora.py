import subprocess
import sys

import numpy as np
import pytest

import ov_frontend as ovf
from tests.support.adapters import create_lora_factors, write_adapter
from tests.support.families import create_family_tensors, write_family
from tests.support.graphs import compute_nmse, count_executed_ops
from tests.support.tiny_models import create_token_ids, write_tiny_model

TOKEN_IDS = create_token_ids(40)
QUERY_WEIGHT = "blk.0.attn_q.weight"


def merge_lora_factors(tensors, factors, scale):
    tensors = dict(tensors)
    for name, pair in factors.items():
        down, up = (values.astype("f8") for values in pair)
        tensors[name] = tensors[name] + scale * (down @ up.T if name == "token_embd.weight" else up @ down)
    return tensors


def compute_logits(path, **options):
    return ovf.load(path, precision="exact", **options).sequence().extend(TOKEN_IDS, "all")


@pytest.fixture
def adapter_path(tmp_path):
    """The path of an adapter for the tiny model's first query projection."""
    return write_adapter(tmp_path / "a.gguf", create_lora_factors({QUERY_WEIGHT: np.ones((64, 64))}, 4))


@pytest.mark.parametrize(
    ("name", "static"), [("llama experts", False), ("llama experts", True), ("glm4", False), ("phi2", False)]
)
def test_two_adapters_match_merged_weights(tmp_path, name, static):
    tensors = create_family_tensors(name)
    metadata = {"general.architecture": name.split()[0]}
    first = create_lora_factors(tensors, 4)
    second = create_lora_factors({key: values for key, values in tensors.items() if "ffn_down" not in key}, 1, 1)
    adapters = {
        write_adapter(tmp_path / "a.gguf", first, metadata | {"adapter.lora.alpha": 6.0}): 0.5,
        write_adapter(tmp_path / "b.gguf", second, metadata): -2,
    }
    merged_path = write_family(
        tmp_path / "merged.gguf", name, tensors=merge_lora_factors(merge_lora_factors(tensors, first, 0.75), second, -2)
    )
    base_path = write_family(tmp_path / "base.gguf", name)
    assert compute_nmse(compute_logits(merged_path), compute_logits(base_path, lora=adapters, static=static)) < 1e-9
    assert compute_nmse(compute_logits(merged_path), compute_logits(base_path)) > 1e-2


def test_lora_argument_accepts_paths_lists_pairs_and_mappings(llama_path, adapter_path):
    applied_once = compute_logits(llama_path, lora=adapter_path)
    applied_twice = compute_logits(llama_path, lora=[adapter_path, str(adapter_path)])
    assert compute_nmse(applied_once, applied_twice) > 1e-5
    assert compute_nmse(applied_once, compute_logits(llama_path, lora=str(adapter_path))) == 0
    assert compute_nmse(applied_twice, compute_logits(llama_path, lora=zip([adapter_path], [2], strict=True))) < 1e-10
    assert compute_nmse(compute_logits(llama_path), compute_logits(llama_path, lora={adapter_path: 0})) < 1e-10


def test_adapter_keeps_weights_packed_and_rope_fused(tmp_path):
    base_path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_0", n_embd=128)
    factors = create_lora_factors({QUERY_WEIGHT: np.ones((128, 128)), "blk.1.attn_k.weight": np.ones((64, 128))}, 4)
    unadapted = ovf.load(base_path, kernels="openvino").compiled
    adapted = ovf.load(base_path, lora=write_adapter(tmp_path / "a.gguf", factors), kernels="openvino").compiled

    def count_packed_weights(compiled):
        matmuls = [
            op for op in compiled.get_runtime_model().get_ops() if op.get_rt_info()["layerType"] == "FullyConnected"
        ]
        return sum(np.prod(op.input(1).get_shape()) for op in matmuls if op.input(1).get_element_type().bitwidth == 4)

    assert count_packed_weights(adapted) == count_packed_weights(unadapted) > 0
    assert count_executed_ops(adapted)["RoPE"] == 4


def test_saved_sequence_requires_same_adapters(llama_path, model, adapter_path, tmp_path):
    sequence = ovf.load(llama_path, lora=adapter_path).sequence()
    sequence.extend(TOKEN_IDS)
    sequence.save(tmp_path / "saved")
    assert len(
        ovf.load(llama_path, lora={adapter_path.rename(tmp_path / "b.gguf"): 1}).sequence(tmp_path / "saved")
    ) == len(TOKEN_IDS)
    for other_model in (model, ovf.load(llama_path, lora={tmp_path / "b.gguf": 0.5})):
        with pytest.raises(ovf.InputError, match="other adapters"):
            other_model.sequence(tmp_path / "saved")


@pytest.mark.parametrize(
    ("shapes", "metadata", "tensors", "error", "message"),
    [
        ({}, {"general.architecture": "qwen2"}, {}, ovf.InputError, "another model: a qwen2"),
        ({QUERY_WEIGHT: (64, 32)}, {}, {}, ovf.InputError, "another model: its factors of blk.0.attn_q"),
        ({"blk.7.attn_q.weight": (64, 64)}, {}, {}, ovf.InputError, "another model: .* has no blk.7"),
        ({"blk.0.attn_norm.weight": (1, 64)}, {}, {}, ovf.UnsupportedError, "attn_norm.weight.lora_a"),
        ({}, {"general.type": "model"}, {}, ovf.FormatError, "is not an adapter"),
        ({}, {"adapter.type": "ia3"}, {}, ovf.UnsupportedError, "'ia3'"),
        ({}, {"adapter.alora.invocation_tokens": [1]}, {}, ovf.UnsupportedError, "invocation_tokens"),
        ({}, {}, {f"{QUERY_WEIGHT}.lora_b": None}, ovf.FormatError, "lacks the tensor .*lora_b"),
        ({}, {}, {f"{QUERY_WEIGHT}.magnitude": np.ones(64)}, ovf.UnsupportedError, "magnitude"),
    ],
)
def test_invalid_adapter_is_rejected(llama_path, tmp_path, shapes, metadata, tensors, error, message):
    factors = create_lora_factors(
        {name: np.ones(shape) for name, shape in ({QUERY_WEIGHT: (64, 64)} | shapes).items()}, 4
    )
    with pytest.raises(error, match=message):
        ovf.load(llama_path, lora=write_adapter(tmp_path / "a.gguf", factors, metadata, tensors))


@pytest.mark.parametrize(
    ("lora", "message"), [(3, "takes paths"), ({"a.gguf": float("nan")}, "finite"), ("absent.gguf", "absent.gguf")]
)
def test_invalid_lora_argument_is_rejected(llama_path, lora, message):
    with pytest.raises(ovf.Error, match=message):
        ovf.load(llama_path, lora=lora)


def test_cli_lora_flags_apply_adapters(llama_path, adapter_path):
    def run_cli(*flags):
        command = [
            "-X",
            "utf8",
            "-m",
            "ov_frontend",
            "run",
            llama_path,
            "hi",
            "--raw",
            "--temp",
            "0",
            "-n",
            "12",
            *flags,
        ]
        return subprocess.run([sys.executable, *command], capture_output=True)

    expected = ovf.load(llama_path, lora={adapter_path: 30}).generate("hi", temperature=0, max_tokens=12).text.encode()
    assert (
        run_cli("--lora", f"{adapter_path},{adapter_path}", "--lora-scaled", f"{adapter_path}:28").stdout
        == expected + b"\n"
    )
    assert ovf.load(llama_path).generate("hi", temperature=0, max_tokens=12).text.encode() != expected
    assert b"expects FILE:SCALE" in run_cli("--lora-scaled", adapter_path).stderr
