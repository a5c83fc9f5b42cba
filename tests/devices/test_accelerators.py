"""Comparisons of each available GPU and NPU with the CPU."""

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend.device import list_devices
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model


@pytest.fixture(params=["GPU", "NPU"])
def device(request):
    if not any(name.startswith(request.param) for name in list_devices()):
        pytest.skip(f"needs a {request.param}")
    return request.param


def compute_nmse_against_cpu(path, device, n_prompt=20, **options):
    """Return the NMSE of the logits on `device` against the CPU's, with both models loaded at the same time."""
    token_ids = create_token_ids(n_prompt + 2)
    logits = []
    for model in (ovf.load(path, precision="exact"), ovf.load(path, device=device, **options)):
        sequence = model.sequence()
        logits.append(
            np.concatenate([sequence.extend(chunk) for chunk in (token_ids[:-2], token_ids[-2:-1], token_ids[-1:])])
        )
    return compute_nmse(*logits)


@pytest.mark.parametrize("static", [False, True])
def test_packed_weights_match_cpu(tmp_path, device, static):
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_1")
    assert compute_nmse_against_cpu(path, device, static=static, chunk=16) < 2e-3


@pytest.mark.parametrize("architecture", ["jamba", "qwen3next"])
def test_hybrids_with_experts_match_cpu(tmp_path, device, architecture):
    assert compute_nmse_against_cpu(write_hybrid(tmp_path / "m.gguf", architecture), device, chunk=16) < 2e-3


def test_positions_beyond_f16_integer_range_match_cpu(tmp_path, device):
    path = write_tiny_model(tmp_path / "m.gguf", settings={"context_length": 4096})
    assert compute_nmse_against_cpu(path, device, n_prompt=2600) < 2e-3


@pytest.mark.parametrize("gain", [100, 1000])  # 1000 overflows with the initial activation scale
def test_activations_beyond_f16_range_match_cpu(tmp_path, device, gain):
    tensors = create_tiny_model_tensors()
    scaled = {name: (tensors[name][0] * gain, "f32") for name in ("blk.0.ffn_up.weight", "blk.0.ffn_down.weight")}
    scaled["blk.0.ffn_down.weight"] = scaled["blk.0.ffn_down.weight"][0] * 3, "f32"
    assert compute_nmse_against_cpu(write_tiny_model(tmp_path / "m.gguf", tensors=scaled), device) < 2e-3
