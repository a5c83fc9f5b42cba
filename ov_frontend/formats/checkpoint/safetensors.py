"""Reads safetensors weights in chunks of rows. The `safetensors` library cannot load bfloat16 into NumPy."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.magic import reject_lfs_pointer
from ov_frontend.formats.reading import check_file_size, translate_parse_errors, translate_read_errors

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_STORAGE_DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
_MAX_HEADER_BYTES = 100_000_000  # from the safetensors specification


@dataclass(frozen=True)
class CheckpointTensor:
    """A tensor in a safetensors file. `offset` and `size` are in bytes."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def check_layout(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _STORAGE_DTYPES:
            raise UnsupportedError(f"{self.path}: {self.name} is {self.dtype}; only F32, F16 and BF16 are imported")
        if self.shape != shape:
            raise FormatError(f"{self.path}: {self.name} has the shape {self.shape}, but config.json implies {shape}")
        if self.size != math.prod(shape) * _STORAGE_DTYPES[self.dtype].itemsize:
            raise FormatError(f"{self.path} is corrupt: {self.name} has {self.size} bytes for the shape {shape}")

    def read_rows(self, rows_per_chunk: int) -> Iterator[NDArray[np.float32]]:
        """Yield the values as float32, in chunks of `rows_per_chunk` rows. Each element of a vector is a row."""
        storage_dtype = _STORAGE_DTYPES[self.dtype]
        row_length = math.prod(self.shape[1:])
        with translate_read_errors(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            for first_row in range(0, self.shape[0], rows_per_chunk):
                row_count = min(rows_per_chunk, self.shape[0] - first_row)
                chunk = np.frombuffer(
                    file.read(row_count * row_length * storage_dtype.itemsize), storage_dtype
                ).reshape(row_count, row_length)
                if self.dtype == "BF16":  # the upper 16 bits of a float32
                    yield np.left_shift(chunk, 16, dtype=np.uint32).view(np.float32)
                else:
                    yield chunk.astype(np.float32, copy=False)


def has_weights(files: ModelFiles) -> bool:
    return _SINGLE_FILE in files.names or _INDEX_FILE in files.names


def read_weights(files: ModelFiles) -> dict[str, CheckpointTensor]:
    """Return the tensors of all shards of the checkpoint, by name."""
    shards = [_SINGLE_FILE]
    if _SINGLE_FILE not in files.names:
        shards = sorted({str(shard) for shard in files.read_config(_INDEX_FILE).get_value("weight_map", dict).values()})
    if missing := [shard for shard in shards if shard not in files.names]:
        raise FormatError(f"{files.origin} lacks {missing[0]}, one of {len(shards)} shards")
    return {weight.name: weight for shard in shards for weight in _read_header(files.fetch_file(shard))}


def _read_header(path: Path) -> list[CheckpointTensor]:
    with translate_read_errors(path), path.open("rb") as file:
        reject_lfs_pointer(path, file.peek(64))
        header_size = int.from_bytes(file.read(8), "little")
        file_size = path.stat().st_size
        if header_size > min(_MAX_HEADER_BYTES, file_size - 8):
            raise FormatError(f"{path} is truncated, or is not a safetensors file")
        header = file.read(header_size)
    weights = []
    with translate_parse_errors(path):
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                if not 0 <= begin <= end:
                    raise ValueError(f"{name} has invalid data_offsets [{begin}, {end}]")
                shape = tuple(map(int, entry["shape"]))
                weights.append(
                    CheckpointTensor(name, path, str(entry["dtype"]), shape, 8 + header_size + begin, end - begin)
                )
    check_file_size(path, file_size, max((weight.offset + weight.size for weight in weights), default=0))
    return weights
