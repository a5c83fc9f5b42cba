"""The use of the JIT-compiled kernels by the Whisper and T5 runners."""

from dataclasses import replace

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend import precision
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from tests.embeddings.tiny_models import write_t5
from tests.speech.tiny_models import N_FRAMES, N_MELS, write_tiny_whisper
from tests.support.graphs import compute_nmse, count_executed_ops, create_random_array

MAX_NMSE = 2e-3  # from activations in 8 bits


@pytest.fixture(autouse=True)
def f32_by_default(host_isa, monkeypatch):
    """Make the policy the same on every CPU that has kernels: inference is in f32 by default."""
    monkeypatch.setitem(precision._DEFAULT_PROPERTIES, "INFERENCE_PRECISION_HINT", "f32")
    for module in ("backend.precision", "speech_model", "text_model_spec"):
        monkeypatch.setattr(f"ov_frontend.runtime.{module}.get_compute_type", lambda device: "f32")


def uses_kernels(compiled_model):
    op_counts = count_executed_ops(compiled_model)
    return op_counts["Reference"] > 0 and op_counts["FullyConnected"] == 0


def list_kernel_parts(model):
    return [name for name, compiled_model in model.compiled.items() if uses_kernels(compiled_model)]


def compute_whisper_logits(model):
    """Return the logits of a prompt, and of two steps with three beams."""
    runner = model.runner
    runner.encode_audio(create_random_array(N_MELS, 2 * N_FRAMES))
    steps = ([[1, 2, 3]], [0]), ([[4], [5], [6]], [0, 0, 0]), ([[7], [8], [9]], [2, 0, 2])
    return np.concatenate([runner.decode_tokens(*step) for step in steps])


@pytest.mark.parametrize("matrix_type", ["F16", "Q8_0", "Q5_0"])
def test_whisper_uses_kernels_unless_they_are_disabled(tmp_path, host_isa, matrix_type):
    path = write_tiny_whisper(tmp_path / "tiny.bin", matrix_type)
    model = ovf.load(path)
    encoder_parts = ["encoder", "cross"] if matrix_type == "Q5_0" and not host_isa.has_vnni else []
    assert list_kernel_parts(model) == [*encoder_parts, "decoder"]
    assert count_executed_ops(model.compiled["decoder"])["Reference"] == 6  # two for each layer, the first and the last
    exact_model = ovf.load(path, precision="exact")
    assert compute_nmse(compute_whisper_logits(exact_model), compute_whisper_logits(model)) < MAX_NMSE
    assert list_kernel_parts(exact_model) == list_kernel_parts(ovf.load(path, kernels="openvino")) == []


def test_whisper_encoder_keeps_standard_ops_with_vnni(tmp_path, host_isa, monkeypatch):
    monkeypatch.setattr(precision, "_select_f32_instruction_set", lambda device: replace(host_isa, has_vnni=True))
    assert list_kernel_parts(ovf.load(write_tiny_whisper(tmp_path / "tiny.bin", "Q5_0"))) == ["decoder"]


def test_whisper_keeps_standard_ops_with_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "get_compute_type", lambda device: "bf16")
    assert list_kernel_parts(ovf.load(write_tiny_whisper(tmp_path / "tiny.bin", "Q5_0"))) == []


def list_t5_kernel_uses(model):
    """Return whether the encoder and the decoder use kernels."""
    return [uses_kernels(compiled) for compiled in (*model.runner._encoder.models.compiled_models, model.compiled)]


def compute_t5_logits(model):
    """Return the logits of three steps of two sequences."""
    prompts = {SequenceState(): prompt for prompt in ([5, 6, 7, 8], [9, 10])}.items()
    steps = (
        StepInput([ScheduledSequence(state, [token_id], 1, encoder_token_ids=prompt) for state, prompt in prompts])
        for token_id in (0, 11, 12)
    )
    return np.concatenate([model.runner.run(step).logits for step in steps])


def test_t5_uses_kernels_for_4_bit_weights(tmp_path):
    path = write_t5(tmp_path / "t5.gguf", type_name="q4_0")
    model = ovf.load(path)
    assert list_t5_kernel_uses(model) == [True, True]
    assert compute_nmse(compute_t5_logits(ovf.load(path, precision="exact")), compute_t5_logits(model)) < MAX_NMSE
    assert not any(list_t5_kernel_uses(ovf.load(path, kernels="openvino")))


def test_t5_keeps_standard_ops_for_8_bit_weights(tmp_path):
    assert not any(list_t5_kernel_uses(ovf.load(write_t5(tmp_path / "t5.gguf", type_name="q8_0"))))
