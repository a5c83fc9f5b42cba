"""Reads and memory-maps files, with errors that name the file."""

import mmap
import sys
import threading
import weakref
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from op_table.errors import Error, FormatError, InputError

_RELEASE_INTERVAL_SECONDS = 0.25
_memory_maps = weakref.WeakSet[mmap.mmap]()  # never written to, so dropping their pages loses nothing
_memory_maps_lock = threading.Lock()


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def translate_parse_errors(location: object) -> Generator[None]:
    """Convert the built-in exceptions that malformed data raises to a `FormatError` that names `location`."""
    try:
        yield
    except Error:  # InputError is also a ValueError
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{location} is corrupt: {reason}") from error


def check_file_size(path: Path, file_bytes: int, required_bytes: int) -> None:
    if required_bytes > file_bytes:
        raise FormatError(f"{path} is truncated: it has {file_bytes:,} of {required_bytes:,} bytes; download it again")


def map_file(path: Path, access: int = mmap.ACCESS_READ) -> mmap.mmap:
    """Memory-map `path`, and register the mapping for `release_pages`."""
    with translate_read_errors(path), path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=access)
    with _memory_maps_lock:
        _memory_maps.add(memory)
    return memory


def release_pages() -> None:
    """Drop the resident pages of all mapped files. They are paged in again on the next access."""
    if sys.platform == "win32":  # Windows trims such pages from the working set by itself
        return
    with _memory_maps_lock:
        memory_maps = list(_memory_maps)
    for memory in memory_maps:
        with suppress(ValueError):  # the mapping is closed
            memory.madvise(mmap.MADV_DONTNEED)


@contextmanager
def release_pages_periodically() -> Generator[None]:
    """Call `release_pages` periodically, so that a mapped file and the block's copy of it are not both resident."""
    stop_event = threading.Event()

    def release_until_stopped() -> None:
        while not stop_event.wait(_RELEASE_INTERVAL_SECONDS):
            release_pages()

    threading.Thread(target=release_until_stopped, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        release_pages()
