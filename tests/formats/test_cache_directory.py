import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import platformdirs
import pytest

from op_table.errors import InputError
from ov_frontend.formats.cache_directory import get_cache_directory, get_or_build_compiled_file, get_or_build_file


def get_entry(key, content=b"x" * 1000):
    return get_or_build_file("imports", "a name.gguf", key, lambda path: path.write_bytes(content))


def test_environment_variable_overrides_cache_directory(monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE", "~/elsewhere")
    assert get_cache_directory() == Path.home() / "elsewhere"
    monkeypatch.setenv("OV_FRONTEND_CACHE", "")
    assert get_cache_directory() == platformdirs.user_cache_path("ov-frontend", appauthor=False)


def test_each_key_is_built_once():
    contents = [get_entry(key, content).read_bytes() for key, content in ((1, b"a"), (2, b"b"), (1, b"c"))]
    assert contents == [b"a", b"b", b"a"]


@pytest.mark.parametrize("corrupt_content", [b"x" * 999, b"y" * 1000])
def test_corrupt_file_is_rebuilt(corrupt_content):
    get_entry(1).write_bytes(corrupt_content)
    assert get_entry(1).read_bytes() == b"x" * 1000


@pytest.mark.parametrize(
    ("failure", "error_type", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), InputError, "No space left"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_failed_build_leaves_no_data(failure, error_type, message):
    def build_file(path):
        path.write_bytes(b"partial")
        raise failure

    with pytest.raises(error_type, match=message):
        get_or_build_file("imports", "a.gguf", 1, build_file)
    assert not any(
        path.stat().st_size for path in (get_cache_directory() / "imports").iterdir() if path.suffix != ".lock"
    )


def test_unwritable_cache_falls_back_to_temporary_directory(caplog):
    get_cache_directory().write_text("a file, not a directory")
    assert get_entry(1, b"a").read_bytes() == b"a"
    assert "not cached" in caplog.text


def test_least_recently_used_entries_are_evicted(monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", "0.0000025")
    first = get_entry(1)
    second = get_entry(2)
    orphaned = first.with_name("killed.part")
    orphaned.touch()
    for age, path in enumerate([orphaned, first.with_suffix(".stamp"), second.with_suffix(".stamp")]):
        os.utime(path, (1e9 + age, 1e9 + age))
    get_entry(1)
    third = get_entry(3)
    assert [path.exists() for path in (first, second, third, orphaned)] == [True, False, True, False]


def test_non_numeric_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", "lots")
    with pytest.raises(InputError, match="OV_FRONTEND_CACHE_GB"):
        get_entry(1)


def test_concurrent_processes_build_once():
    script = """
import time
from ov_frontend.formats.cache_directory import get_or_build_file

def build_file(path):
    print("built")
    path.write_text("partial")
    time.sleep(0.3)
    path.write_text("complete")

print(get_or_build_file("imports", "a.gguf", 1, build_file).read_text())
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(process.communicate()[0].split() for process in processes) == [["built", "complete"], ["complete"]]


def test_limit_applies_to_every_file_suffix(monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE_GB", "0.0000015")
    first = get_entry(1)
    get_or_build_file("imports", "a.bin", 2, lambda path: path.write_bytes(bytes(1000)))
    assert not first.exists()


def test_other_version_entries_expire_after_one_week():
    def get_compiled_entry(key, version):
        return get_or_build_compiled_file("m.weights", key, version, 1, lambda path: path.write_bytes(b"x"))

    paths = [get_compiled_entry(1, "old"), get_compiled_entry(2, "old"), get_compiled_entry(1, "new"), get_entry(1)]
    for path, days in zip(paths, (8, 6, 100, 100), strict=True):
        os.utime(path.with_suffix(".stamp"), (time.time() - days * 24 * 3600,) * 2)
    get_compiled_entry(2, "new")
    assert [path.exists() for path in paths] == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [('a:b*?"<>|\\/é.gguf', "a_b_________-"), ("AUX.Q4_0.gguf", "_AUX."), ("m" * 300 + ".gguf", "m")],
)
def test_entry_name_is_valid_on_windows(name, prefix):
    path = get_or_build_file("imports", name, 1, lambda path: path.write_bytes(b"x"))
    assert path.name.startswith(prefix) and len(path.name) < 100
