"""Normalization."""

from op_table.context import Op
from op_table.emit import absolute, concat, maximum, reduce, sqrt
from op_table.registry import translates
from op_table.value import Value, constant, node

_MIN_NORMAL_F16 = 2.0**-14


@translates("RMS_NORM")
def rms_norm(op: Op) -> Value:
    """Divide each row by its root mean square, in the pattern that plugins fuse with a following MUL."""
    x = op.get_squeezed_input(0)
    if op.target.f16_safe:
        return _emit_f16_safe_rms_norm(x, op.params.eps)
    return x * sqrt(reduce("Mean", x**2) + op.params.eps) ** -1


@translates("NORM")
def norm(op: Op) -> Value:
    """Normalize each row to a mean of 0 and a variance of 1."""
    x = op.get_squeezed_input(0)
    if op.target.f16_safe:
        return _emit_f16_safe_rms_norm(x - reduce("Mean", x), op.params.eps)
    return _emit_mvn(x, op.params.eps)


@translates("L2_NORM")
def l2_norm(op: Op) -> Value:
    """Normalize each row to unit length."""
    x = op.get_squeezed_input(0)
    return x / maximum(sqrt(reduce("Sum", x * x)), op.params.eps)


@translates("GROUP_NORM")
def group_norm(op: Op) -> Value:
    """Normalize each group of channels to a mean of 0 and a variance of 1. The last group may be smaller."""
    x = op.input(0)
    batch, channels, height, width = x.shape
    group_size = (channels + op.params.n_groups - 1) // op.params.n_groups
    remainder_start = channels // group_size * group_size
    parts = []
    n_remaining = channels - remainder_start
    ranges = ((0, remainder_start, group_size), (remainder_start, n_remaining, n_remaining))
    for start, count, channels_per_group in ranges:
        if count != 0:
            groups = x.slice(1, start, count).reshape(batch, -1, channels_per_group * height * width)
            parts.append(_emit_mvn(groups, op.params.eps).reshape(batch, count, height, width))
    return concat(parts, 1)


def _emit_f16_safe_rms_norm(x: Value, eps: float) -> Value:
    """Emit an RMS norm that is safe in f16, by first dividing each row by its maximum magnitude.

    In f16, the square of a value of 256 or more overflows, and `eps` underflows.
    """
    shape = x.shape
    x = x.reshape(1, -1, shape[-1])  # the compiler for NPU 3720 fails on two heads
    max_magnitude = maximum(reduce("Max", absolute(x)), max(eps**0.5, _MIN_NORMAL_F16))
    x = x / max_magnitude
    scaled_sqrt_eps = eps**0.5 / max_magnitude
    return (x / sqrt(reduce("Mean", x * x) + scaled_sqrt_eps * scaled_sqrt_eps)).reshape(*shape)


def _emit_mvn(x: Value, eps: float) -> Value:
    axis = constant([len(x.shape) - 1])
    return node("MVN", x, axis, shape=x.shape, normalize_variance=True, eps=eps, eps_mode="INSIDE_SQRT")
