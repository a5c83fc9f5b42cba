"""Rotary position embeddings (RoPE), configured from a model's metadata."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.builder import Builder

_LONG_FACTORS = "rope_factors_long.weight"
_SHORT_FACTORS = "rope_factors_short.weight"


@dataclass(frozen=True)
class Rope:
    """A callable that rotates heads, [head size, heads, tokens, sequences], by their positions."""

    builder: Builder
    mode: RopeMode
    freq_base: float
    scaling_factor: float  # the extended context length divided by the original one
    is_yarn: bool
    attn_factor: float
    n_dims: int  # rotated dimensions per head; 0 is all
    use_freq_factors: bool = True
    beta_fast: float = 32
    beta_slow: float = 1

    def to_local(self, keep_scaling: bool = False) -> Self:
        """Return the RoPE of sliding-window layers: a separate base, and no context scaling unless `keep_scaling`."""
        hparams = self.builder.hparams
        freq_base = hparams.get_float("rope.freq_base_swa", self.freq_base if keep_scaling else 10000, positive=True)
        n_dims = hparams.get_size("rope.dimension_count_swa", self.n_dims, minimum=0)
        local_rope = replace(self, freq_base=freq_base, n_dims=n_dims)
        return local_rope if keep_scaling else replace(local_rope, scaling_factor=1, use_freq_factors=False)

    def __call__(self, x: Tensor) -> Tensor:
        head_size, n_heads, n_tokens, n_seqs = x.ne
        n_dims = self.n_dims or ggml.to_int(head_size)
        if n_dims % 2 or n_dims > ggml.to_int(head_size):
            raise FormatError(
                f"{self.builder.hparams.file.path}: rope.dimension_count is {n_dims}; "
                f"it must be even and at most the head size, {head_size}"
            )
        rotated = ggml.rope(
            ggml.reshape(x, head_size, n_heads, n_tokens * n_seqs),
            self.builder.position_ids,
            self._get_freq_factors(n_dims // 2),
            n_dims=n_dims,
            mode=RopeMode.NEOX if self.mode & RopeMode.MROPE else self.mode,
            n_ctx_orig=read_original_context(self.builder),
            freq_base=self.freq_base,
            freq_scale=1 / self.scaling_factor,
            ext_factor=self.is_yarn,
            attn_factor=self.attn_factor,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
        )
        return ggml.reshape(rotated, *x.ne)

    @cached_property
    def _freq_factor_cache(self) -> dict[int, Tensor | None]:
        """The factors by pair count. Layers share their angles only if they use the same factor tensor."""
        return {}

    def _get_freq_factors(self, n_pairs: int) -> Tensor | None:
        """Return the divisor of each pair's frequency, or None if there is none."""
        if n_pairs not in self._freq_factor_cache:
            stored = _read_freq_factors(self.builder, n_pairs) if self.use_freq_factors else None
            mrope = _compute_mrope_factors(self.builder, self.mode, n_pairs) if self.mode & RopeMode.MROPE else None
            self._freq_factor_cache[n_pairs] = stored * mrope if stored and mrope else stored or mrope
        return self._freq_factor_cache[n_pairs]


def rope(builder: Builder, mode: RopeMode, log_multiplier: float = 0) -> Rope:
    """Return the model's RoPE. `log_multiplier` is the part of YaRN's magnitude scale that the model applies itself."""
    hparams = builder.hparams
    scaling_type = hparams.get_choice("rope.scaling.type", "linear", "yarn", "longrope", "none")
    scaling_factor: float = 1
    if scaling_type != "none":
        scaling_factor = hparams.get_float("rope.scaling.factor", hparams.get_float("rope.scale_linear", 0)) or 1
    attn_factor = hparams.get_float("rope.scaling.attn_factor", 1)
    is_yarn = scaling_type == "yarn"
    if is_yarn:
        # ggml always multiplies by this, although a `scaling_factor` below 1 must not change the magnitude.
        ggml_mscale = compute_yarn_mscale(scaling_factor)
        if ggml_mscale <= 0:
            raise FormatError(f"{hparams.file.path}: rope.scaling.factor = {scaling_factor:g} is too small for YaRN")
        clamped_factor = max(scaling_factor, 1)
        mscale = compute_yarn_mscale(clamped_factor) / compute_yarn_mscale(clamped_factor, log_multiplier)
        attn_factor *= mscale / ggml_mscale
    freq_base = hparams.get_float("rope.freq_base", 10000, positive=True)
    n_dims = hparams.get_size("rope.dimension_count", 0, minimum=0)
    return Rope(builder, mode, freq_base, scaling_factor, is_yarn, attn_factor, n_dims)


def compute_yarn_mscale(scaling_factor: float, log_multiplier: float = 1) -> float:
    """Return the factor by which YaRN scales the magnitude of rotated vectors."""
    return 1 + 0.1 * log_multiplier * math.log(scaling_factor)


def read_original_context(builder: Builder) -> int:
    """Return the training context length before RoPE scaling."""
    hparams = builder.hparams
    return hparams.get_size("rope.scaling.original_context_length", 0, minimum=0) or hparams.get_size("context_length")


def detect_rope_mode(builder: Builder, default: RopeMode) -> RopeMode:
    """Return MROPE if the file has RoPE sections, as a family's multimodal models do, and otherwise `default`."""
    has_sections = "rope.dimension_sections" in builder.hparams and all(_read_section_sizes(builder)[:2])
    return RopeMode.MROPE if has_sections else default


def _read_freq_factors(builder: Builder, n_pairs: int) -> Tensor | None:
    """Return the file's frequency factors. For LongRoPE, `builder.context` selects the long or the short ones."""
    long_factors = builder.weights.get_optional(_LONG_FACTORS, n_pairs)
    short_factors = builder.weights.get_optional(_SHORT_FACTORS, n_pairs)
    if (long_factors or short_factors) and builder.context > read_original_context(builder):
        builder.cache_variant.add(_LONG_FACTORS)
        return long_factors
    return builder.weights.get_optional("rope_freqs.weight", n_pairs) or short_factors


def _compute_mrope_factors(builder: Builder, mode: RopeMode, n_pairs: int) -> Tensor | None:
    """Return frequency factors that are infinite for the pairs in the fourth section, or None if there are none.

    A text token has its position in the first three sections and 0 in the fourth, so those pairs are unrotated.
    """
    builder.hparams.get_choice("rope.section_order", "tyxz")
    sizes = _read_section_sizes(builder)
    if not any(sizes):
        return None
    indices = [pair % sum(sizes) for pair in range(n_pairs)]
    is_unrotated = [i >= (3 * sizes[i % 3] if mode == RopeMode.IMROPE else sum(sizes[:3])) for i in indices]
    return ggml.from_numpy(np.where(is_unrotated, np.inf, 1), "rope_still_pairs") if any(is_unrotated) else None


def _read_section_sizes(builder: Builder) -> list[int]:
    return [builder.hparams.get_size("rope.dimension_sections", layer=section, minimum=0) for section in range(4)]
