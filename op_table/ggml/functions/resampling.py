"""Pooling and interpolation."""

from op_table.ggml.dims import Dim
from op_table.ggml.functions.enums import encode_enum
from op_table.ggml.functions.sliding_window import create_sliding_window
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, node
from op_table.ggml.types import F32

__all__ = ["interpolate", "pool_1d", "pool_2d", "upscale"]

POOL_MODES = ("max", "avg")
SCALE_MODES = ("nearest", "bilinear", "bicubic")
ALIGN_CORNERS = 1 << 8
ANTIALIAS = 1 << 9

declare("POOL_1D", "kind k0 s0 p0")
declare("POOL_2D", "kind k0 k1 s0 s1 p0 p1")
declare("UPSCALE", "mode")


def pool_1d(a: Tensor, mode: str, k0: int, s0: int, p0: int) -> Tensor:
    """Pool windows of `k0` values with `mode` "max" or "avg". The average excludes padding."""
    ne = (create_sliding_window("POOL_1D", a.ne[0], k0, s0, p0).count, *a.ne[1:])
    return node("POOL_1D", F32, ne, a, kind=encode_enum("POOL_1D", mode, POOL_MODES), k0=k0, s0=s0, p0=p0)


def pool_2d(a: Tensor, mode: str, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int) -> Tensor:
    """Pool windows of `k0` by `k1` values with `mode` "max" or "avg". The average includes padding, as zeros."""
    ne = (
        create_sliding_window("POOL_2D", a.ne[0], k0, s0, p0).count,
        create_sliding_window("POOL_2D", a.ne[1], k1, s1, p1).count,
        *a.ne[2:],
    )
    params = {"k0": k0, "k1": k1, "s0": s0, "s1": s1, "p0": p0, "p1": p1}
    return node("POOL_2D", F32, ne, a, kind=encode_enum("POOL_2D", mode, POOL_MODES), **params)


def interpolate(
    a: Tensor, *ne: Dim, mode: str = "nearest", align_corners: bool = False, antialias: bool = False
) -> Tensor:
    """Resize `a` to `ne`. `mode` is "nearest", "bilinear" or "bicubic", and applies to dimensions 0 and 1."""
    check_argument(mode == "bilinear" or not antialias, "UPSCALE", f"antialias requires mode 'bilinear', not {mode!r}")
    mode_flags = encode_enum("UPSCALE", mode, SCALE_MODES) | ALIGN_CORNERS * align_corners | ANTIALIAS * antialias
    return node("UPSCALE", a.type, (*ne, *a.ne[len(ne) :]), a, mode=mode_flags)


def upscale(a: Tensor, factor: int, mode: str = "nearest") -> Tensor:
    return interpolate(a, a.ne[0] * factor, a.ne[1] * factor, mode=mode)
