"""Concatenates the matrices that multiply one input, so that it is quantized once and the threads synchronize once."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from op_table import ggml
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Bytes, Tensor

# Above this size, splitting the merged result costs more during prefill than the eliminated call saves.
_MAX_MATRIX_ELEMENTS = 2_000_000
_MATMUL_OPS: dict[str, Callable[..., Tensor]] = {"MUL_MAT": ggml.mul_mat, "MUL_MAT_ID": ggml.mul_mat_id}


def merge_matrices(graph: Graph, max_elements: float = _MAX_MATRIX_ELEMENTS) -> Graph:
    """`max_elements` is the size limit of a matrix, or of each expert in it."""
    graph = graph.copy()
    use_counts = Counter(source for node in graph.nodes for source in node.src)
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.op in _MATMUL_OPS:
            matrix, *operands = filter(None, node.src)
            if matrix.role == "weight" and use_counts[matrix] == 1 and _count_elements(matrix) <= max_elements:
                groups[node.op, tuple(operands), matrix.type, matrix.ne[2:]].append((node, matrix))

    inserted_before: dict[Tensor, list[Tensor]] = {}
    for (op, shared_operands, matrix_type, batch_ne), group in groups.items():
        if len(group) == 1:
            continue
        matmuls, matrices = zip(*group, strict=True)
        row_counts = [matrix.ne[1] for matrix in matrices]
        merged_matrix = ggml.new_tensor(
            matrix_type,
            [shared_operands[0].ne[0], sum(row_counts), *batch_ne],
            "+".join(matrix.name for matrix in matrices),
            role="weight",
            data=partial(_concatenate_rows, matrices),
        )
        merged_matrix.origins = tuple(matrix.origins[0] for matrix in matrices)
        merged_matmul = _MATMUL_OPS[op](merged_matrix, *shared_operands)
        merged_matmul.origins = tuple(matmul.origins[0] for matmul in matmuls)
        inserted_before[matmuls[0]] = [merged_matmul]
        for matmul, view in zip(matmuls, ggml.split(merged_matmul, *row_counts), strict=True):
            matmul.op = "CONT"
            matmul.src = (view,)
            inserted_before.setdefault(matmul, []).append(view)
    return Graph([tensor for node in graph.nodes for tensor in (*inserted_before.get(node, ()), node)], graph.outputs)


def _count_elements(matrix: Tensor) -> int:
    return ggml.to_int(matrix.ne[0] * matrix.ne[1])


def _concatenate_rows(matrices: tuple[Tensor, ...]) -> Bytes:
    batch_size = ggml.to_int(matrices[0].ne[2] * matrices[0].ne[3])
    return np.concatenate([matrix.read_bytes().reshape(batch_size, -1) for matrix in matrices], 1).reshape(-1)
