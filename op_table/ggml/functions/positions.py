"""Ops whose values depend on element indices: ranges, sinusoids, diagonals and triangles."""

import math

import numpy as np

from op_table.ggml.functions.enums import encode_enum
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, create_node_like, node
from op_table.ggml.types import F32

__all__ = ["arange", "diag", "timestep_embedding", "tri"]

TRIANGLE_MODES = ("upper_diag", "upper", "lower_diag", "lower")

declare("ARANGE", "start:f stop:f step:f")
declare("TIMESTEP_EMBEDDING", "dim max_period")
declare("TRI", "mode")


def arange(start: float, stop: float, step: float = 1) -> Tensor:
    return node("ARANGE", F32, [compute_range_length(start, stop, step)], start=start, stop=stop, step=step)


def compute_range_length(start: float, stop: float, step: float) -> int:
    """Return the number of elements in the range, computed in f32 as ggml does."""
    with np.errstate(all="ignore"):
        steps = float((np.float32(stop) - np.float32(start)) / np.float32(step))
    check_argument(
        step > 0 and 0 < steps < 2**31,
        "ARANGE",
        f"start = {start}, stop = {stop} and step = {step} are not a valid ascending range",
    )
    return math.ceil(steps)


def timestep_embedding(timesteps: Tensor, dim: int, max_period: int) -> Tensor:
    """Return a row of `dim` sinusoids for each of `timesteps`."""
    check_argument(timesteps.ne[1:] == (1, 1, 1), "TIMESTEP_EMBEDDING", f"{timesteps!r} is not a vector")
    return node("TIMESTEP_EMBEDDING", F32, (dim, timesteps.ne[0]), timesteps, dim=dim, max_period=max_period)


def diag(a: Tensor) -> Tensor:
    check_argument(a.ne[1] == 1, "DIAG", f"ne[1] of {a!r} must be 1")
    return node("DIAG", a.type, (a.ne[0], a.ne[0], *a.ne[2:]), a)


def tri(a: Tensor, mode: str) -> Tensor:
    """Keep the "upper" or "lower" triangle of `a`. The modes "upper_diag" and "lower_diag" include the diagonal."""
    check_argument(a.ne[0] == a.ne[1], "TRI", f"{a!r} is not square")
    return create_node_like("TRI", a, mode=encode_enum("TRI", mode, TRIANGLE_MODES))
