import getpass
import math

import numpy as np
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from op_table.emit import where
from op_table.registry import TRANSLATORS
from ov_frontend import explore, ggml
from ov_frontend.cli import dispatch_command
from ov_frontend.explore.error_metrics import compute_relative_error
from ov_frontend.explore.probe import ProbedCompiler
from ov_frontend.runtime.backend.compiler import Compiler
from tests.speech.tiny_models import create_noise
from tests.support.graphs import create_leaf, create_random_array


def create_scaled_translator(op_name, factor, predicate=lambda op: True):
    correct_translator = TRANSLATORS[op_name]
    return lambda op: correct_translator(op) * (factor if predicate(op) else 1)


def run_check_command(*arguments):
    result = CliRunner().invoke(dispatch_command, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("model_name", "n_stages"), [("llama", 2), ("hybrid", 2), ("whisper", 3), ("bert", 1), ("t5", 3)]
)
def test_rounding_error_is_within_tolerance(model_paths, model_name, n_stages, static):
    comparison = explore.compare(model_paths[model_name], static=static)
    assert comparison.agrees, comparison
    assert len({node.stage for node in comparison.nodes}) == n_stages and comparison.results


@pytest.mark.parametrize(
    ("model_name", "static", "op", "expected_label"),
    [
        ("llama", False, "SWIGLU", "blk.0.SWIGLU"),
        ("llama", True, "ROPE", "blk.0.ROPE"),
        ("hybrid", False, "CPY", "blk.0.CPY"),
        ("whisper", False, "SOFT_MAX", "decoder.blocks.0.SOFT_MAX"),
        ("t5", False, "FLASH_ATTN_EXT", "enc.blk.0.FLASH_ATTN_EXT"),
    ],
)
def test_only_the_faulty_translator_is_reported(model_paths, model_name, static, op, expected_label):
    comparison = explore.compare(
        model_paths[model_name], precision="exact", static=static, translators={op: create_scaled_translator(op, 1.01)}
    )
    assert comparison.first.node == expected_label and not comparison.agrees
    assert {node.op for node in comparison.failing_nodes} == {op}


@pytest.mark.parametrize(("model_name", "prompt"), [("whisper", create_noise(1)), ("bert", np.arange(5))])
def test_prompt_accepts_array(model_paths, model_name, prompt):
    assert explore.compare(model_paths[model_name], precision="exact", prompt=prompt).agrees


def test_identity_translator_is_reported():
    graph = ovf.Graph.of(ggml.sqr(ggml.silu(ggml.scale(create_leaf(create_random_array(8)), 2)).named("identity")))
    comparison = explore.compare(graph, translators={"SILU": lambda op: op.input(0)})
    assert [node.node for node in comparison.failing_nodes] == ["identity"]


def test_large_graph_skips_later_layers(model_paths, monkeypatch):
    monkeypatch.setattr("ov_frontend.explore.node_errors.MAX_EXPOSED_ELEMENTS", 100)
    comparison = explore.compare(
        model_paths["llama"], precision="exact", translators={"SWIGLU": create_scaled_translator("SWIGLU", 2)}
    )
    assert comparison.skipped_layers == [1, 2] and "from layer 1 on" in repr(comparison)
    assert {node.node for node in comparison.failing_nodes} == {"blk.0.SWIGLU"} and comparison.nodes[
        -1
    ].node == "logits"


def test_cache_read_fault_is_reported_in_step_stage(model_paths):
    faulty_translator = create_scaled_translator("FLASH_ATTN_EXT", 2, lambda op: op.src(0).ne[1] == 1)
    first = explore.compare(
        model_paths["llama"], precision="exact", static=True, translators={"FLASH_ATTN_EXT": faulty_translator}
    ).first
    assert (first.stage, first.node) == ("step", "blk.0.attention")


def test_accumulated_error_reports_no_node():
    x = create_leaf(create_random_array(64))
    for _ in range(40):
        x = ggml.scale(x, 1)
    comparison = explore.compare(
        ovf.Graph.of(x), precision="exact", translators={"SCALE": create_scaled_translator("SCALE", 1.001)}
    )
    assert comparison.first is None and comparison.nodes[-1].total_error == pytest.approx(1.001**40 - 1, rel=1e-2)
    assert not comparison.agrees and "no single node" in comparison.verdict


def test_overflow_is_reported_at_first_affected_node(model_paths):
    def translate_with_overflow(op):
        return where((x := TRANSLATORS["SWIGLU"](op)) > 1, math.inf, x)

    comparison = explore.compare(
        model_paths["llama"], precision="exact", translators={"SWIGLU": translate_with_overflow}
    )
    assert (comparison.first.node, comparison.first.own_error) == ("blk.0.SWIGLU", math.inf)


def test_argmax_accepts_any_tied_index():
    graph = ovf.Graph.of(ggml.argmax(ggml.scale(create_leaf(np.array([[1, 5, 5, 0]], "f4")), 2)))

    def create_constant_argmax(index):
        return {"ARGMAX": lambda op: TRANSLATORS["ARGMAX"](op) * 0 + index}

    agreements = [explore.compare(graph, translators=create_constant_argmax(index)).agrees for index in range(4)]
    assert agreements == [False, True, True, False]


def test_f16_minimum_equals_negative_infinity_in_masks():
    assert compute_relative_error(np.array([1, -65504.0]), np.array([1, -np.inf])) == 0
    assert compute_relative_error(np.array([1, 7.0]), np.array([1, -np.inf])) == math.inf


def test_bug_report_has_environment_and_no_private_data(model_paths):
    exit_code, report = run_check_command(model_paths["llama"], "--prompt", "my diary")
    assert exit_code == 0 and report.startswith("AGREES")
    for expected in (
        "OpenVINO",
        "ov-frontend",
        "Python",
        "OS",
        "architecture",
        "llama",
        "KV_CACHE_PRECISION=f16",
        "logits",
    ):
        assert expected in report
    for private in ("secret", "private-directory", "diary", f"/{getpass.getuser()}"):
        assert private not in report


def test_check_command_fails_on_mismatch(tmp_path, monkeypatch):
    ovf.Graph.of(ggml.sqr(ggml.silu(create_leaf(create_random_array(8))).named("faulty"))).save(
        tmp_path / "graph.ggraph"
    )
    assert run_check_command(tmp_path / "graph.ggraph")[0] == 0
    monkeypatch.setitem(TRANSLATORS, "SILU", create_scaled_translator("SILU", 1.1, lambda op: not op.target.exact))
    exit_code, report = run_check_command(tmp_path / "graph.ggraph")
    assert exit_code == 1 and report.startswith("DIFFERS first at faulty (SILU)")


def test_failure_of_only_the_unprobed_model_is_reported(model_paths, monkeypatch):
    compile_model = Compiler.compile_model

    def compile_or_fail(compiler, model, properties):
        if not (compiler.device.target.exact or isinstance(compiler, ProbedCompiler)):
            raise ovf.DeviceError(
                f"cannot fuse {model_paths['llama']}, see /home/someone/log and C:\\Users\\someone\\log"
            )
        return compile_model(compiler, model, properties)

    monkeypatch.setattr(Compiler, "compile_model", compile_or_fail)
    exit_code, report = run_check_command(model_paths["llama"])
    assert exit_code == 1 and report.startswith("FAILS") and "cannot fuse <path>, see <path> and <path>" in report


def test_missing_device_raises_device_error(model_paths):
    with pytest.raises(ovf.DeviceError, match="there is no device"):
        run_check_command(model_paths["llama"], "--device", "NPU.9")
