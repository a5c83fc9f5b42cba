"""Packs a graph's matrices for the JIT-compiled kernels into a cache file, from which they run memory-mapped.

The file is the matrices in order, each aligned. Their sizes follow from the graph, so it needs no index.
"""

import mmap
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from op_table.ggml.tensor import Tensor
from op_table.kernels.matrix import ALIGNMENT, Kernel, KernelMatrix, MatrixShape, pack_matrix
from op_table.kernels.selection import load_kernel
from op_table.kernels.weight_formats import WeightFormat
from ov_frontend.formats.reading import release_pages_periodically
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.disk_cache import DiskCache
from ov_frontend.translate.memory import ConstantCache, cache_constant


def map_kernel_weights(formats: Mapping[Tensor, WeightFormat], disk_cache: DiskCache) -> ConstantCache:
    """Return the packed weights, or {} if they cannot be cached. The converter then packs them in memory."""
    kernels = {weight: kernel for weight, format_ in formats.items() if (kernel := load_kernel(format_))}
    shapes = [MatrixShape.from_tensor(weight) for weight in kernels]
    sizes = [shape.count_packed_bytes(kernel.format) for shape, kernel in zip(shapes, kernels.values(), strict=True)]
    *offsets, byte_count = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    key = [(repr(weight), callable(weight.data), repr(kernel.format)) for weight, kernel in kernels.items()]
    constants: ConstantCache = {}
    if kernels and (path := disk_cache.get_entry(".kernels", key, byte_count, partial(_write_matrices, kernels))):
        # Another process may have just cleared the cache. Unlike other mapped files, this one stays resident.
        with suppress(OSError, ValueError), path.open("rb") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_READ), "u1")
            for (weight, kernel), shape, offset, size in zip(kernels.items(), shapes, offsets, sizes, strict=True):
                matrix = KernelMatrix(kernel, shape, memory[offset : offset + size])
                cache_constant(constants, weight, matrix, kernel)
    return constants


def _write_matrices(kernels: Mapping[Tensor, Kernel], path: Path) -> None:
    """The file is synced while the matrices are packed, so that the final sync is short."""
    bar = create_progress_bar("Packing weights", len(kernels), unit="matrix")
    with path.open("wb") as file, ThreadPoolExecutor(1) as thread, release_pages_periodically(), bar:
        sync = thread.submit(os.fsync, file.fileno())
        for weight, kernel in kernels.items():
            file.write(pack_matrix(kernel.format, weight.read_blocks()[0]).data)
            file.write(bytes(-file.tell() % ALIGNMENT))
            if sync.done():
                sync.result()
                sync = thread.submit(os.fsync, file.fileno())
            bar.update()
        sync.result()
