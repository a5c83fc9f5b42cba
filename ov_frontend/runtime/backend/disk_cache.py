"""Keeps converted weights and compiled models on disk. A failure of the cache costs only time."""

import ctypes
import hashlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import openvino as ov

from op_table.kernels.machine_code import set_object_cache
from ov_frontend.formats.cache_directory import compute_digest, get_or_build_compiled_file
from ov_frontend.formats.gguf_file import list_shard_names

log = logging.getLogger(__name__)

_HARDWARE_PROPERTIES = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION")
_MAX_HASHED_CONSTANT_BYTES = 1 << 16  # a larger constant is a weight, which the model file's key identifies
# A plugin may use a blob in place until its last request is destroyed, which Python cannot observe. The mappings
# therefore last until the process exits. The system can drop their pages at any time.
_mapped_blobs: dict[tuple[int, ...], ov.Tensor] = {}


class DiskCache(NamedTuple):
    """The cache entries of one model file and its adapters."""

    name: str
    file_key: str

    @classmethod
    def for_file(cls, path: Path, adapters: Iterable[tuple[Path, float]] = ()) -> Self:
        shards = [_get_file_identity(path.with_name(name)) for name in list_shard_names(path.name)]
        return cls(path.stem, compute_digest(shards, [(_get_file_identity(file), scale) for file, scale in adapters]))

    @classmethod
    def for_directory(cls, directory: Path, file_names: Iterable[str]) -> Self:
        return cls(directory.name, compute_digest([_get_file_identity(directory / name) for name in file_names]))

    def get_entry(self, suffix: str, key: object, byte_count: int, write_entry: Callable[[Path], None]) -> Path | None:
        """Return the entry's path, writing it first if necessary, or None if `byte_count` bytes cannot be stored."""
        return get_or_build_compiled_file(
            self.name + suffix, (self.file_key, key), _compute_code_version(), byte_count, write_entry
        )

    def load_or_compile_model(
        self, core: ov.Core, model: ov.Model, device_name: str, properties: dict[str, Any]
    ) -> ov.CompiledModel:
        compile_once = cache(lambda: core.compile_model(model, device_name, properties))
        supported = core.get_property(device_name, "SUPPORTED_PROPERTIES")
        hardware = [str(core.get_property(device_name, key)) for key in _HARDWARE_PROPERTIES if key in supported]
        byte_count = sum(node.get_byte_size() for node in model.get_ops() if node.get_type_name() == "Constant")

        def export_blob(path: Path) -> None:
            compile_once().export_model(blob := io.BytesIO())
            path.write_bytes(blob.getbuffer())

        path = self.get_entry(".blob", (_hash_structure(model), ascii(properties), hardware), byte_count, export_blob)
        if path and not compile_once.cache_info().currsize:
            try:
                return _import_mapped_blob(core, path, device_name, properties)
            except (RuntimeError, OSError) as error:  # for example after a driver update; the next load rewrites it
                log.info("cannot import %s, so the model is recompiled: %s", path, str(error))
            with suppress(OSError):  # after the handler, whose traceback keeps the file mapped
                path.unlink()
        return compile_once()


def _import_mapped_blob(core: ov.Core, path: Path, device_name: str, properties: dict[str, Any]) -> ov.CompiledModel:
    identity = _get_file_identity(path)
    blob = _mapped_blobs.get(identity)
    if blob is None:
        blob = ov.Tensor(np.memmap(path, "u1", "c"), shared_memory=True)  # OpenVINO shares only writable arrays
    compiled_model = core.import_model(blob, device_name, properties)
    _mapped_blobs[identity] = blob
    return compiled_model


def load_or_compile_object(key: object, compile_object: Callable[[], bytes]) -> bytes:
    """Return an object file of the JIT-compiled kernels, which all models share."""
    compile_once = cache(compile_object)

    def write_object(path: Path) -> None:
        path.write_bytes(compile_once())

    if path := get_or_build_compiled_file("kernel.o", key, _compute_code_version(), 0, write_object):
        with suppress(OSError):  # another process has just cleared the cache
            return path.read_bytes()
    set_object_cache(None)  # so that a load warns of an unusable cache only once
    return compile_once()


def _hash_structure(model: ov.Model) -> str:
    """Return a digest that distinguishes the models converted from one file."""
    hasher = hashlib.sha256()
    node_indices: dict[int, int] = {}
    for node in model.get_ordered_ops():
        node_indices[node.get_instance_id()] = len(node_indices)
        op_type = node.get_type_name()
        inputs = [
            (node_indices[value.get_node().get_instance_id()], value.get_index()) for value in node.input_values()
        ]
        outputs = [(port.element_type.get_type_name(), str(port.partial_shape)) for port in node.outputs()]
        hasher.update(ascii((op_type, inputs, outputs)).encode())
        if op_type == "Constant" and node.get_byte_size() <= _MAX_HASHED_CONSTANT_BYTES:
            hasher.update(node.get_tensor_view().data.tobytes())
        elif op_type not in ("Constant", "Loop", "ReadValue", "Assign"):
            hasher.update(ascii(node.get_attributes()).encode())
    return compute_digest(hasher.hexdigest(), [port.any_name for port in (*model.inputs, *model.outputs)])


def _get_file_identity(path: Path) -> tuple[int, ...]:
    """Return a value that changes with any write to the file, even one that restores its modification time."""
    try:
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, _get_change_time(path)
    except OSError:  # reading the file reports the cause
        return ()


def _get_change_time(path: Path) -> int:
    if sys.platform == "win32":  # where `st_ctime` is the creation time
        import msvcrt

        info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: creation, access, write, change, attributes
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info))
        return info[3]
    return path.stat().st_ctime_ns


@cache
def _compute_code_version() -> str:
    """Return a digest of OpenVINO's version and of the size and modification time of every source file."""
    packages = [Path(__file__).parents[3] / name for name in ("op_table", "ov_frontend")]
    stats = map(os.stat, sorted(file for package in packages for file in package.rglob("*.py")))
    return compute_digest(ov.get_version(), [(stat.st_size, stat.st_mtime_ns) for stat in stats])
