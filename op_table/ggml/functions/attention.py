"""Attention and rotary position embedding."""

from collections.abc import Sequence
from enum import IntEnum

from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, create_node_like, node
from op_table.ggml.types import F32

__all__ = ["RopeMode", "flash_attn_ext", "rope", "soft_max"]

declare("SOFT_MAX", "scale:f max_bias:f")
declare("FLASH_ATTN_EXT", "scale:f max_bias:f logit_softcap:f")
declare(
    "ROPE ROPE_BACK",
    """_ n_dims mode unrounded n_ctx_orig freq_base:f freq_scale:f ext_factor:f attn_factor:f beta_fast:f beta_slow:f
    section0 section1 section2 section3 n_offs""",
)


class RopeMode(IntEnum):
    NORMAL = 0  # rotates adjacent pairs
    NEOX = 2  # pairs element i with element i + n_dims / 2, as do all modes below
    MROPE = 8  # each section takes its angle from one of four positions
    VISION = 24  # like MROPE, but each section restarts at the highest frequency
    IMROPE = 40  # like MROPE, but with interleaved sections


def rope(
    a: Tensor,
    positions: Tensor,
    freq_factors: Tensor | None = None,
    *,
    n_dims: int,
    mode: int = RopeMode.NORMAL,
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 32,
    beta_slow: float = 1,
    sections: Sequence[int] = (),
    n_offs: int = 0,
) -> Tensor:
    """Apply ggml's `rope`, `rope_ext` or `rope_multi`. `a` is [head size, heads, tokens, batch]."""
    n_positions = a.ne[2] * (4 if mode & RopeMode.MROPE else 1)
    check_argument(
        positions.ne == (n_positions, 1, 1, 1), "ROPE", f"{a!r} requires {n_positions} positions, not {positions!r}"
    )
    return create_node_like(
        "ROPE", a, positions, freq_factors, n_dims=n_dims, mode=mode, n_ctx_orig=n_ctx_orig, freq_base=freq_base,
        freq_scale=freq_scale, ext_factor=ext_factor, attn_factor=attn_factor, beta_fast=beta_fast, beta_slow=beta_slow,
        n_offs=n_offs, **{f"section{i}": size for i, size in enumerate(sections)},
    )  # fmt: skip


def soft_max(
    a: Tensor, mask: Tensor | None = None, scale: float = 1, max_bias: float = 0, sinks: Tensor | None = None
) -> Tensor:
    """Apply ggml's `soft_max` or `soft_max_ext`."""
    return create_node_like("SOFT_MAX", a, mask, sinks, scale=scale, max_bias=max_bias)


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    max_bias: float = 0,
    logit_softcap: float = 0,
    sinks: Tensor | None = None,
    kv_rows: Tensor | None = None,
) -> Tensor:
    """Compute attention. Operands are [head size, tokens, heads, batch]; the result swaps tokens and heads."""
    is_valid = (
        q.ne[0] == k.ne[0]
        and k.ne[1] == v.ne[1]
        and can_tile_shape(k.ne[2:], q.ne[2:])
        and can_tile_shape(v.ne[2:], q.ne[2:])
    )
    check_argument(is_valid, "FLASH_ATTN_EXT", f"q ({q!r}), k ({k!r}) and v ({v!r}) have incompatible shapes")
    ne = (v.ne[0], q.ne[2], q.ne[1], q.ne[3])
    src = (q, k, v, mask, sinks, kv_rows)
    return node("FLASH_ATTN_EXT", F32, ne, *src, scale=scale, max_bias=max_bias, logit_softcap=logit_softcap)
