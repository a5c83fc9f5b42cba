"""Saves and restores a sequence. docs/sequences.md has the file format."""

import hashlib
import json
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from op_table.errors import InputError, UnsupportedError
from op_table.ggml.blocks import Array
from ov_frontend.formats.archive import open_archive, read_member
from ov_frontend.formats.atomic import replace_atomically
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.cache.manager import CacheManager

VERSION = 1
_HEADER_NAME = "sequence.json"
_MAX_HEADER_BYTES = 1 << 16
_SAMPLE_BYTES = 1024


class ModelIdentity(NamedTuple):
    name: str
    fingerprint: str


def compute_model_identity(file: GGUFFile, variant: tuple[str, ...] = ()) -> ModelIdentity:
    """The fingerprint does not depend on the file's name, and reads only both ends of each tensor.

    `variant` names anything else that changes the cached values.
    """
    prefix = file.get_metadata("general.architecture", str) + "."
    metadata = {key: value for key, value in file.metadata.items() if key.startswith(prefix)}
    hasher = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(file.tensors.items()):
        hasher.update(json.dumps([name, tensor.type.id, tensor.ne]).encode())
        hasher.update(tensor.data[:_SAMPLE_BYTES].tobytes() + tensor.data[-_SAMPLE_BYTES:].tobytes())
    hasher.update("".join(variant).encode())
    return ModelIdentity(file.path.name, hasher.hexdigest())


def save_sequence(path: Path, sequence: SequenceState, cache: CacheManager, model: ModelIdentity) -> None:
    with replace_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr("tokens", np.array(sequence.token_ids, "<i4").tobytes())
        archive.writestr("state", cache.recurrent.read_state(sequence).tobytes() if cache.recurrent else b"")
        kv_type = "<f4"
        if cache.kv:
            for name in cache.kv.row_shapes:
                rows = cache.kv.read_rows(name, sequence)
                archive.writestr(name, rows.tobytes())
                kv_type = rows.dtype.str
        header = {"format": VERSION, "model": model._asdict(), "n_tokens": len(sequence.token_ids), "kv_type": kv_type}
        archive.writestr(_HEADER_NAME, json.dumps(header))


def restore_sequence(
    path: Path, cache: CacheManager, model: ModelIdentity, n_vocab: int, context: int
) -> SequenceState:
    with open_archive(path, "a saved sequence") as archive:
        n_tokens, kv_type = _read_header(archive, path, model, context)
        token_ids = _read_array(archive, "tokens", "<i4", n_tokens)
        if ((token_ids < 0) | (token_ids >= n_vocab)).any():
            raise ValueError("a token is outside the vocabulary")
        sequence = SequenceState()
        state = _read_array(
            archive, "state", "<f4", sum(cache.recurrent.state_sizes.values()) if cache.recurrent else 0
        )
        if cache.recurrent:
            cache.recurrent.write_state(sequence, state)
        if cache.kv:
            cache.kv.reserve_rows(sequence, n_tokens)
            for name, row_shape in cache.kv.row_shapes.items():
                cache.kv.append_rows(name, sequence, _read_array(archive, name, kv_type, n_tokens, *row_shape))
        sequence.token_ids = token_ids.tolist()
        return sequence


def _read_header(archive: zipfile.ZipFile, path: Path, model: ModelIdentity, context: int) -> tuple[int, str]:
    """Return the token count and the NumPy type of the keys and values."""
    header = json.loads(read_member(archive, _HEADER_NAME, _MAX_HEADER_BYTES))
    if header["format"] != VERSION:
        raise UnsupportedError(f"{path} is a sequence in format {header['format']!r}; this release reads {VERSION}")
    if header["model"]["fingerprint"] != model.fingerprint:
        other = f"another model, {header['model']['name']!r}, or with other adapters or RoPE factors"
        raise InputError(f"{path} was saved from {other}")
    if type(n_tokens := header["n_tokens"]) is not int or n_tokens < 0:
        raise ValueError(f"it cannot have {n_tokens!r:.20} tokens")
    if n_tokens > context:
        raise InputError(f"{path}: {n_tokens} tokens do not fit in the context of {context}")
    if header["kv_type"] not in ("<f2", "<f4"):
        raise ValueError(f"its keys are of type {header['kv_type']!r}")
    return n_tokens, header["kv_type"]


def _read_array(archive: zipfile.ZipFile, name: str, dtype: str, *shape: int) -> Array:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if archive.getinfo(name).file_size != byte_count:
        raise ValueError(f"{name} has the wrong size")
    values = np.frombuffer(read_member(archive, name, byte_count), dtype).reshape(shape)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is not finite")
    return values
