"""Converts a checkpoint's RoPE settings to GGUF metadata."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.json_config import JsonConfig

_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
# llama.cpp reads none of these for the families imported here.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "extrapolation_factor": 1, "attn_factor": 1}
_KEYS_BY_ROPE_TYPE = {
    "default": set(),
    "linear": {"factor", _ORIGINAL_CONTEXT_KEY},
    "yarn": {"factor", _ORIGINAL_CONTEXT_KEY, "finetuned", *_YARN_DEFAULTS},
    "llama3": {"factor", _ORIGINAL_CONTEXT_KEY, "low_freq_factor", "high_freq_factor"},
}


def read_rope_metadata(
    config: JsonConfig, head_size: int, n_ctx: int, allow_factors: bool
) -> tuple[dict[str, Any], NDArray[np.float32] | None]:
    """Return the `rope.*` metadata, and the divisor of each frequency if the RoPE type is `llama3`."""
    # transformers 5 writes `rope_parameters`; users enable YaRN by adding `rope_scaling` beside it.
    parameters = config.get_section("rope_parameters")
    scaling = config.get_section("rope_scaling")
    rope = scaling if scaling.values else parameters
    freq_base = config.get_positive("rope_theta", float, 10000.0)
    freq_base = rope.get_positive("rope_theta", float, parameters.get_positive("rope_theta", float, freq_base))
    type_key = "rope_type" if "rope_type" in rope.values else "type"
    rope_type = rope.get_value(type_key, str, "default")
    if rope_type not in _KEYS_BY_ROPE_TYPE or (rope_type == "llama3" and not allow_factors):
        rope.reject_key(type_key)
    unknown_keys = dict.fromkeys(key for key in rope.values if key not in _COMMON_KEYS | _KEYS_BY_ROPE_TYPE[rope_type])
    rope.require_values({"partial_rotary_factor": 1} | _YARN_DEFAULTS | unknown_keys)

    metadata: dict[str, Any] = {"rope.freq_base": freq_base, "rope.dimension_count": head_size}
    if rope_type in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": rope_type, "rope.scaling.factor": rope.get_positive("factor", float)}
    if rope_type == "yarn":
        original_n_ctx = rope.get_positive(
            _ORIGINAL_CONTEXT_KEY, int, config.get_positive(_ORIGINAL_CONTEXT_KEY, int, n_ctx)
        )
        metadata["rope.scaling.original_context_length"] = original_n_ctx
    return metadata, _compute_llama3_factors(rope, freq_base, head_size) if rope_type == "llama3" else None


def _compute_llama3_factors(rope: JsonConfig, freq_base: float, head_size: int) -> NDArray[np.float32]:
    """Return a divisor per frequency: 1 if it is high, `factor` if it is low, and an interpolation in between."""
    low_factor = rope.get_positive("low_freq_factor", float)
    high_factor = rope.get_positive("high_freq_factor", float)
    if low_factor >= high_factor:
        raise FormatError(
            f"{rope.location}: low_freq_factor = {low_factor} must be below high_freq_factor = {high_factor}"
        )
    frequencies = freq_base ** (-np.arange(0, head_size, 2) / head_size)
    rotation_counts = rope.get_positive(_ORIGINAL_CONTEXT_KEY, int) * frequencies / math.tau
    frequency_scales = np.interp(
        rotation_counts, [low_factor, high_factor], [1 / rope.get_positive("factor", float), 1]
    )
    return np.asarray(1 / frequency_scales, np.float32)
