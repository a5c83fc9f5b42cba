import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import ov_frontend as ovf
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model

CONTINUE_SCRIPT = """
import sys, numpy, ov_frontend
model_path, precision, sequence_path, output_path = sys.argv[1:]
sequence = ov_frontend.load(model_path, precision=precision).sequence(sequence_path)
numpy.save(output_path, numpy.concatenate([sequence.extend([5]), sequence.extend([6, 7, 8], "all")]))
"""


@pytest.fixture
def sequence_path(model, tmp_path):
    sequence = model.sequence()
    sequence.extend(create_token_ids(45))
    sequence.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize("architecture", ["llama", "mamba2", "qwen35"])
def test_another_process_continues_with_same_logits(llama_path, tmp_path, architecture, precision):
    path = llama_path if architecture == "llama" else write_hybrid(tmp_path / "m.gguf", architecture)
    sequence = ovf.load(path, precision=precision).sequence()
    sequence.extend(create_token_ids(45))
    sequence.save(tmp_path / "saved")
    subprocess.run(
        [sys.executable, "-c", CONTINUE_SCRIPT, path, precision, tmp_path / "saved", tmp_path / "out"], check=True
    )
    expected = np.concatenate([sequence.extend([5]), sequence.extend([6, 7, 8], "all")])
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_sequence_loads_at_other_precision_and_model_file_name(model, llama_path, sequence_path, tmp_path):
    (tmp_path / "renamed").write_bytes(llama_path.read_bytes())
    restored = ovf.load(tmp_path / "renamed").sequence(sequence_path)
    assert restored.tokens == create_token_ids(45)
    assert compute_nmse(model.sequence(sequence_path).extend([5]), restored.extend([5])) < 2e-3


def test_empty_sequence_round_trips(model, tmp_path):
    model.sequence().save(tmp_path / "empty")
    np.testing.assert_array_equal(model.sequence(tmp_path / "empty").extend([1, 2]), model.sequence().extend([1, 2]))


def test_model_with_other_weights_rejects_sequence(sequence_path, tmp_path):
    fine_tuned_tensors = {"blk.1.ffn_up.weight": create_tiny_model_tensors()["blk.1.ffn_up.weight"][0] * 1.01}
    other_model = ovf.load(write_tiny_model(tmp_path / "tuned.gguf", tensors=fine_tuned_tensors))
    with pytest.raises(ovf.InputError, match=r"saved from another model, 'my modèle\.gguf'"):
        other_model.sequence(sequence_path)


def flip_bit(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


@pytest.mark.parametrize(
    "corrupt_bytes", [flip_bit, lambda data: data[:-40], lambda data: b"", lambda data: b"\x80\x04N."]
)
def test_corrupt_file_is_rejected_and_model_stays_usable(model, sequence_path, corrupt_bytes):
    expected = model.sequence().extend([1, 2])
    sequence_path.write_bytes(corrupt_bytes(sequence_path.read_bytes()))
    with pytest.raises(ovf.FormatError, match="saved is corrupt"):
        model.sequence(sequence_path)
    np.testing.assert_array_equal(model.sequence().extend([1, 2]), expected)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"format": 2}, ovf.UnsupportedError, "format 2"),
        ({"n_tokens": 999}, ovf.InputError, "999 tokens do not fit"),
        ({"n_tokens": 44}, ovf.FormatError, "wrong size"),
        ({"n_tokens": -1}, ovf.FormatError, "cannot have -1 tokens"),
        ({"n_tokens": 45.0}, ovf.FormatError, "cannot have 45.0 tokens"),
        ({"kv_type": "O"}, ovf.FormatError, "of type 'O'"),
    ],
)
def test_invalid_header_is_rejected(model, sequence_path, overrides, error, message):
    with zipfile.ZipFile(sequence_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["sequence.json"] = json.dumps(json.loads(members["sequence.json"]) | overrides)
    with zipfile.ZipFile(sequence_path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with pytest.raises(error, match=message):
        model.sequence(sequence_path)
