"""Atomic writes of files and directories, and cleanup of the temporary paths that they use."""

import atexit
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from op_table.errors import InputError

_RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_temporary_paths: set[Path] = set()


@contextmanager
def replace_atomically(path: Path) -> Generator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block exits without an error."""
    temporary_path = path.parent / f"{path.name}.{secrets.token_hex(4)}.part"
    with translate_write_errors(path), _delete_on_exit(temporary_path):
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _move_with_retries(temporary_path, path)


@contextmanager
def create_directory_atomically(path: Path) -> Generator[Path]:
    """Yield a staging directory, whose files move to `path` only if the block exits without an error.

    Raise `InputError` if `path` exists and is not empty.
    """
    with translate_write_errors(path):
        if (exists := path.exists()) and any(path.iterdir()):
            raise InputError(f"{path} is not empty; specify a new or empty directory")
        with _delete_on_exit((path if exists else path.parent) / f".{secrets.token_hex(4)}.part") as staging_directory:
            staging_directory.mkdir(parents=True)
            yield staging_directory
            if exists:  # it may be a shell's working directory, so it is not replaced
                for child in list(staging_directory.iterdir()):
                    _move_with_retries(child, path / child.name)
            else:
                _move_with_retries(staging_directory, path)


@contextmanager
def translate_write_errors(path: Path, hint: str = "") -> Generator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path` and ends with `hint`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}{hint}") from error


@contextmanager
def use_temporary_directory() -> Generator[Path]:
    """Yield a new directory that is deleted when the block exits."""
    with _delete_on_exit(create_temporary_directory()) as directory:
        yield directory


def create_temporary_directory() -> Path:
    """Return a new directory that is deleted when the process exits."""
    _temporary_paths.add(directory := Path(tempfile.mkdtemp(prefix="ov-frontend-")))
    return directory


@atexit.register
def delete_temporary_paths() -> bool:
    """Delete all temporary paths at process exit. Return False if any remains, as an open file does on Windows."""
    for path in _temporary_paths.copy():
        _delete_temporary_path(path)
    return not _temporary_paths


@contextmanager
def _delete_on_exit(path: Path) -> Generator[Path]:
    _temporary_paths.add(path)
    try:
        yield path
    finally:
        _delete_temporary_path(path)


def _delete_temporary_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    if not os.path.lexists(path):
        _temporary_paths.discard(path)


def _move_with_retries(source: Path, target: Path) -> None:
    """Rename `source` to `target`. On Windows this fails while either is open, as during a virus scan of a new file."""
    for delay in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)
