"""Runs a few of the fuzzer's cases. docs/sources.md describes the full run."""

import random
import sys

import pytest

from tests.fuzz.__main__ import run_fuzzer
from tests.fuzz.readers import FUZZ_TARGETS


@pytest.mark.parametrize(("name", "n_cases"), [("gguf", 8), ("whisper", 12), ("ggraph", 40)])
def test_corrupt_file_loads_or_raises_ovf_error(tmp_path, monkeypatch, name, n_cases):
    monkeypatch.delenv("OV_FRONTEND_CORPUS", raising=False)
    target = FUZZ_TARGETS[name](tmp_path)
    accepted = set()
    for case in range(n_cases):
        (path := tmp_path / f"case {case}").write_bytes(target.generate_file(random.Random(case)))
        accepted.add(target.exercise_file(path))
    assert accepted == {True, False}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory and CPU time limits require Linux")
def test_corrupt_sequences_stay_within_resource_limits():
    assert run_fuzzer("sequence", n_cases=40).keys() == {"accepted", "rejected"}
