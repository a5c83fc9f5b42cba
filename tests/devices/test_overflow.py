"""Recovery from activation overflow, and the error when it fails. The CPU simulates a device that overflows."""

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from ov_frontend.loading import LoadOptions, load_model
from ov_frontend.model_file import open_model_file
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from tests.embeddings.tiny_models import N_EMBD, write_t5
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model


class FakeGPU(Device):
    device_type = "GPU"
    takes_weights_as_inputs = False

    def allocate_tensor(self, type_, shape):
        return ov.Tensor(type_, shape)


def write_amplified_model(path, gain):
    """Write a model whose first feed-forward block adds about `gain` to the residual stream, dominating it from 1e6."""
    tensors = create_tiny_model_tensors()
    names = "blk.0.ffn_up.weight", "blk.0.ffn_down.weight"
    return write_tiny_model(path, tensors={name: tensors[name][0] * gain**0.5 for name in names})


def compute_logits(model):
    return model.sequence().extend(create_token_ids(8))


@pytest.fixture(scope="module")
def expected_logits(tmp_path_factory):
    return compute_logits(
        ovf.load(write_amplified_model(tmp_path_factory.mktemp("amplified") / "m.gguf", 1e8), precision="exact")
    )


def test_default_precision_handles_activations_beyond_f16(tmp_path, expected_logits):
    assert (
        compute_nmse(expected_logits, compute_logits(ovf.load(write_amplified_model(tmp_path / "m.gguf", 1e8)))) < 2e-3
    )


def test_overflow_recompiles_with_larger_activation_scale(tmp_path, expected_logits, caplog):
    compiler = Compiler(FakeGPU.for_export("CPU", "exact", static=True))

    def load_amplified_model(name, gain):
        return load_model(open_model_file(write_amplified_model(tmp_path / name, gain)), compiler, LoadOptions(chunk=8))

    assert compute_nmse(expected_logits, compute_logits(load_amplified_model("m.gguf", 1e40))) < 1e-8
    assert "activation_scale=256" in caplog.text
    with pytest.raises(ovf.DeviceError, match="not finite"):
        compute_logits(load_amplified_model("unrecoverable.gguf", 1e50))


def test_t5_non_finite_logits_raise_device_error(tmp_path):
    path = write_t5(tmp_path / "m.gguf", tensors={"dec.output_norm.weight": np.full(N_EMBD, np.nan)})
    with pytest.raises(ovf.DeviceError, match="not finite"):
        ovf.load(path).generate("hi", max_tokens=2)
