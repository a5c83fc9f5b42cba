"""Reads the zip archives that store graphs and saved sequences."""

import lzma
import zipfile
import zlib
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from op_table.errors import FormatError
from ov_frontend.formats.reading import translate_parse_errors, translate_read_errors

# zipfile raises RuntimeError for an unsupported feature, and OSError for an offset before the start of the file.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)  # bzip2's output size cannot be bounded


@contextmanager
def open_archive(path: Path, expected_format: str) -> Generator[zipfile.ZipFile]:
    """Yield the archive at `path`. A zip or parse error in the block becomes a `FormatError` that names `path`."""
    with translate_read_errors(path), path.open("rb") as file:
        try:
            with translate_parse_errors(path), zipfile.ZipFile(file) as archive:
                yield archive
        except _ZIP_ERRORS as error:
            raise FormatError(f"{path} is corrupt, or is not {expected_format}: {error}") from error


def read_member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytearray:
    """Return the content of the member `name`. Raise `ValueError` if it is missing or larger than `max_bytes`."""
    if name not in archive.namelist():
        raise ValueError(f"it has no {name}")
    info = archive.getinfo(name)
    if info.compress_type not in _COMPRESSIONS:
        raise ValueError(f"{name} is compressed with neither deflate nor LZMA")
    if info.file_size > max_bytes:
        raise ValueError(f"{name} inflates to {info.file_size:,} bytes, above the limit of {max_bytes:,}")
    content = bytearray()
    with archive.open(info) as stream:
        # A single read would inflate the entire member, even if its declared size is too small.
        while chunk := stream.read(1 << 14):
            content += chunk
    return content
