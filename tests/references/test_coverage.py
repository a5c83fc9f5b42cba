"""Checks that everything the project supports has a recorded reference result."""

import itertools
import re
import subprocess
import sys

import pytest

import op_table.ops  # noqa: F401 (registers the translators)
from op_table.ggml import RopeMode
from op_table.ggml.types import TYPES
from op_table.registry import TRANSLATORS
from ov_frontend import models
from tests.references import store
from tests.references.reference import describe_rope

ROOT = store.TESTS_DIRECTORY.parent
REQUIRED_FEATURES = {
    "ops": [f"op {op}" for op in TRANSLATORS],
    "architectures": [f"architecture {name}" for name in [*models.FAMILIES, *models.ENCODERS, "t5", "whisper"]],
    "quantized types": [f"type {type_.name}" for type_ in TYPES if type_.is_quantized],
    "RoPE modes": [describe_rope(*case) for case in itertools.product(RopeMode, (False, True), (False, True))],
}


@pytest.mark.parametrize("category", REQUIRED_FEATURES)
def test_every_feature_has_a_recording(category):
    recorded_features = {
        feature
        for module_path in store.list_recorded_modules()
        for recordings in store.read_recordings(module_path).values()
        for recording in recordings
        for feature in recording.features
    }
    assert REQUIRED_FEATURES[category]
    missing = sorted(set(REQUIRED_FEATURES[category]) - recorded_features)
    assert not missing, f"add a test of {missing} that uses the `reference` fixture, and run `{store.RECORD_COMMAND}`"


def test_every_documented_write_case_has_a_recording():
    documented_cases = set(re.findall(r"^## Case (\d+)", (ROOT / "docs/writes.md").read_text("utf-8"), re.MULTILINE))
    test_names = " ".join(store.read_recordings(store.TESTS_DIRECTORY / "graphs/test_writes.py"))
    assert documented_cases
    assert documented_cases == set(re.findall(r"test_case_(\d+)", test_names))


def test_no_recording_is_stale():
    """The recording of a deleted test would otherwise count as coverage."""
    node_ids = {
        f"{module_path.relative_to(ROOT).as_posix()}::{test_name}"
        for module_path in store.list_recorded_modules()
        for test_name in store.read_recordings(module_path)
    }
    module_paths = [path for path in store.list_recorded_modules() if path.exists()]
    command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", "-m", "recorded", *module_paths]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    stale = sorted(node_ids - set(output.splitlines()))
    assert not stale, f"prune the recordings of {stale} with `{store.RECORD_COMMAND}`"
