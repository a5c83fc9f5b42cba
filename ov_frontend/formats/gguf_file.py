"""Reads a GGUF file: metadata eagerly, and tensors as memory-mapped bytes.

The `gguf` package's reader is not used: it takes seconds on a large vocabulary and lacks the newest tensor types.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError, UnsupportedError
from op_table.ggml.types import Type, get_type
from ov_frontend.formats.magic import check_magic
from ov_frontend.formats.reading import check_file_size, map_file

_SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_SHARD_NAME = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
_REQUIRED: Any = object()
# These limits are far above any real model. They stop a corrupt length in a large file from exhausting memory.
_MAX_HEADER_BYTES = 1 << 27
_MAX_ENTRIES = 1 << 17
_MAX_ARRAY_ITEMS = 1 << 22
_MAX_DIMENSION = 2**31 - 1  # the file size does not bound the dimensions of an empty tensor


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. `ne` is innermost first, and `data` is read from disk on first access."""

    name: str
    type: Type
    ne: tuple[int, ...]
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class GGUFFile:
    """A model's metadata and tensors, from all of its shards. Metadata arrays are lists."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get_metadata[T](self, key: str, value_type: type[T], default: T = _REQUIRED) -> T:
        """Return the metadata value for `key`, which must be a `value_type`, and present unless `default` is passed."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise FormatError(f"{self.path} lacks the metadata key {key}")
            return default
        value = self.metadata[key]
        if value_type is float and type(value) is int:
            value = float(value)
        if not isinstance(value, value_type) or (value_type is int and isinstance(value, bool)):
            raise FormatError(f"{self.path}: {key} should be of type {value_type.__name__}, not {type(value).__name__}")
        return value


def read_gguf(path: Path) -> GGUFFile:
    """Read the GGUF file at `path`. If it is a shard, read all shards of the model."""
    file = _read_single_file(path)
    shard_count = file.get_metadata("split.count", int, 1)
    if shard_count <= 1:
        return file
    paths = [path.with_name(name) for name in list_shard_names(path.name)]
    if len(paths) != shard_count or path not in paths:
        raise FormatError(
            f"{path} is one of {shard_count} shards, but is not named like NAME-00001-of-{shard_count:05}.gguf"
        )
    if missing := [shard_path.name for shard_path in paths if not shard_path.exists()]:
        raise FormatError(f"{path} is one of {shard_count} shards, and these are missing: {', '.join(missing[:5])}")
    shards = [file if shard_path == path else _read_single_file(shard_path) for shard_path in paths]
    for index, shard in enumerate(shards):
        if (split_no := shard.get_metadata("split.no", int)) != index:
            raise FormatError(f"{shard.path} is not shard {index + 1} of {shard_count}: its split.no is {split_no}")
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    tensor_count = sum(len(shard.tensors) for shard in shards)
    if len(tensors) != tensor_count or shards[0].get_metadata("split.tensors.count", int, tensor_count) != tensor_count:
        raise FormatError(f"the shards of {path} are inconsistent: tensors are duplicated or missing")
    return GGUFFile(paths[0], shards[0].metadata, tensors)


