"""Runs a sample of the conformance corpus through the corpus's judge.py."""

import json
import subprocess
import sys
import zipfile


def run_judge(corpus, cases):
    return subprocess.run([sys.executable, corpus / "judge.py", *cases], capture_output=True, text=True)


def assert_cases_pass(corpus, cases):
    result = run_judge(corpus, cases)
    assert result.returncode == 0, result.stdout


def test_op_cases_pass(corpus):
    assert_cases_pass(corpus, [case for group in (corpus / "ops").iterdir() for case in sorted(group.iterdir())[::3]])


def test_graph_cases_pass(corpus):
    graphs = sorted((corpus / "graphs").iterdir())
    write_cases = [case for case in graphs if any(word in case.name for word in ("whisper", "slot2", "defrag"))]
    assert_cases_pass(corpus, {*graphs[::6], *write_cases})


def test_model_cases_pass(corpus):
    assert_cases_pass(corpus, [corpus / "attention.txt", corpus / "recurrent.txt"])


def test_judge_rejects_incorrect_case(corpus, tmp_path):
    with (
        zipfile.ZipFile(corpus / "ops/SIN/000.ggraph") as original,
        zipfile.ZipFile(tmp_path / "x.ggraph", "w") as modified,
    ):
        graph = json.loads(original.read("graph.json"))
        graph["tensors"][graph["nodes"][-1]]["op"] = "COS"
        modified.writestr("graph.json", json.dumps(graph))
        modified.writestr("data.bin", original.read("data.bin"))
    result = run_judge(corpus, [tmp_path / "x.ggraph"])
    assert result.returncode == 1
    assert "1 wrong" in result.stdout
