import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ov_frontend as ovf
from op_table.ggml import Tensor
from ov_frontend import FormatError, UnsupportedError
from tests.support.gguf_files import write_gguf
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model


@pytest.fixture
def forbidden_weight_reads(monkeypatch):
    monkeypatch.setattr(Tensor, "read_bytes", lambda _: pytest.fail("a weight was read"))


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"architecture": "unknown"}, UnsupportedError, "'unknown'"),
        ({"settings": {"rope.scaling.type": "cubic"}}, UnsupportedError, "rope.scaling.type = 'cubic'"),
        ({"settings": {"attention.causal": False}}, UnsupportedError, "attention.causal"),
        ({"metadata": {"prism.hadamard.version": 1}}, UnsupportedError, "prism.hadamard"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, UnsupportedError, "'new'"),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": [*range(300)]}}, FormatError, "leaves no token"),
        ({"tensors": {"blk.1.ffn_unknown.weight": np.ones(4)}}, UnsupportedError, "blk.1.ffn_unknown.weight"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, FormatError, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"output_norm.weight": np.ones(32)}}, FormatError, r"output_norm.weight has the sizes \[32"),
        ({"settings": {"context_length": 2**31}}, FormatError, "context_length cannot be 2147483648"),
        ({"settings": {"rope.scaling.factor": 1e-45}}, FormatError, "scaling.factor cannot be 1.4"),
        (
            {"settings": {"rope.scaling.type": "yarn", "rope.scaling.factor": 1e-5}},
            FormatError,
            "is too small for YaRN",
        ),
        ({"settings": {"nextn_predict_layers": 2}}, FormatError, "must be less than block_count"),
        ({"settings": {"block_count": 10**9}}, FormatError, "lacks the tensor blk.2"),
        ({"settings": {"context_length": None}}, FormatError, "context_length is missing"),
        ({"settings": {"attention.head_count": 0}}, FormatError, "head_count cannot be 0"),
        ({"settings": {"attention.head_count_kv": 3}}, FormatError, "cannot share 3"),
        ({"settings": {"rope.freq_base": float("nan")}}, FormatError, "freq_base cannot be nan"),
        ({"settings": {"rope.dimension_count": 99}}, FormatError, "dimension_count is 99"),
    ],
)
def test_invalid_model_is_rejected_before_reading_weights(tmp_path, forbidden_weight_reads, overrides, error, message):
    with pytest.raises(error, match=message):
        ovf.load(write_tiny_model(tmp_path / "m.gguf", **overrides))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"general.type": "adapter"}, "LoRA adapter"), ({"general.architecture": "clip"}, "projector")],
)
def test_adapter_or_projector_file_raises_format_error(tmp_path, metadata, message):
    with pytest.raises(FormatError, match=message):
        ovf.load(write_gguf(tmp_path / "m.gguf", metadata))


def test_insufficient_memory_raises_before_reading_weights(llama_path, forbidden_weight_reads, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(ovf.DeviceError, match=r"needs about .* GB of memory"):
        ovf.load(llama_path)


@pytest.mark.parametrize("option", ["context", "threads", "chunk", "parallel"])
def test_count_option_must_be_positive(llama_path, option):
    with pytest.raises(ovf.InputError, match=option):
        ovf.load(llama_path, **{option: 0})


def test_missing_device_error_lists_available_devices(llama_path):
    with pytest.raises(ovf.DeviceError, match=r"no device 'NPU\.7'.*CPU"):
        ovf.load(llama_path, device="NPU.7")


def test_non_finite_logits_raise_device_error(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", tensors={"output_norm.weight": np.full(64, np.nan)})
    sequence = ovf.load(path).sequence()
    with pytest.raises(ovf.DeviceError, match="not finite"):
        sequence.extend([1])
    assert len(sequence) == 0


def test_openvino_telemetry_is_not_imported_or_sent(llama_path):
    script = f"""
import os, sys
os.environ.pop("CI", None)
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
import ov_frontend
ov_frontend.load({str(llama_path)!r}).generate("hi", max_tokens=2)
assert not any(module for name, module in sys.modules.items() if name.startswith("openvino_telemetry"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a memory-mapped file")
def test_embed_uses_loaded_weights_after_file_is_replaced(model, tmp_path):
    """A language model compiles its embedding pooler on the first call, which here follows the replacement."""
    texts = [create_token_ids(9)]
    path = write_tiny_model(tmp_path / "m.gguf")
    first_model = ovf.load(path, precision="exact")
    other_tensors = {"blk.0.ffn_up.weight": -create_tiny_model_tensors()["blk.0.ffn_up.weight"][0]}
    write_tiny_model(tmp_path / "other.gguf", tensors=other_tensors).replace(path)
    expected = model.embed(texts)
    assert compute_nmse(expected, first_model.embed(texts)) < 1e-10
    assert compute_nmse(expected, ovf.load(path, precision="exact").embed(texts)) > 1e-2
