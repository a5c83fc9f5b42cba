"""Padding and rolling."""

from collections.abc import Sequence

from op_table.context import Op
from op_table.emit import gather
from op_table.ggml.dims import Dim, is_at_most
from op_table.ggml.functions.padding import check_reflection
from op_table.registry import translates
from op_table.value import Value, arange, constant, emit_elementwise, emit_vector, node

type PadWidths = Sequence[tuple[Dim, Dim]]


@translates("PAD")
def pad(op: Op) -> Value:
    """Pad each dimension at both ends, with zeros or by wrapping around."""
    params = op.params
    x = op.get_stored_input(0)
    widths = [(params.lp3, params.rp3), (params.lp2, params.rp2), (params.lp1, params.rp1), (params.lp0, params.rp0)]
    if op.shape != tuple(n + sum(width) for n, width in zip(x.shape, widths, strict=True)):
        raise ValueError(f"the padding {widths[::-1]} does not produce ne = {list(op.node.ne)}")
    if not params.circular:
        return pad_axes(x, widths)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = gather(x, emit_elementwise("FloorMod", arange(op.shape[axis]) - before, x.shape[axis]), axis)
    return x


@translates("PAD_REFLECT_1D")
def pad_reflect_1d(op: Op) -> Value:
    """Pad each row by reflection about its first and last values."""
    check_reflection(op.src(0), op.params.p0, op.params.p1)
    return _emit_pad(op.get_stored_input(0), [(op.params.p0, op.params.p1)], "reflect")


@translates("ROLL")
def roll(op: Op) -> Value:
    """Shift each dimension circularly."""
    params = op.params
    x = op.get_stored_input(0)
    shifts = constant([params.shift3, params.shift2, params.shift1, params.shift0])
    return node("Roll", x, shifts, arange(4), shape=x.shape)


def pad_axes(x: Value, widths: PadWidths, fill: float = 0) -> Value:
    """Pad `x` with `fill`. `widths` has a (before, after) pair for each trailing axis; a negative width crops."""
    nonnegative_widths = [(_clamp_width(before), _clamp_width(after)) for before, after in widths]
    result = _emit_pad(x, nonnegative_widths, "constant", constant(fill, x.dtype))
    for axis, (before, after) in enumerate(widths, -len(widths)):
        size = before + x.shape[axis] + after
        if is_at_most(size, 0):
            raise ValueError(f"the padding ({before}, {after}) crops an entire axis of size {x.shape[axis]}")
        result = result.slice(axis, _clamp_width(before) - before, size)
    return result


def _emit_pad(x: Value, widths: PadWidths, mode: str, *fill: Value) -> Value:
    before, after = zip(*[(0, 0)] * (len(x.shape) - len(widths)), *widths, strict=True)
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return (
        x
        if shape == x.shape
        else node("Pad", x, emit_vector(before), emit_vector(after), *fill, shape=shape, pad_mode=mode)
    )


def _clamp_width(width: Dim) -> Dim:
    return 0 if is_at_most(width, 0) else width
