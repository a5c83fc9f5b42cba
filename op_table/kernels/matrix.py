"""A packed matrix and its compiled kernel."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from op_table.ggml.blocks import Array
from op_table.ggml.dims import to_int
from op_table.ggml.tensor import Tensor
from op_table.kernels.loop_nest import ENTRY_POINT, build_matmul_stage
from op_table.kernels.machine_code import MachineCode
from op_table.kernels.threads import load_thread_library
from op_table.kernels.weight_formats import WeightFormat

ALIGNMENT = 64
_PACKING_WEIGHTS = 1 << 19  # packed at a time, so that the temporaries stay in a core's cache


class Kernel:
    def __init__(self, weight_format: WeightFormat) -> None:
        self.format = weight_format
        load_thread_library()
        self._code = MachineCode(build_matmul_stage, weight_format)
        self.address = self._code.get_address(ENTRY_POINT)


class MatrixShape(NamedTuple):
    matrix_count: int  # more than one for experts
    row_count: int
    column_count: int

    @classmethod
    def from_tensor(cls, weight: Tensor) -> Self:
        return cls(*map(to_int, weight.shape[1:]))

    def get_packed_shape(self, weight_format: WeightFormat) -> tuple[int, int, int]:
        """Return the numbers of matrices, panels per matrix, and blocks per row."""
        panel_count = -(-self.row_count // weight_format.panel_rows)
        return self.matrix_count, panel_count, self.column_count // weight_format.type.block_size

    def count_packed_bytes(self, weight_format: WeightFormat) -> int:
        matrix_count, panel_count, block_count = self.get_packed_shape(weight_format)
        return matrix_count * panel_count * block_count * weight_format.block_dtype.itemsize


@dataclass(frozen=True, eq=False)
class KernelMatrix:
    kernel: Kernel
    shape: MatrixShape
    data: Array  # from `pack_matrix`

    def __post_init__(self) -> None:
        type_ = self.kernel.format.type
        if min(self.shape) < 1 or self.shape.column_count % type_.block_size:
            raise ValueError(f"a {type_} matrix cannot have the shape {tuple(self.shape)}")
        if self.data.nbytes != self.shape.count_packed_bytes(self.kernel.format) or not self.data.flags.c_contiguous:
            raise ValueError(f"{self.data.nbytes} bytes are not a packed {type_} matrix of {tuple(self.shape)}")


def pack_matrix(weight_format: WeightFormat, blocks: Array) -> Array:
    """Return the bytes of ggml's `blocks`, [matrices, rows, blocks, bytes per block], in the kernel's layout."""
    matrix_count, row_count, block_count, _ = blocks.shape
    shape = MatrixShape(matrix_count, row_count, block_count * weight_format.type.block_size)
    data = allocate_aligned(shape.count_packed_bytes(weight_format))
    panels = data.view(weight_format.block_dtype).reshape(shape.get_packed_shape(weight_format))
    panel_rows = weight_format.panel_rows
    step = max(_PACKING_WEIGHTS // (shape.column_count * panel_rows), 1)

    def pack_part(matrix: int, start: int) -> None:
        rows = blocks[matrix, start * panel_rows : (start + step) * panel_rows]
        weight_format.pack_panels(rows, panels[matrix, start : start + step])

    starts = range(0, panels.shape[1], step)
    with ThreadPoolExecutor() as threads:
        for part in [threads.submit(pack_part, matrix, start) for matrix in range(matrix_count) for start in starts]:
            part.result()
    return data


def allocate_aligned(byte_count: int) -> Array:
    array = np.empty(byte_count + ALIGNMENT, "u1")
    return array[-array.ctypes.data % ALIGNMENT :][:byte_count]
