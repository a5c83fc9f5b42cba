"""The cache directory, and the files that are built once and stored in it."""

__lazy_modules__ = ["filelock"]  # a cache hit needs no lock

import hashlib
import logging
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock

from op_table.errors import InputError
from ov_frontend.formats.atomic import create_temporary_directory, replace_atomically, translate_write_errors

log = logging.getLogger(__name__)

IMPORTS_SECTION = "imports"
_COMPILED_SECTION = "compiled"
_SECTIONS = (IMPORTS_SECTION, _COMPILED_SECTION)
_DEFAULT_LIMIT_GB = 64
_ORPHANED_AFTER_SECONDS = 24 * 3600
_OUTDATED_AFTER_SECONDS = 7 * 24 * 3600  # a grace period, since two installations may share the cache
_ERROR_HINT = "; set OV_FRONTEND_CACHE to use another cache directory"
_WINDOWS_DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)\.")  # reserved with any extension


class _CacheUnavailableError(InputError):
    """The cache cannot store a file. Raised before the file is built."""


def get_cache_directory() -> Path:
    """Return the path of the cache directory, which may not exist yet."""
    override = os.environ.get("OV_FRONTEND_CACHE")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("ov-frontend", appauthor=False)


def compute_digest(*key: object) -> str:
    """Return a short hexadecimal hash of `key`, which consists of strings, numbers and sequences of them."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def get_or_build_file(section: str, name: str, key: object, build: Callable[[Path], None]) -> Path:
    """Return the file for `key`, calling `build` if it is missing or corrupt. `name` is a readable file name prefix.

    Each file has a `.stamp` file, whose content validates it and whose mtime is the time of its last use.
    If the cache cannot store the file, it is built in a temporary directory that is deleted at process exit.
    """
    path = _get_entry_path(section, name, key)
    if _touch_if_valid(path):
        return path
    limit_bytes = _read_limit_bytes()
    try:
        _build_entry(path, 0, build)
    except _CacheUnavailableError as error:
        log.warning("%s is not cached: %s", name, error)
        with translate_write_errors(path, _ERROR_HINT):
            build(path := create_temporary_directory() / path.name)
    else:
        _evict_entries(path, limit_bytes)
    return path


def get_or_build_compiled_file(
    name: str, key: object, version: str, size: int, build: Callable[[Path], None]
) -> Path | None:
    """Return the file for `key` as `get_or_build_file` does, or None if the cache cannot store it.

    `size` is the estimated file size in bytes. `version` identifies the code that writes and reads the file.
    """
    path = _get_entry_path(_COMPILED_SECTION, name, key)
    path = path.with_stem(f"{path.stem}-{version}")
    if _touch_if_valid(path):
        return path
    if size >= (limit_bytes := _read_limit_bytes()):
        return None
    for entry in list_cache_entries(get_cache_directory()):
        is_outdated = entry.path.parent == path.parent and not entry.path.stem.endswith(version)
        if is_outdated and time.time() - entry.last_used_time > _OUTDATED_AFTER_SECONDS:
            entry.delete_files()
    try:
        _build_entry(path, size, build)
    except InputError as error:
        log.warning("%s is not cached: %s", name, error)
        return None
    _evict_entries(path, limit_bytes)
    return path


class CacheEntry(NamedTuple):
    last_used_time: float  # seconds since the epoch
    size: int
    path: Path

    def delete_files(self) -> bool:
        """Delete the file and its stamp, and return whether that succeeded."""
        try:
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".stamp").unlink(missing_ok=True)
        except OSError:  # Windows cannot delete a file that is in use
            return False
        return True


def list_cache_entries(directory: Path) -> list[CacheEntry]:
    """Return the cache entries in `directory`, least recently used first. Files without a stamp are ignored."""
    cache_entries = []
    for path in (path for section in _SECTIONS for path in (directory / section).glob("*")):
        if path.suffix not in (".stamp", ".lock"):
            with suppress(OSError):
                cache_entries.append(CacheEntry(path.with_suffix(".stamp").stat().st_mtime, path.stat().st_size, path))
    return sorted(cache_entries)


def is_cached(section: str, name: str, key: object) -> bool:
    return _touch_if_valid(_get_entry_path(section, name, key))


def _get_entry_path(section: str, name: str, key: object) -> Path:
    safe_name = Path(re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-80:])
    prefix = "_" if _WINDOWS_DEVICE_NAME.match(safe_name.stem) else ""
    return get_cache_directory() / section / f"{prefix}{safe_name.stem}-{compute_digest(key)}{safe_name.suffix}"


def _compute_stamp(path: Path) -> bytes:
    # Hashing gigabytes on each use would be too slow; this detects a truncated or modified file.
    with path.open("rb") as file:
        return f"{path.stat().st_size} {path.stat().st_mtime_ns} {zlib.crc32(file.read(1 << 20))}".encode()


def _touch_if_valid(path: Path) -> bool:
    """Return whether `path` matches its stamp, and if so update its time of last use."""
    try:
        if path.with_suffix(".stamp").read_bytes() != _compute_stamp(path):
            return False
    except OSError:
        return False
    with suppress(OSError):  # a read-only cache still serves hits
        os.utime(path.with_suffix(".stamp"))
    return True


def _build_entry(path: Path, size: int, build: Callable[[Path], None]) -> None:
    with _translate_setup_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        (path.parent / ".writable").touch()  # on Windows, FileLock blocks if it cannot create its file
        required_bytes = 2 * size
        if (free_bytes := shutil.disk_usage(path.parent).free) < required_bytes:
            raise OSError(f"{path.parent} has {free_bytes:,} bytes free; {required_bytes:,} are required")
    with translate_write_errors(path, _ERROR_HINT), FileLock(path.with_suffix(".lock")):
        if _touch_if_valid(path):  # another process built it while this one waited for the lock
            return
        with _translate_setup_errors(path):
            path.unlink(missing_ok=True)  # on Windows, this fails while another process uses the file
        with replace_atomically(path) as temporary_path, translate_write_errors(path, _ERROR_HINT):
            build(temporary_path)
        path.with_suffix(".stamp").write_bytes(_compute_stamp(path))


@contextmanager
def _translate_setup_errors(path: Path) -> Generator[None]:
    try:
        with translate_write_errors(path, _ERROR_HINT):
            yield
    except InputError as error:
        raise _CacheUnavailableError(error) from error


def _read_limit_bytes() -> float:
    limit_gb = os.environ.get("OV_FRONTEND_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        return float(limit_gb) * 1e9
    except ValueError:
        raise InputError(f"OV_FRONTEND_CACHE_GB should be a number, not {limit_gb!r}") from None


def _evict_entries(newest_path: Path, limit_bytes: float) -> None:
    """Delete orphaned `.part` files, then the least recently used entries until the cache fits in `limit_bytes`."""
    for temporary_path in newest_path.parent.glob("*.part"):
        with suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime > _ORPHANED_AFTER_SECONDS:
                temporary_path.unlink()
    cache_entries = list_cache_entries(newest_path.parents[1])
    total_bytes = sum(entry.size for entry in cache_entries)
    for entry in cache_entries:
        if total_bytes > limit_bytes and entry.path != newest_path and entry.delete_files():
            total_bytes -= entry.size
