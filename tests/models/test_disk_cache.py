import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from op_table.value import parameter
from ov_frontend.cli import dispatch_command
from ov_frontend.formats import reading
from ov_frontend.formats.cache_directory import get_cache_directory, list_cache_entries
from ov_frontend.runtime.backend import disk_cache, weight_cache
from ov_frontend.runtime.backend.device import get_core
from tests.support.tiny_models import create_tiny_model_tensors, write_tiny_model


@pytest.fixture
def model_path(tmp_path):
    return write_tiny_model(tmp_path / "m.gguf", type_name="q4_1")


@pytest.fixture
def conversions(monkeypatch):
    """A spy on the function that converts a model's weights and writes them to the cache."""
    spy = mock.Mock(wraps=weight_cache._write_weights)
    monkeypatch.setattr(weight_cache, "_write_weights", spy)
    return spy


def compute_logits(model_path, **options):
    return ovf.load(model_path, **{"precision": "exact"} | options).sequence().extend([1, 2, 3])


def write_modified_model(model_path):
    values, _ = create_tiny_model_tensors()["blk.0.ffn_up.weight"]
    values[40:50] = 0  # far from both ends of the tensor
    return write_tiny_model(model_path, type_name="q4_1", tensors={"blk.0.ffn_up.weight": (values, "q4_1")})


def test_second_load_reuses_converted_weights(model_path, conversions, monkeypatch):
    first = compute_logits(model_path)
    second = compute_logits(model_path)
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", "0")
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(model_path.parent / "unused"))
    assert (first == second).all() and (first == compute_logits(model_path)).all()
    assert conversions.call_count == 1 and not (model_path.parent / "unused").exists()


def test_files_with_same_name_have_separate_entries(model_path, tmp_path):
    (tmp_path / "other").mkdir()
    assert not np.allclose(
        compute_logits(model_path), compute_logits(write_modified_model(tmp_path / "other" / model_path.name))
    )


def test_modified_file_with_same_mtime_invalidates_entry(model_path):
    original_logits = compute_logits(model_path)
    stat = model_path.stat()
    model_path.write_bytes(write_modified_model(model_path.with_name("new")).read_bytes())
    os.utime(model_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.allclose(original_logits, compute_logits(model_path))


def test_options_and_code_versions_have_separate_entries(model_path, conversions, monkeypatch):
    for options in ({}, {"precision": "auto"}, {"static": True, "chunk": 4}):
        compute_logits(model_path, **options)
    monkeypatch.setattr(disk_cache, "_compute_code_version", lambda: "another")
    compute_logits(model_path)
    assert conversions.call_count == 4


@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "missing stamp"])
def test_corrupt_entry_is_rebuilt(model_path, conversions, corruption):
    expected = compute_logits(model_path)
    (entry,) = list_cache_entries(get_cache_directory())
    data = entry.path.read_bytes()
    entry.path.write_bytes(data[:1000] if corruption == "truncated" else data[:-9000] + bytes(4000) + data[-5000:])
    if corruption == "missing stamp":
        entry.path.with_suffix(".stamp").unlink()
    assert (compute_logits(model_path) == expected).all() and conversions.call_count == 2


@pytest.mark.parametrize("failure", ["unwritable", "low free space", "full during write"])
def test_model_loads_when_cache_cannot_be_written(model_path, monkeypatch, caplog, failure):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    expected = compute_logits(model_path)
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(model_path if failure == "unwritable" else model_path.parent / "new"))
    if failure == "low free space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=1000))
    elif failure == "full during write":
        monkeypatch.setattr(weight_cache, "_append_constants", raise_disk_full)
    assert (compute_logits(model_path) == expected).all()
    assert "not cached" in caplog.text and not list(model_path.parent.rglob("*.part"))


