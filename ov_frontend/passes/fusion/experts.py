"""Lowers the nodes around a mixture of experts: its router, its biases and its weighted sum."""

from op_table.ggml.dims import Dim, to_int
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import F32, I32
from op_table.kernels.row_functions import SCALAR_SUFFIX
from ov_frontend.passes.fusion.rows import LoweredStep, Lowering, Rows, UnsupportedLayoutError, find_id_rows, find_rows

_MAX_ROUTER_ELEMENTS = 1 << 18  # one thread multiplies a token by the router


def _lower_router_matmul(node: Tensor, token_count: Dim, matrix: Tensor, x: Tensor) -> list[LoweredStep]:
    """A small, unquantized matrix with few rows."""
    if not matrix.is_leaf or matrix.role != "weight" or matrix.type.block_size != 1 or matrix.ne[2:] != (1, 1):
        raise UnsupportedLayoutError
    column_count, row_count = map(to_int, matrix.ne[:2])
    if 8 * row_count > column_count or row_count * column_count > _MAX_ROUTER_ELEMENTS:
        raise UnsupportedLayoutError
    output = find_rows(node, token_count)
    weights = Rows(matrix, 0, output.row_count, 0, row_count * column_count)
    return [LoweredStep("DOT", (output, weights, find_rows(x, token_count)), (column_count,))]


def _lower_row_reduction(node: Tensor, token_count: Dim, x: Tensor, *other_sources: Tensor) -> list[LoweredStep]:
    if other_sources or (node.op == "SOFT_MAX" and node.params.scale != 1):
        raise UnsupportedLayoutError
    output = find_rows(node, token_count, element_type=I32 if node.op == "TOP_K" else F32)
    rows = find_rows(x, token_count)
    return [LoweredStep(node.op, (output, rows), (rows.length,))]


def _lower_gather(node: Tensor, token_count: Dim, table: Tensor, ids: Tensor) -> list[LoweredStep]:
    """A GET_ROWS from a table for each token."""
    output = find_rows(node, token_count)
    rows = find_rows(table, token_count)
    if table.ne[2:] != (token_count, 1) or (rows.row_count > 1 and rows.row_stride != rows.length):
        raise UnsupportedLayoutError
    operands = output, rows._replace(row_stride=0), find_id_rows(ids, token_count)
    return [LoweredStep("GATHER", operands, (rows.row_count,))]


def _lower_expert_biases(node: Tensor, token_count: Dim, x: Tensor, biases: Tensor, ids: Tensor) -> list[LoweredStep]:
    if not biases.is_leaf or biases.role != "weight" or biases.type.block_size != 1:
        raise UnsupportedLayoutError
    output = find_rows(node, token_count)
    table = Rows(biases, 0, output.row_count, 0, to_int(biases.size))
    return [
        LoweredStep("GATHER", (output, table, find_id_rows(ids, token_count)), (to_int(biases.ne[1]),)),
        LoweredStep("ADD", (output, output, find_rows(x, token_count))),
    ]


def _lower_weighted_sum(node: Tensor, token_count: Dim, x: Tensor, factors: Tensor) -> list[LoweredStep]:
    """An OUT_PROD with one row for each token, which sums the outputs of its experts."""
    output = find_rows(node, token_count)
    if node.ne[1] != 1 or output.row_count != 1:
        raise UnsupportedLayoutError
    inputs = find_rows(x, token_count), find_rows(factors, token_count, (*x.shape[:3], 1))
    first_rows = (rows._replace(row_count=1) for rows in inputs)
    other_rows = (rows._replace(offset=rows.offset + rows.row_stride, row_count=rows.row_count - 1) for rows in inputs)
    accumulator = output._replace(row_count=inputs[0].row_count - 1, row_stride=0)
    steps = [
        LoweredStep("MUL" + SCALAR_SUFFIX, (output, *first_rows)),
        LoweredStep("MUL_ADD" + SCALAR_SUFFIX, (accumulator, *other_rows)),
    ]
    return steps if accumulator.row_count else steps[:1]


EXPERT_LOWERINGS: dict[str, Lowering] = {
    "MUL_MAT": _lower_router_matmul,
    **dict.fromkeys(("SOFT_MAX", "SUM_ROWS", "TOP_K"), _lower_row_reduction),
    "GET_ROWS": _lower_gather,
    "ADD_ID": _lower_expert_biases,
    "OUT_PROD": _lower_weighted_sum,
}
