"""Identifies a file by its leading bytes, so that an error can name its actual format."""

import re
from pathlib import Path

from op_table.errors import FormatError
from ov_frontend.formats.reading import translate_read_errors

_FILE_SIGNATURES = {
    # This is first because a safetensors file starts with a length, which can match any other signature.
    rb'(?s).{4}\0{4}\{\s*"': "a safetensors checkpoint; pass the directory that contains it and its config.json",
    rb"(\xef\xbb\xbf)?\s*<": "an HTML page, probably from a failed download",
    rb"GGUF": "a text model, or another model in GGUF",
    rb"lmgg": "a whisper.cpp model, or another file in the legacy ggml format",
    rb"fmgg|tjgg": "a text model in a legacy ggml format from before GGUF",
    rb"PK\x03\x04": "a zip archive",
    rb"RIFF|ID3|OggS|fLaC|(?s:.{4})ftyp": "an audio or video file",
}


def read_leading_bytes(path: Path) -> bytes:
    """Return enough bytes from the start of `path` to identify its format."""
    with translate_read_errors(path), path.open("rb") as file:
        return file.read(64)


def reject_lfs_pointer(location: object, leading_bytes: bytes) -> None:
    if leading_bytes.startswith(b"version https://git-lfs"):
        raise FormatError(f"{location} is a Git LFS pointer; fetch the real file with `git lfs pull`")


def check_magic(path: Path, magic: bytes, expected_format: str) -> None:
    """Raise a `FormatError` that names the actual format of `path`, unless the file starts with `magic`."""
    leading_bytes = read_leading_bytes(path)
    if leading_bytes.startswith(magic):
        return
    if magic.startswith(leading_bytes):
        raise FormatError(f"{path} is {'truncated' if leading_bytes else 'empty'}; download it again")
    reject_lfs_pointer(path, leading_bytes)
    for signature, actual_format in _FILE_SIGNATURES.items():
        if re.match(signature, leading_bytes):
            raise FormatError(f"{path} is not {expected_format}: it is {actual_format}")
    raise FormatError(f"{path} is not {expected_format}: it starts with {leading_bytes[:4]!r}")
