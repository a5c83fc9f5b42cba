"""Storage of recorded reference results: one compressed .npz file for each test module."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

TESTS_DIRECTORY = Path(__file__).parents[1]
RECORDINGS_DIRECTORY = Path(__file__).parent / "recordings"
RECORD_COMMAND = "python -m tests.references LLAMA_BIN_DIRECTORY"


class Recording(NamedTuple):
    """The result of one call to a reference implementation."""

    features: list[str]  # what the call exercises, such as "op ROPE" or "architecture llama"
    arrays: list[np.ndarray]


def get_archive_path(module_path):
    """Return the archive of a test module: recordings/ops/test_common.npz for tests/ops/test_common.py."""
    return RECORDINGS_DIRECTORY / module_path.relative_to(TESTS_DIRECTORY).with_suffix(".npz")


def list_recorded_modules():
    """Return the path of every test module that has an archive, whether or not the module still exists."""
    archive_paths = sorted(RECORDINGS_DIRECTORY.rglob("*.npz"))
    return [TESTS_DIRECTORY / path.relative_to(RECORDINGS_DIRECTORY).with_suffix(".py") for path in archive_paths]


@cache
def read_recordings(module_path):
    """Return a dict from each test name in a module to its recordings, in call order."""
    archive_path = get_archive_path(module_path)
    if not archive_path.exists():
        return {}
    with np.load(archive_path, allow_pickle=False) as archive:
        return {
            test_name: [Recording(call["features"], [archive[key] for key in call["arrays"]]) for call in calls]
            for test_name, calls in json.loads(archive["index"].item()).items()
        }


def write_recordings(module_path, recordings_by_test):
    """Replace the archive of a module, or delete it if `recordings_by_test` is empty."""
    archive_path = get_archive_path(module_path)
    read_recordings.cache_clear()
    if not recordings_by_test:
        archive_path.unlink(missing_ok=True)
        return
    arrays = {}

    def add_array(array):
        key = str(len(arrays))
        arrays[key] = array
        return key

    index = {
        test_name: [{"features": call.features, "arrays": [*map(add_array, call.arrays)]} for call in recordings]
        for test_name, recordings in sorted(recordings_by_test.items())
    }
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(archive_path, allow_pickle=False, index=np.array(json.dumps(index).encode()), **arrays)