def list_shard_names(name: str) -> list[str]:
    """Return the file names of all shards of the model, or `[name]` if `name` is not a shard name."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not int(match[3]):
        return [name]
    return [f"{match[1]}{number:05}{match[2]}" for number in range(1, int(match[3]) + 1)]


def parse_tensor_type(path: Path, name: str, type_id: int, row_length: int) -> Type:
    """Return the type with `type_id`, and check that its block size divides `row_length` of the tensor `name`."""
    try:
        type_ = get_type(type_id)
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: tensor {name!r}: {error}") from None
    if row_length % type_.block_size:
        raise FormatError(
            f"{path} is corrupt: the row length {row_length} of {name!r} is not a multiple of the block size of {type_}"
        )
    return type_


def _read_single_file(path: Path) -> GGUFFile:
    check_magic(path, b"GGUF", "a GGUF file")
    try:
        return _GGUFParser(path, map_file(path)).read_file()
    except struct.error as error:
        raise FormatError(f"{path} is truncated or corrupt: it ends inside its header") from error


class _GGUFParser:
    """A cursor over a GGUF header. Reading past the end of the file raises `struct.error`."""

    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self.path = path
        self.memory = memory
        self.offset = len(b"GGUF")
        self.n_array_items = 0

    def read_file(self) -> GGUFFile:
        (version,) = self.read_struct("I")
        if version not in (2, 3):
            variant = "big-endian GGUF" if version & 0xFFFF == 0 else f"GGUF version {version}"
            raise UnsupportedError(f"{self.path}: {variant} is not supported")
        n_tensors, n_keys = self.read_struct("QQ")
        self.check_limit(n_keys, _MAX_ENTRIES, "metadata keys")
        self.check_limit(n_tensors, _MAX_ENTRIES, "tensors")
        metadata = self.read_metadata(n_keys)
        entries = [self.read_tensor_entry() for _ in range(n_tensors)]
        file = GGUFFile(self.path, metadata, {})
        alignment = file.get_metadata("general.alignment", int, 32)
        if alignment.bit_count() != 1 or alignment < 0:
            raise FormatError(f"{self.path}: general.alignment is {alignment}, which is not a power of two")
        if misaligned := [name for name, _, _, offset in entries if offset % alignment]:
            raise FormatError(f"{self.path} is corrupt: tensor {misaligned[0]!r} is not aligned to {alignment} bytes")
        data_offset = self.offset + -self.offset % alignment
        content = np.frombuffer(self.memory, np.uint8)
        spans = [(data_offset + offset, type_.count_bytes(math.prod(ne))) for _, type_, ne, offset in entries]
        check_file_size(self.path, len(content), max(map(sum, spans), default=0))
        if any(offset + size > next_offset for (offset, size), (next_offset, _) in pairwise(sorted(spans))):
            raise FormatError(f"{self.path} is corrupt: its tensors overlap, so a shape or a type is wrong")
        for (name, type_, ne, _), (offset, size) in zip(entries, spans, strict=True):
            if name in file.tensors:
                raise FormatError(f"{self.path} has two tensors named {name!r}")
            file.tensors[name] = StoredTensor(name, type_, ne, content[offset : offset + size])
        return file

    def read_metadata(self, count: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(count):
            (key,) = self.read_strings(1)
            if key in metadata:
                raise FormatError(f"{self.path} is corrupt: it has the metadata key {key[:80]!r} twice")
            metadata[key] = self.read_value()
        return metadata

    def read_tensor_entry(self) -> tuple[str, Type, tuple[int, ...], int]:
        """Return the next tensor's name, type, `ne` and offset in the data section."""
        (name,) = self.read_strings(1)
        (rank,) = self.read_struct("I")
        if rank > 4:
            raise FormatError(f"{self.path}: tensor {name!r} has {rank} dimensions; the maximum is 4")
        ne = self.read_struct(f"{rank}Q") + (1,) * (4 - rank)
        type_id, offset = self.read_struct("IQ")
        if max(ne) > _MAX_DIMENSION:
            raise FormatError(f"{self.path} is corrupt: tensor {name!r} has ne={list(ne)}")
        return name, parse_tensor_type(self.path, name, type_id, ne[0]), ne, offset

    def read_value(self) -> Any:
        (value_type,) = self.read_struct("I")
        if value_type == _ARRAY_TYPE:
            item_type, count = self.read_struct("IQ")
            self.n_array_items += count
            self.check_limit(self.n_array_items, _MAX_ARRAY_ITEMS, "array items")
            return self.read_values(item_type, count)
        return self.read_values(value_type, 1)[0]

    def read_values(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING_TYPE:
            return self.read_strings(count)
        if value_type == _ARRAY_TYPE:
            raise UnsupportedError(f"{self.path}: nested arrays in metadata are not supported")
        if value_type not in _SCALAR_FORMATS:
            raise FormatError(f"{self.path} is corrupt: it has a metadata value of type {value_type}")
        return list(self.read_struct(f"{count}{_SCALAR_FORMATS[value_type]}"))

    def read_strings(self, count: int) -> list[str]:
        # A vocabulary has several hundred thousand strings, so this loop uses only local variables.
        memory = self.memory
        offset = self.offset
        unpack_length = struct.Struct("<Q").unpack_from
        max_offset = min(len(memory), _MAX_HEADER_BYTES)
        strings = []
        for _ in range(count):
            end = offset + 8 + unpack_length(memory, offset)[0]
            if end > max_offset:
                self.check_limit(end, _MAX_HEADER_BYTES, "header bytes")
                raise struct.error
            strings.append(memory[offset + 8 : end].decode(errors="replace"))
            offset = end
        self.offset = offset
        return strings

    def read_struct(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.memory, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def check_limit(self, count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise FormatError(f"{self.path} is corrupt: it declares {count:,} {unit}, above the limit of {limit:,}")
