"""Copies. The result's geometry determines the destination, so a CPY translator only returns its input."""

from op_table import access
from op_table.context import Op
from op_table.emit import concat, full, tile_to
from op_table.ggml.dims import is_at_most
from op_table.ggml.functions.movement import get_updated_view
from op_table.registry import translates
from op_table.value import Value


@translates("CPY", "CONT", "DUP")
def cpy(op: Op) -> Value:
    """Copy the values, in order, to the result's type, shape and memory location."""
    return op.get_stored_input(0)


@translates("SET", "ACC")
def set_view(op: Op) -> Value:
    """Overwrite one view of a tensor (SET), or add to it (ACC)."""
    update = op.input(1)
    view = get_updated_view(op.node, op.src(1))
    if view.size == 0:
        return op.get_stored_input(0)
    if any(is_at_most(n, -1) for n in (*view.strides, view.offset)) or is_at_most(op.node.size + 1, view.end):
        raise ValueError(f"the update at offset = {op.params.offset} extends outside its buffer")
    if op.node.op == "ACC":
        update = update + access.read_view(op.input(0), view).reshape(*view.shape)
    return access.write_view(op.get_stored_input(0), view, op.round_to_storage_type(update))


@translates("FILL")
def fill(op: Op) -> Value:
    """Set every element to one value."""
    return full(op.shape, op.params.value)


@translates("CONCAT")
def translate_concat(op: Op) -> Value:
    """Concatenate two tensors along one dimension."""
    return concat([op.get_stored_input(0), op.get_stored_input(1)], 3 - op.params.dim)


@translates("REPEAT")
def repeat(op: Op) -> Value:
    """Tile a tensor to the result's shape."""
    return tile_to(op.get_stored_input(0), op.shape).broadcast_to(*op.shape)
