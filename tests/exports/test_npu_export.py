"""An NPU export loads and runs without its GGUF file."""

import json
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend.cli import dispatch_command
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.npu_properties import get_npu_properties
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids, write_tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 5}
MESSAGES = [{"role": "user", "content": "hello"}]
TEMPLATE = {"tokenizer.chat_template": "{% for message in messages %}[{{ message.content }}]{% endfor %}"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "m.gguf"
    write_tiny_model(path, type_name="q4_0", settings={"context_length": 1024}, metadata=TEMPLATE)
    return ovf.load(path, precision="exact")


@pytest.fixture(scope="module")
def export_directory(original, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    source = shutil.copy(original.path, directory)
    ovf.export(source, directory / "npu", device="NPU", precision="exact", chunk=64)
    (directory / "m.gguf").unlink()
    return directory / "npu"


@pytest.fixture(scope="module")
def exported(export_directory):
    return ovf.load(export_directory, precision="exact")


@pytest.fixture
def copied_directory(export_directory, tmp_path):
    return shutil.copytree(export_directory, tmp_path / "copy")


def compute_logits(model, length):
    sequence = model.sequence()
    return np.concatenate(
        [sequence.extend(create_token_ids(length)), sequence.extend([3]), sequence.extend([4, 5], "all")]
    )


def test_export_matches_original(original, exported, export_directory):
    assert exported.context == 1024
    assert compute_nmse(compute_logits(original, 600), compute_logits(exported, 600)) < 1e-8
    assert exported.detokenize(exported.tokenize_chat(MESSAGES)) == "[hello]"
    assert exported.chat(MESSAGES, **GREEDY).tokens == original.chat(MESSAGES, **GREEDY).tokens
    assert ovf.load_tokenizer(export_directory).tokenize("hello") == original.tokenize("hello")


def test_hybrid_export_runs_with_weights_as_inputs_and_restores_sequence(tmp_path, monkeypatch):
    path = write_hybrid(tmp_path / "m.gguf", "lfm2")
    ovf.export(path, tmp_path / "npu", device="NPU", precision="exact", context=32, chunk=8)
    sequence = ovf.load(path, precision="exact").sequence()
    sequence.extend(create_token_ids(11))
    sequence.save(tmp_path / "saved")
    monkeypatch.setattr(Device, "takes_weights_as_inputs", True)
    restored = ovf.load(tmp_path / "npu", precision="exact").sequence(tmp_path / "saved")
    for token_ids in ([7, 8, 9], [3]):
        assert compute_nmse(sequence.extend(token_ids), restored.extend(token_ids)) < 1e-8


def test_run_command_opens_export(original, export_directory):
    arguments = ["run", str(export_directory), "hello", "-c", "32", "-n", "5", "--temp", "0", "--ignore-eos"]
    result = CliRunner().invoke(dispatch_command, [*arguments, "--precision", "exact"])
    assert result.stdout.strip() == original.chat(MESSAGES, **GREEDY).text.strip()


def test_manifest_lists_models_of_each_step(export_directory):
    manifest = json.loads((export_directory / "manifest.json").read_text())
    assert manifest["properties"] == get_npu_properties()
    assert [entry["count"] for entry in manifest["prefill"]] == [1, 2, 1, 1]
    assert [entry["count"] for entry in manifest["decode"]] == [1, 2, 1]
    assert 'shape="1,2,1024,16"' in (export_directory / manifest["decode"][1]["model"]).read_text()


@pytest.mark.parametrize(
    "name", ["manifest.json", "metadata.json", "weights.bin", "weights.json", "segment.1.xml", "prelude.0.bin"]
)
def test_truncated_or_missing_file_is_named(copied_directory, name):
    path = copied_directory / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ovf.FormatError, match=re.escape(name)):
        ovf.load(copied_directory)
    path.unlink()
    with pytest.raises(ovf.FormatError, match=f"{name} is missing"):
        ovf.load(copied_directory)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", '"segment.1.', '"../copy/segment.1.', "not the name of a file in its directory"),
        ("manifest.json", '"segment.1.', '"..\\\\segment.1.', "not the name of a file in its directory"),
        ("manifest.json", '"segment.1.xml", "inputs"', '"../copy/segment.1.xml", "inputs"', "does not list"),
        ("manifest.json", '"context": 1024', '"context": 2048', "no step for"),
        ("manifest.json", '"chunk": 64', '"chunk": "64"', "'chunk' must be an integer"),
        ("manifest.json", '"weight.0"', '"weight.x"', "reads 'weight.x'"),
        ("manifest.json", '"weight.0"', '"weight.1"', "type and shape"),
        ("manifest.json", '"logits"', '"scores"', "lacks 'logits'"),
        ("weights.json", '"offset": 0}, "weight.1": ', '"offset":9e9},"weight.1": ', "weights.json is corrupt"),
        ("segment.1.xml", "<layers>", "<broken>", "segment.1.xml is corrupt"),
    ],
)
def test_corrupt_file_raises_format_error(copied_directory, name, old, new, message):
    path = copied_directory / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ovf.FormatError, match=message):
        ovf.load(copied_directory)


def test_unsupported_uses_name_the_cause(exported, export_directory):
    with pytest.raises(ovf.InputError, match="exported with context=1024"):
        ovf.load(export_directory, context=1025)
    with pytest.raises(ovf.InputError, match="takes no lora"):
        ovf.load(export_directory, lora="adapter.gguf")
    with pytest.raises(ovf.InputError, match="needs the original model"):
        ovf.convert(export_directory)
    with pytest.raises(ovf.UnsupportedError, match="only generates"):
        exported.embed("hello")


def test_segments_and_whole_models_share_weights(original, export_directory, tmp_path):
    ovf.export(original.path, tmp_path, device="NPU", precision="exact", chunk=64, bare=True)
    assert (tmp_path / "weights.json").read_text() == (export_directory / "weights.json").read_text()


def test_bare_export_cannot_be_loaded(original, tmp_path):
    ovf.export(original.path, tmp_path, device="NPU", context=8, bare=True)
    with pytest.raises(ovf.InputError, match=r"without manifest\.json"):
        ovf.load(tmp_path)
