"""Converts a graph's matrices one at a time into a cache file, which is then memory-mapped.

A plugin keeps the constants in addition to its repacked copy. Mapped constants take no memory once it has read them.
The file holds each constant's bytes, then a JSON index, then the offset of that index.
"""

import json
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import openvino as ov

from op_table.errors import InputError
from op_table.ggml import to_int
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.kernels.selection import classify_weights
from op_table.target import Target
from op_table.value import Value
from op_table.weights.decompression import PackedWeight, create_dense_constant, estimate_constant_bytes, pack_weight
from ov_frontend.formats.reading import map_file, release_pages_periodically
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.kernel_cache import map_kernel_weights
from ov_frontend.runtime.backend.memory_budget import check_weights_fit, count_weight_bytes
from ov_frontend.translate.memory import ConstantCache, cache_constant

_ALIGNMENT = 64
_INDEX_OFFSET_BYTES = 8


def load_constants(graph: Graph, compiler: Compiler) -> ConstantCache:
    """Return the mapped constants of `graph`, or {} without a cache. They must outlive every model using them."""
    disk_cache = compiler.disk_cache
    target = compiler.device.target
    viewed = {node.view_src for node in graph.nodes}
    uses = classify_weights(graph, target.instruction_set)
    size = count_weight_bytes(graph, target.instruction_set, target.weight_layout)
    matrices = [leaf for leaf in uses.constants if leaf.size != leaf.ne[0]]
    # An f8_e4m3 weight converts to a Constant and a Convert, which the index cannot describe.
    matrices = [leaf for leaf in matrices if leaf not in viewed and leaf.type.name != "f8_e4m3"]
    byte_count = sum(to_int(estimate_constant_bytes(matrix, target.weight_layout)) for matrix in matrices)
    key = repr(target), [(repr(matrix), callable(matrix.data)) for matrix in matrices]
    name = disk_cache.name if disk_cache else "the model"
    check_weights_fit(size, name, copy_count=1)
    constants = map_kernel_weights(uses.formats, disk_cache) if disk_cache else {}
    memory = None
    path = disk_cache and disk_cache.get_entry(".weights", key, byte_count, partial(_write_weights, matrices, target))
    if path:
        with suppress(InputError):  # another process has just cleared the cache
            memory = np.frombuffer(map_file(path, mmap.ACCESS_COPY), "u1")  # OpenVINO shares only writable arrays
    if memory is None:
        check_weights_fit(size, name)
        return constants
    index_offset = int.from_bytes(memory[-_INDEX_OFFSET_BYTES:].tobytes(), "little")
    index = json.loads(memory[index_offset:-_INDEX_OFFSET_BYTES].tobytes())
    constants[path] = memory
    for matrix, entries in zip(matrices, index, strict=True):
        codes, *factors = (_map_constant(memory, *entry) for entry in entries)
        shape = (*codes.shape[:-2], matrix.ne[0])
        weight = PackedWeight(shape, codes, None, (factors[0],), (*factors[1:],)) if factors else codes
        cache_constant(constants, matrix, weight)
    return constants


def _write_weights(matrices: list[Tensor], target: Target, path: Path) -> None:
    """Each matrix is written and synced while the next is converted, so that the final sync is short."""
    writes: list[Future[list[Any]]] = []
    bar = create_progress_bar("Converting weights", len(matrices), unit="matrix")
    with path.open("wb") as file, ThreadPoolExecutor(2) as threads, release_pages_periodically(), bar:
        sync = threads.submit(os.fsync, file.fileno())
        for matrix in matrices:
            packed = pack_weight(matrix, target) if matrix.type.block_size > 1 else None
            values = (packed.codes, *packed.scale, *packed.offset) if packed else (create_dense_constant(matrix),)
            if writes:
                writes[-1].result()
            writes.append(threads.submit(_append_constants, file, values))
            if sync.done():
                sync.result()
                sync = threads.submit(os.fsync, file.fileno())
            bar.update()
        index = [write.result() for write in writes]
        sync.result()
        index_offset = file.tell()
        file.write(json.dumps(index).encode() + index_offset.to_bytes(_INDEX_OFFSET_BYTES, "little"))


def _append_constants(file: BinaryIO, values: Iterable[Value]) -> list[Any]:
    """Return the index entry of each constant: its type, shape, offset and byte count."""
    entries = []
    for value in values:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        data = value.output.get_node().get_tensor_view().data
        entries.append([value.dtype, value.shape, file.tell(), file.write(data.data)])
    return entries


def _map_constant(memory: Array, dtype: str, shape: list[int], offset: int, byte_count: int) -> Value:
    element_type = getattr(ov.Type, dtype)
    data = memory[offset : offset + byte_count]
    if dtype in ("i4", "bf16"):  # NumPy has no such types; unlike an array, a Tensor does not keep the file mapped
        node = ov.op.Constant(ov.Tensor(data, ov.Shape(shape), element_type), shared_memory=True)
    else:
        node = ov.op.Constant(data.view(element_type.to_dtype()).reshape(shape), shared_memory=True)
    return Value(node.output(0), tuple(shape))
