"""Decides which matmuls use a JIT-compiled kernel, and checks each kernel before its first use."""

import logging
import threading
from functools import cache
from typing import NamedTuple

import numpy as np

from op_table.ggml.blocks import Array, decode_blocks
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import Type
from op_table.kernels.executable import Executable
from op_table.kernels.instruction_sets import MAX_ACTIVATION_CODE, InstructionSet
from op_table.kernels.matrix import Kernel, KernelMatrix, MatrixShape, pack_matrix
from op_table.kernels.program import describe_matmul
from op_table.kernels.weight_formats import CHUNK_COLUMNS, SUPPORTED_TYPES, WeightFormat

log = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 1e-4  # only f32 rounding, since the check's activations quantize exactly
_compilation_lock = threading.Lock()


def select_format(node: Tensor, isa: InstructionSet | None) -> WeightFormat | None:
    """Return the format for `node` if it multiplies by a constant matrix of a supported type, or else None."""
    if not isa or node.op not in ("MUL_MAT", "MUL_MAT_ID") or not (weight := node.src[0]):
        return None
    if weight.type.name not in SUPPORTED_TYPES or weight.owner.role != "weight" or weight.size == 0:
        return None
    is_static = all(isinstance(size, int) for size in (*weight.ne, *weight.nb, weight.view_offs))
    if not is_static or weight.ne[3] != 1 or (node.op == "MUL_MAT" and weight.ne[2] != 1):
        return None
    return WeightFormat(weight.type, isa)


def find_kernel(node: Tensor, isa: InstructionSet | None) -> Kernel | None:
    weight_format = select_format(node, isa)
    return load_kernel(weight_format) if weight_format else None


def load_kernel(weight_format: WeightFormat) -> Kernel | None:
    """Return the kernel, compiling and checking it on first use. If that fails, log the cause and return None."""
    with _compilation_lock:
        return _compile_kernel(weight_format)


class WeightUses(NamedTuple):
    """A weight can be in both, as an embedding table that is also the output matrix is."""

    constants: list[Tensor]  # the leaves that standard operations read
    formats: dict[Tensor, WeightFormat]  # the weights that kernels read


def classify_weights(graph: Graph, isa: InstructionSet | None) -> WeightUses:
    formats = {}
    standard_operands: set[Tensor | None] = {*graph.outputs}
    for node in graph.nodes:
        if (weight_format := select_format(node, isa)) and node.src[0]:
            formats[node.src[0]] = weight_format
        standard_operands.update(node.src[bool(weight_format) :])
    weights = (leaf for leaf in graph.leaves if leaf.role == "weight")
    return WeightUses([leaf for leaf in weights if leaf in standard_operands or leaf not in formats], formats)


def check_kernel(kernel: Kernel) -> None:
    """Raise ArithmeticError if the kernel's results differ from those of the dequantized weights, in any tile size."""
    weight_format = kernel.format
    random = np.random.default_rng(0)
    shape = MatrixShape(1, 3 * weight_format.panel_rows + 5, 512)
    blocks = create_random_blocks(weight_format.type, shape, random)
    weights = decode_blocks(weight_format.type, blocks)[0].astype("f8")
    matrix = KernelMatrix(kernel, shape, pack_matrix(weight_format, blocks))
    executable = Executable(describe_matmul(shape.row_count, shape.column_count), [matrix])
    for token_count in range(1, weight_format.isa.tile_token_count + 1):
        inputs = create_exact_activations(token_count, shape.column_count, random)
        actual = np.full((token_count, shape.row_count), np.nan, "f4")
        executable.run_tokens([inputs, actual])
        # einsum, since a BLAS call would start a thread pool that then competes with the model's.
        expected, bound = (np.einsum("tc,rc->tr", f(inputs), f(weights)) for f in (np.positive, np.abs))
        if not (abs(actual - expected) <= _MAX_RELATIVE_ERROR * bound).all():
            raise ArithmeticError(f"its results for {token_count} tokens differ from those of the dequantized weights")


def create_random_blocks(type_: Type, shape: MatrixShape, random: np.random.Generator) -> Array:
    """Return [matrices, rows, blocks, bytes per block] of random bytes, whose values have moderate magnitudes."""
    count = shape.matrix_count * shape.row_count * shape.column_count // type_.block_size
    blocks = np.empty((0, type_.block_bytes), "u1")
    while len(blocks) < count:
        candidates = random.integers(0, 256, (2 * count, type_.block_bytes), "u1")
        with np.errstate(all="ignore"):
            magnitudes = abs(decode_blocks(type_, candidates[:, None])).max(1)
        blocks = np.concatenate([blocks, candidates[(magnitudes > 0.1) & (magnitudes < 100)]])
    return blocks[:count].reshape(shape.matrix_count, shape.row_count, -1, type_.block_bytes)


def create_exact_activations(token_count: int, column_count: int, random: np.random.Generator) -> Array:
    """Return random activations that quantization does not change."""
    shape = token_count, column_count // CHUNK_COLUMNS
    codes = random.integers(-MAX_ACTIVATION_CODE, MAX_ACTIVATION_CODE + 1, (*shape, CHUNK_COLUMNS))
    codes[..., 0] = MAX_ACTIVATION_CODE
    return (codes * 2.0 ** random.integers(-8, -5, (*shape, 1))).astype("f4").reshape(token_count, column_count)


@cache
def _compile_kernel(weight_format: WeightFormat) -> Kernel | None:
    try:
        check_kernel(kernel := Kernel(weight_format))
    except (OSError, RuntimeError, ArithmeticError) as error:  # LLVM reports its errors as RuntimeError
        log.warning("the kernel %s is unavailable, so standard ops are used: %s", weight_format.name, error)
        return None
    return kernel
