"""Gathering and scattering rows by index."""

from op_table.context import Op
from op_table.emit import gather, scatter, tile_to
from op_table.numerics import to_compute_type
from op_table.registry import translates
from op_table.value import Value, arange


@translates("GET_ROWS")
def get_rows(op: Op) -> Value:
    """Gather rows by index. Only the selected rows of a quantized matrix are decompressed."""
    indices = op.input(1)[0]
    if op.src(0).ne[2:] != (1, 1):
        # A Gather with batch axes would be simpler, but crashes the CPU plugin when it selects a single value.
        table = op.get_stored_input(0)
        return gather(table.reshape(-1, table.shape[3]), _flatten_row_indices(indices, table), 0)
    # With the indices in their original shape, the result usually needs no Reshape.
    indices = indices.reshape_source or indices
    if packed := op.get_packed_weight(0):
        return packed.gather_rows(indices) if op.target.fuses_gather else packed.gather_packed_rows(indices)
    # The CPU plugin keeps a 16-bit weight compressed only if the Convert directly follows the Constant.
    table = op.input(0) if op.src(0).owner.role == "weight" and op.target.fuses_gather else op.get_stored_input(0)
    return to_compute_type(gather(table[0, 0], indices, 0))


@translates("SET_ROWS")
def set_rows(op: Op) -> Value:
    """Write rows into a tensor by index, as one ScatterUpdate."""
    update = op.round_to_storage_type(op.get_stored_input(0))
    indices = op.input(1)[0].astype("i32")
    target = op.get_stored_input(2)
    width = target.shape[3]
    if update.size == 0:
        return target
    if indices.shape[:2] == (1, 1):
        return scatter(target, indices.reshape(-1), update, 2)
    flat_indices = _flatten_row_indices(indices, target)
    return scatter(target.reshape(-1, width), flat_indices.reshape(-1), update.reshape(-1, width), 0)


def _flatten_row_indices(indices: Value, matrices: Value) -> Value:
    """Convert row indices within each matrix to row indices in the concatenation of all `matrices`."""
    batch, n_heads, n_rows, _ = matrices.shape
    first_rows = (arange(batch * n_heads) * n_rows).reshape(batch, n_heads, 1)
    return tile_to(indices.astype("i32"), (batch, n_heads, indices.shape[2])) + first_rows
