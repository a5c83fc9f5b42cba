"""Padding and rolling."""

from op_table.ggml.dims import is_at_most
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, create_node_like, node

__all__ = ["pad", "pad_circular", "pad_ext", "pad_ext_circular", "pad_reflect_1d", "roll"]

declare("PAD", "lp0 rp0 lp1 rp1 lp2 rp2 lp3 rp3 circular")
declare("PAD_REFLECT_1D", "p0 p1")
declare("ROLL", "shift0 shift1 shift2 shift3")


def pad_ext(a: Tensor, *widths: int, circular: bool = False) -> Tensor:
    """Pad `a` with zeros. `widths` has a (before, after) pair per dimension, from 0. A negative width crops."""
    check_argument(len(widths) <= 8, "PAD", f"expected at most 8 widths, not {len(widths)}")
    params = dict(zip((f"{side}p{i}" for i in range(4) for side in "lr"), widths, strict=False))
    ne = [n + sum(widths[2 * i : 2 * i + 2]) for i, n in enumerate(a.ne)]
    return node("PAD", a.type, ne, a, **params, circular=circular)


def pad_ext_circular(a: Tensor, *widths: int) -> Tensor:
    """Pad like `pad_ext`, but wrap each dimension around."""
    return pad_ext(a, *widths, circular=True)


def pad(a: Tensor, p0: int, p1: int = 0, p2: int = 0, p3: int = 0) -> Tensor:
    """Append `p0` to `p3` zeros to dimensions 0 to 3 of `a`."""
    return pad_ext(a, 0, p0, 0, p1, 0, p2, 0, p3)


def pad_circular(a: Tensor, p0: int, p1: int = 0, p2: int = 0, p3: int = 0) -> Tensor:
    return pad_ext_circular(a, 0, p0, 0, p1, 0, p2, 0, p3)


def pad_reflect_1d(a: Tensor, p0: int, p1: int) -> Tensor:
    """Pad each row of `a` by reflection, with `p0` values before it and `p1` after it."""
    check_reflection(a, p0, p1)
    return node("PAD_REFLECT_1D", a.type, (p0 + a.ne[0] + p1, *a.ne[1:]), a, p0=p0, p1=p1)


def check_reflection(a: Tensor, p0: int, p1: int) -> None:
    is_valid = min(p0, p1) >= 0 and not is_at_most(a.ne[0], max(p0, p1))
    check_argument(
        is_valid,
        "PAD_REFLECT_1D",
        f"p0 = {p0} and p1 = {p1} must be nonnegative and less than the row length {a.ne[0]}",
    )


def roll(a: Tensor, shift0: int, shift1: int = 0, shift2: int = 0, shift3: int = 0) -> Tensor:
    return create_node_like("ROLL", a, shift0=shift0, shift1=shift1, shift2=shift2, shift3=shift3)
