"""Expresses one node as steps over the rows of each token. The symbolic factor of its size is the token count."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from op_table.ggml import RopeMode
from op_table.ggml.dims import Dim, Expr, to_int
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import I32
from op_table.kernels.program import ATTENTION, MATMUL, SCANS, AttentionShape, ScanShape
from op_table.kernels.row_functions import ROW_FUNCTIONS, SCALAR_SUFFIX
from ov_frontend.passes.fusion.experts import EXPERT_LOWERINGS
from ov_frontend.passes.fusion.rope_tables import RopeTables
from ov_frontend.passes.fusion.rows import LoweredStep, Lowering, Rows, UnsupportedLayoutError, find_id_rows, find_rows


class LoweredNode(NamedTuple):
    token_count: Dim
    steps: list[LoweredStep]


def lower_node(node: Tensor, has_kernel: Callable[[Tensor], object], rope_tables: RopeTables) -> LoweredNode | None:
    """Return None if the kernels cannot compute `node`, or cannot address its operands."""
    lower_steps = _lower_matmul if has_kernel(node) else _LOWERINGS.get(node.op)
    if not lower_steps or not isinstance(size := node.size, Expr) or len(size.terms) > 1:
        return None
    token_count = size // size.terms[0][1]
    sources = [*filter(None, node.src)]
    if node.op == "ROPE":
        if (node.params.mode, node.params.n_offs) != (RopeMode.NEOX, 0):
            return None
        sources[1:] = [rope_tables.get_table(node)]
    try:
        return LoweredNode(token_count, lower_steps(node, token_count, *sources))
    except UnsupportedLayoutError:
        return None


def _lower_row_function(node: Tensor, token_count: Dim, *sources: Tensor) -> list[LoweredStep]:
    function = ROW_FUNCTIONS[node.op]
    output = find_rows(node, token_count)
    if len(sources) < function.input_count:  # a GLU of the halves of its rows
        first = find_rows(sources[0], token_count)._replace(length=output.length)
        second = first._replace(offset=first.offset + output.length)
        inputs = [second, first] if node.params.swapped else [first, second]
    else:
        inputs = [find_rows(source, token_count, node.shape) for source in sources]
    if inputs[0].length != output.length:
        raise UnsupportedLayoutError
    name = node.op + SCALAR_SUFFIX * (inputs[-1].length != output.length)
    parameters = tuple(getattr(node.params, name) for name in function.parameter_names)
    return [LoweredStep(name, (output, *inputs), parameters)]


def _lower_matmul(node: Tensor, token_count: Dim, matrix: Tensor, x: Tensor, *ids: Tensor) -> list[LoweredStep]:
    operands = [find_rows(node, token_count), find_rows(x, token_count, (*node.shape[:3], x.ne[0]))]
    operands += (find_id_rows(expert_ids, token_count) for expert_ids in ids)
    return [LoweredStep(MATMUL, tuple(operands), matrix=matrix)]


def _lower_attention(node: Tensor, token_count: Dim, *sources: Tensor) -> list[LoweredStep]:
    *heads, cache_rows, sinks = sources
    output, queries, keys, values = (find_rows(tensor, token_count) for tensor in (node, *heads))
    cache_row = find_rows(cache_rows, token_count, element_type=I32)
    operands = output, queries, keys, values, cache_row, find_rows(sinks, token_count, (*node.shape[:3], 1))
    shape = AttentionShape(queries.row_count, keys.row_count, keys.length, values.length)
    parameters = node.params.layer, node.params.window, node.params.scale
    return [LoweredStep(ATTENTION, operands, parameters, shape=shape)]


def _lower_scan(node: Tensor, token_count: Dim, *sources: Tensor) -> list[LoweredStep]:
    widths = {x: x.size if x.role == "weight" else x.size // token_count for x in (node, *sources)}
    operands = tuple(Rows(x, 0, 1, 0, to_int(width)) for x, width in widths.items())
    state_index, *sizes = vars(node.params).values()
    return [LoweredStep(node.op, operands, (state_index,), shape=ScanShape(*sizes))]


def _lower_rotation(node: Tensor, token_count: Dim, x: Tensor, table: Tensor) -> list[LoweredStep]:
    half = to_int(table.ne[0]) // 2
    operands = (find_rows(tensor, token_count, (*node.shape[:3], tensor.ne[0])) for tensor in (node, x, table))
    (low, high, rest), (x_low, x_high, x_rest), (cosines, sines, _) = (
        [
            rows._replace(offset=rows.offset + start, length=end - start)
            for start, end in pairwise((0, half, 2 * half, rows.length))
        ]
        for rows in operands
    )
    steps = [
        LoweredStep("MUL", (low, x_low, cosines)),
        LoweredStep("MUL_SUB", (low, x_high, sines)),
        LoweredStep("MUL", (high, x_high, cosines)),
        LoweredStep("MUL_ADD", (high, x_low, sines)),
    ]
    return steps + [LoweredStep("CONT", (rest, x_rest))] * bool(rest.length)


_LOWERINGS: dict[str, Lowering] = {ATTENTION: _lower_attention, "ROPE": _lower_rotation, **EXPERT_LOWERINGS}
_LOWERINGS |= dict.fromkeys(ROW_FUNCTIONS, _lower_row_function)
_LOWERINGS |= dict.fromkeys(SCANS, _lower_scan)
