"""Mixture-of-experts ops. Each token has several slots, and each slot holds an expert id, or -1 if it is unused."""

from functools import partial
from typing import NamedTuple

from op_table.context import Op
from op_table.emit import clip, gather, matmul, scatter, tile_to, where
from op_table.ggml.dims import Dim, is_at_most, to_int
from op_table.ggml.functions.sorting import SortOrder
from op_table.ggml.tensor import can_tile_shape
from op_table.kernels.translation import emit_kernel_matmul
from op_table.numerics import to_compute_type
from op_table.ops.grouped_matmul import count_values_up_to, emit_tiled_matmul, grouped_matmul
from op_table.ops.sorting import sort_row_indices
from op_table.registry import translates
from op_table.value import Value, arange


class _ExpertPermutation(NamedTuple):
    """A permutation that sorts the slots of all tokens by expert id."""

    sorted_indices: Value  # the slots, sorted by expert id
    inverse_indices: Value  # the index of each slot in `sorted_indices`
    ends: Value  # the end of each expert's range in `sorted_indices`


@translates("MUL_MAT_ID")
def mul_mat_id(op: Op) -> Value:
    """Multiply each slot's row by its expert's matrix, as a GroupedMatMul. Quantized experts stay packed."""
    ids = op.input(2)[0, 0]
    _, n_experts, _, width = op.src(0).shape
    if op.src(1).ne[::2] != (width, ids.shape[0]) or not can_tile_shape(op.src(1).ne[1:2], ids.shape[1:]):
        raise ValueError(f"{op.src(2)!r} cannot route {op.src(1)!r} to {op.src(0)!r}")
    if op.has_kernel:
        return emit_kernel_matmul(op, op.input(1)[0], ids)
    x = tile_to(op.input(1)[0], (*ids.shape, width))
    if not op.target.supports_grouped_matmul and is_at_most(ids.size, n_experts):  # too few slots to need sorting
        matrices = _gather_expert_matrices(op, clip(ids, 0, to_int(n_experts) - 1))
        return where(ids[..., None] < 0, 0, matmul(x[:, :, None], matrices, transpose_b=True)[:, :, 0])
    key = ("expert_permutation", op.get_input_key(2), n_experts)
    sorted_indices, inverse_indices, ends = op.emit_shared_value(key, lambda: _sort_slots_by_expert(ids, n_experts))
    slots_per_row = ids.shape[1] // x.shape[1]
    x = gather(x.reshape(-1, width), sorted_indices if slots_per_row == 1 else sorted_indices // slots_per_row, 0)
    if not op.target.supports_grouped_matmul:  # the NPU's compiler has no kernel for GroupedMatMul
        result = emit_tiled_matmul(x, partial(_gather_expert_matrices, op), ends)
    elif packed := op.get_packed_weight(0):
        result = packed.emit_matmul(x, lambda x, w: grouped_matmul(x, w.reshape(n_experts, -1, w.shape[-1]), ends))
    else:
        result = grouped_matmul(x, op.input(0)[0], ends)
    return _gather_slot_rows(result, inverse_indices, ids)


@translates("ADD_ID")
def add_id(op: Op) -> Value:
    """Add to each slot's row the bias of its expert."""
    ids = op.input(2)[0, 0]
    return op.get_squeezed_input(0) + _gather_slot_rows(op.input(1)[0, 0], ids, ids)


def _gather_expert_matrices(op: Op, expert_ids: Value) -> Value:
    if (packed := op.get_packed_weight(0)) and len(packed.shape) == 3:
        return packed.gather_packed_rows(expert_ids)
    return to_compute_type(gather(op.get_stored_input(0)[0], expert_ids, 0))


def _sort_slots_by_expert(ids: Value, n_experts: Dim) -> _ExpertPermutation:
    # The plugin does not check that every row has an expert, so an unused slot is assigned to expert 0.
    expert_ids = clip(ids, 0, to_int(n_experts) - 1).reshape(-1)
    sorted_indices = sort_row_indices(expert_ids, expert_ids.size, SortOrder.ASC)
    inverse_indices = scatter(sorted_indices, sorted_indices, arange(expert_ids.size), 0)
    return _ExpertPermutation(
        sorted_indices, inverse_indices.reshape(*ids.shape), count_values_up_to(expert_ids, n_experts)
    )


def _gather_slot_rows(table: Value, rows: Value, ids: Value) -> Value:
    """Gather `rows` of `table`, with zeros for unused slots.

    Gather is specified to return zeros for an out-of-range index, which saves a Select over the result.
    """
    return gather(table, where(ids < 0, table.shape[0], rows), 0)
