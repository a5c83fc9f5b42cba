"""Windows cannot delete, rename or replace an open or mapped file. These tests simulate that on other systems."""

import errno
import gc
import os
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from op_table import ggml
from ov_frontend.cli import dispatch_command
from ov_frontend.formats import atomic
from ov_frontend.formats.cache_directory import get_cache_directory, get_or_build_file, list_cache_entries
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(autouse=True)
def _windows_file_locking(monkeypatch):
    def add_lock_check(os_function):
        def call_if_unlocked(*paths, dir_fd=None):
            open_paths = [Path(file.path) for file in psutil.Process().open_files()]  # a mapping keeps its file open
            target_paths = [] if dir_fd else [Path(path).resolve() for path in paths]
            if any(file.is_relative_to(path) for file in open_paths for path in target_paths):
                raise PermissionError(errno.EACCES, "the file is in use")
            return os_function(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

        return call_if_unlocked

    if os.name != "nt":
        for name in ("unlink", "replace"):
            monkeypatch.setattr(os, name, add_lock_check(getattr(os, name)))
    monkeypatch.setattr(atomic, "_RETRY_DELAYS_SECONDS", (0,))


def get_or_build_entry(key, content=b"x" * 1000):
    return get_or_build_file("imports", "a.gguf", key, lambda path: path.write_bytes(content))


def test_eviction_skips_open_file(monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", "0.0000025")
    with (first := get_or_build_entry(1)).open("rb"):
        second = get_or_build_entry(2)
        third = get_or_build_entry(3)
    assert [path.exists() for path in (first, second, third)] == [True, False, True]


def test_cache_clear_deletes_other_entries_and_reports_open_file():
    with (open_path := get_or_build_entry(1)).open("rb"):
        get_or_build_entry(2)
        assert open_path.name in str(CliRunner().invoke(dispatch_command, ["cache", "clear"]).exception)
    assert [remaining_entry.path for remaining_entry in list_cache_entries(get_cache_directory())] == [open_path]


def test_corrupt_open_import_is_rebuilt_at_another_path_until_closed():
    (path := get_or_build_entry(1)).write_bytes(b"corrupt")
    with path.open("rb"):
        assert get_or_build_entry(1, b"valid").read_bytes() == b"valid"
    assert get_or_build_entry(1, b"valid") == path and path.read_bytes() == b"valid"


def test_model_loads_while_another_maps_unstamped_weights(tmp_path, caplog):
    first = ovf.load(path := write_tiny_model(tmp_path / "m.gguf", type_name="q4_0"), precision="exact")
    (weights,) = list_cache_entries(get_cache_directory())
    weights.path.with_suffix(".stamp").unlink()  # deleting the cache directory removes only this file
    second = ovf.load(path, precision="exact")
    assert (first.sequence().extend([1, 2]) == second.sequence().extend([1, 2])).all()
    assert "not cached" in caplog.text and not list(tmp_path.rglob("*.part"))


def test_loaded_sequence_and_graph_can_be_overwritten(model, tmp_path):
    model.sequence().save(path := tmp_path / "sequence")
    (sequence := model.sequence(path)).extend([1, 2])
    sequence.save(path)
    assert list(model.sequence(path).tokens) == [1, 2]

    ovf.Graph.of(ggml.arange(0, 3, 1)).save(path := tmp_path / "g.ggraph")
    ovf.Graph.load(path).save(path)
    assert ovf.run(ovf.Graph.load(path))[0].ravel().tolist() == [0, 1, 2]


def test_export_leaves_no_file_open(llama_path, tmp_path):
    gc.disable()  # the collector could close a leaked file and hide the leak
    try:
        ovf.export(llama_path, tmp_path / "out")
    finally:
        gc.enable()
    assert (tmp_path / "out/openvino_model.bin").exists()


def test_atomic_replace_retries_while_file_is_open(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_bytes(b"old")
    with path.open("rb") as open_file:
        with pytest.raises(ovf.InputError, match="cannot write"), atomic.replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(b"new")
        assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
        monkeypatch.setattr(atomic.time, "sleep", lambda _: open_file.close())
        with atomic.replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(b"new")
    assert path.read_bytes() == b"new"