def test_concurrent_processes_share_one_entry(model_path):
    script = "import sys, ov_frontend as f; print(f.load(sys.argv[1]).generate([1], max_tokens=5, seed=0).tokens)"
    processes = [subprocess.Popen([sys.executable, "-c", script, model_path], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    suffixes = [entry.path.suffix for entry in list_cache_entries(get_cache_directory())]
    assert first == second != b"" and suffixes.count(".weights") == 1 and suffixes.count(".kernels") <= 1


def test_cache_size_is_limited_and_model_outlives_evicted_entry(model_path, monkeypatch):
    model = ovf.load(model_path, precision="exact")
    (entry,) = list_cache_entries(get_cache_directory())
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", str(2.5 * entry.size / 1e9))
    for index in range(3):
        expected = compute_logits(shutil.copy(model_path, model_path.with_name(f"{index}.gguf")))
    max_entry_count = 3 if sys.platform == "win32" else 2  # Windows cannot delete the entry that `model` maps
    cache_size = sum(remaining_entry.size for remaining_entry in list_cache_entries(get_cache_directory()))
    assert cache_size <= max_entry_count * entry.size
    assert (model.sequence().extend([1, 2, 3]) == expected).all()


def test_cache_command_lists_and_clears_only_cache_entries(model_path):
    compute_logits(model_path)
    user_file = get_cache_directory() / "compiled/notes.txt"
    user_file.write_text("user data")
    assert "m-" in CliRunner().invoke(dispatch_command, ["cache"]).output
    assert CliRunner().invoke(dispatch_command, ["cache", "clear"]).exit_code == 0
    assert not list_cache_entries(get_cache_directory()) and user_file.exists()


def run_cached_multiply(factor, properties=None, core=None):
    x = parameter("x", "f32", [1])
    model = ov.Model([(x * factor).output], [x.output.get_node()])
    model.output().set_names({"y"})
    compiled = disk_cache.DiskCache.for_file(Path(__file__)).load_or_compile_model(
        core or get_core(), model, "CPU", properties or {}
    )
    return compiled([np.ones(1, "f4")])[0]


def test_blob_key_depends_on_constants(monkeypatch):
    assert [run_cached_multiply(2), run_cached_multiply(4)] == [2, 4]
    monkeypatch.setattr(ov.Core, "compile_model", None)
    assert [run_cached_multiply(2), run_cached_multiply(4)] == [2, 4]


def test_blob_key_depends_on_device_and_properties():
    class OtherDeviceCore(ov.Core):
        def get_property(self, device, name):
            return "another" if name == "FULL_DEVICE_NAME" else super().get_property(device, name)

    for options in ({}, {}, {"properties": {"INFERENCE_NUM_THREADS": 1}}, {"core": OtherDeviceCore()}):
        assert run_cached_multiply(2, **options) == 2
    assert len(list_cache_entries(get_cache_directory())) == 3


def test_blob_that_fails_to_import_is_recompiled(monkeypatch):
    def reject_blob(*_):
        raise RuntimeError("compiled by another driver")

    run_cached_multiply(2)
    monkeypatch.setattr(ov.Core, "import_model", reject_blob)
    assert run_cached_multiply(2) == 2 and not list_cache_entries(get_cache_directory())


def test_compiled_model_keeps_weights_mapped(model_path):
    def is_entry_mapped():
        gc.collect()
        return any(len(memory) == entry.size for memory in reading._memory_maps)

    compiled = ovf.load(write_tiny_model(model_path, type_name="q4_0", n_layers=3), kernels="openvino").compiled
    (entry,) = list_cache_entries(get_cache_directory())
    assert is_entry_mapped()
    del compiled
    assert not is_entry_mapped()


def test_code_version_covers_every_source_file():
    root = Path(ovf.__file__).parents[1]
    expected = {*root.glob("op_table/**/*.py"), *root.glob("ov_frontend/**/*.py")}
    with mock.patch("os.stat", wraps=os.stat) as stat:
        disk_cache._compute_code_version.__wrapped__()
    assert {call.args[0] for call in stat.call_args_list} >= expected
