import json
import subprocess
import sys

import numpy as np
import pytest

import ov_frontend as ovf
from op_table.ggml import Tensor
from ov_frontend import explore, ggml
from tests.support.tiny_models import N_VOCAB, create_tiny_model_tensors, write_tiny_model


def run_cli(*arguments):
    process = subprocess.run([sys.executable, "-m", "ov_frontend", *arguments], capture_output=True, text=True)
    return process.returncode, process.stdout, process.stderr


def test_json_output_matches_model_file(tmp_path):
    exit_code, stdout, _ = run_cli("inspect", write_tiny_model(tmp_path / "tiny.gguf", type_name="q8_0"), "--json")
    info = json.loads(stdout)
    tensors = create_tiny_model_tensors().values()
    n_matrix_elements = sum(tensor[0].size for tensor in tensors if isinstance(tensor, tuple))
    n_vector_elements = sum(tensor.size for tensor in tensors if not isinstance(tensor, tuple))
    assert (exit_code, info["supported"], info["architecture"], info["vocabulary"]) == (0, True, "llama", N_VOCAB)
    assert info["parameters"] == n_matrix_elements + n_vector_elements
    assert {row["type"]: row["bytes"] for row in info["types"]} == {
        "q8_0": n_matrix_elements // 32 * 34,
        "f32": 4 * n_vector_elements,
    }
    assert info["cache_bytes_per_token"] == 2 * 2 * 32 * 2  # layers * (K and V) * KV size * bytes per f16
    assert info["weight_bytes"] <= info["memory_bytes"] < 2 * info["weight_bytes"]


@pytest.mark.parametrize("model_name", ["llama", "hybrid", "whisper", "bert", "t5"])
def test_inspect_reads_no_weights(model_paths, model_name, monkeypatch):
    monkeypatch.setattr(Tensor, "read_bytes", lambda tensor: pytest.fail(f"{tensor!r} was read"))
    info = explore.inspect(model_paths[model_name])
    assert info.supported and info.layers and info.memory_bytes
    assert bool(info.state_bytes) == (model_name == "hybrid")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tensors": {"blk.0.extra.weight": np.ones(4)}}, "unsupported tensors 'blk.0.extra.weight'"),
        ({"tensors": {"output_norm.weight": None}}, "lacks the tensor output_norm"),
        ({"metadata": {"tokenizer.ggml.model": "runes"}}, "tokenizer model 'runes'"),
    ],
)
def test_unsupported_model_has_reason(tmp_path, change, reason):
    info = explore.inspect(write_tiny_model(tmp_path / "tiny.gguf", **change))
    assert not info.supported and reason in info.reason and str(tmp_path) not in info.reason
    assert info.parameters > 0


def test_unsupported_op_is_in_reason():
    x = ggml.from_numpy([1.0], role="input")
    assert "a training op" in explore.inspect(ovf.Graph.of(ggml.node("SILU_BACK", "f32", x.ne, x))).reason


def test_control_characters_are_escaped_in_terminal_output(tmp_path):
    _, stdout, _ = run_cli(
        "inspect", write_tiny_model(tmp_path / "tiny.gguf", metadata={"general.name": "a\x1b[2J\nb"})
    )
    assert r"a\x1b[2J\nb" in stdout and "\x1b" not in stdout


def test_non_model_file_exits_with_error(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    exit_code, stdout, stderr = run_cli("inspect", tmp_path / "page.gguf")
    assert (exit_code, stdout) == (1, "") and "an HTML page" in stderr


def test_explore_and_notebook_extra_are_imported_lazily(model_paths):
    script = f"""
import sys, ov_frontend, ov_frontend.cli
assert "numpy" not in sys.modules
ov_frontend.load({str(model_paths["llama"])!r})
assert "ov_frontend.explore" not in sys.modules
ov_frontend.explore.inspect({str(model_paths["llama"])!r})._repr_html_()
assert not {{"matplotlib", "pandas", "pygraphviz"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
