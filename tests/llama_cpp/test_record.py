import json
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from op_table.registry import TRANSLATORS
from ov_frontend import ggml
from ov_frontend.cli import dispatch_command
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid


def run_record_command(model, path, *flags):
    result = CliRunner().invoke(
        dispatch_command, ["record", str(model), "-o", str(path), *flags], catch_exceptions=False
    )
    assert result.exit_code == 0
    return path


@pytest.mark.parametrize("flags", [(), ("--step",)])
def test_recording_contains_model_logits(model_path, tmp_path, flags):
    graph = ovf.Graph.load(run_record_command(model_path, tmp_path / "tiny.ggraph", "-p", "the river", *flags))
    model = ovf.load(model_path, precision="exact")
    expected = model.sequence().extend(model.tokenize("the river"))
    (logits,) = (output for output in graph.outputs if output.name == "result_output")
    assert compute_nmse(expected, graph.result(logits)[0, 0]) < 1e-5  # ggml's cache is f16
    assert all(node in graph.results for node in graph.nodes if node.is_compute_op)


def test_check_passes_on_recurrent_step(llama_directory, tmp_path):
    path = run_record_command(
        write_hybrid(tmp_path / "hybrid.gguf", "granitehybrid"), tmp_path / "hybrid.ggraph", "--step"
    )
    result = CliRunner().invoke(dispatch_command, ["check", str(path), "--precision", "exact"])
    assert (result.exit_code, "ggml, as recorded" in result.stdout) == (0, True), result.stdout


def test_check_detects_device_independent_translator_error(model_path, tmp_path, monkeypatch):
    path = run_record_command(model_path, tmp_path / "tiny.ggraph")
    translate_swiglu = TRANSLATORS["SWIGLU"]
    monkeypatch.setitem(TRANSLATORS, "SWIGLU", lambda op: translate_swiglu(op) * 1.01)
    comparison = ovf.explore.compare(path, "CPU", "exact")
    assert [node.op for node in comparison.failing_nodes] == ["SWIGLU", "SWIGLU"]


def test_recorded_results_are_optional_and_validated(tmp_path):
    y = ggml.relu(ggml.from_numpy(np.array([-1, 2], "f4"), role="input"))
    base_graph = ovf.Graph.of(y)
    ovf.Graph(base_graph.nodes, base_graph.outputs, results={y: np.array([0, 2], "f4").view("u1")}).save(
        tmp_path / "a.ggraph"
    )
    graph = ovf.Graph.load(tmp_path / "a.ggraph")
    assert graph.result(graph.outputs[0]).tolist() == [[[[0, 2]]]]

    def load_modified_graph(modify_entry):
        with (
            zipfile.ZipFile(tmp_path / "a.ggraph") as source,
            zipfile.ZipFile(tmp_path / "b.ggraph", "w") as destination,
        ):
            document = json.loads(source.read("graph.json"))
            assert document["format"] == 1
            modify_entry(document["tensors"][-1])
            destination.writestr("graph.json", json.dumps(document))
            destination.writestr("data.bin", source.read("data.bin"))
        return ovf.Graph.load(tmp_path / "b.ggraph")

    assert not load_modified_graph(lambda entry: entry.pop("result")).results
    for byte_range in ([0, 4], [12, 8], [-8, 8], "all"):
        with pytest.raises(ovf.FormatError):
            load_modified_graph(lambda entry, byte_range=byte_range: entry.update(result=byte_range))


def test_top_k_comparison_ignores_order():
    y = ggml.top_k(ggml.from_numpy(np.array([1, 9, 3, 7], "f4"), role="input"), 2)
    base_graph = ovf.Graph.of(y)
    for indices, should_agree in (([1, 3], True), ([3, 1], True), ([1, 2], False)):
        graph = ovf.Graph(base_graph.nodes, base_graph.outputs, results={y: np.array(indices, "i4").view("u1")})
        assert ovf.explore.compare(graph, "CPU", "exact").agrees == should_agree
