"""Rotary position embedding."""

import math
from types import SimpleNamespace

import numpy as np

from op_table.context import Op
from op_table.emit import concat, cos, gather, sin
from op_table.ggml import RopeMode
from op_table.ggml.blocks import Array
from op_table.registry import translates
from op_table.value import Value, constant


@translates("ROPE", "ROPE_BACK")
def rope(op: Op) -> Value:
    """Rotate pairs of values by an angle proportional to the position, in any mode, with frequency factors and YaRN."""
    params = op.params
    x = op.input(0)
    mode = RopeMode(op.params.mode)
    width = 2 * params.n_dims if mode == RopeMode.VISION else params.n_dims
    if width % 2 or not 0 <= params.n_offs < params.n_offs + width <= x.shape[-1]:
        raise ValueError(
            f"{width} rotated values at n_offs = {params.n_offs} are not pairs inside a head of size {x.shape[-1]}"
        )
    key = (op.node.op, op.node.op_params, op.shape[:2], op.get_input_key(1), op.get_input_key(2))
    cosine, sine = op.emit_shared_value(key, lambda: _emit_cos_and_sin(op, mode, width // 2))
    if len(cosine.shape) == 4:
        x = x.reshape(*cosine.shape[:2], *x.shape[2:])

    rotary_values = x.slice(-1, params.n_offs, width)
    if mode == RopeMode.NORMAL and op.target.prefers_gather:
        quarter_rotated = gather(rotary_values, constant(np.arange(width) ^ 1), -1) * np.resize([-1, 1], width)
    elif mode == RopeMode.NORMAL:
        pairs = rotary_values.reshape(*rotary_values.shape[:-1], width // 2, 2)
        quarter_rotated = concat([-pairs[..., 1:], pairs[..., :1]]).reshape(*rotary_values.shape)
    else:  # the plugins fuse this pattern
        quarter_rotated = concat([-rotary_values[..., width // 2 :], rotary_values[..., : width // 2]])
    prefix = [x[..., : params.n_offs]] if params.n_offs else []
    suffix = [x[..., params.n_offs + width :]] if params.n_offs + width != x.shape[-1] else []
    return concat([*prefix, rotary_values * cosine + quarter_rotated * sine, *suffix])


def _emit_cos_and_sin(op: Op, mode: RopeMode, n_pairs: int) -> tuple[Value, Value]:
    """Return the cosines and sines of the rotation angles, shaped [..., tokens, 1, 2 * n_pairs]."""
    params = op.params
    positions = op.input(1)
    batch, n_tokens = op.shape[:2]
    pair_indices = np.arange(n_pairs)
    if mode & RopeMode.MROPE:
        section, frequency_indices = _assign_sections(params, mode, pair_indices)
        positions = gather(positions.reshape(4, n_tokens).swapaxes(), constant(section), 1)[:, None]
    else:
        # ggml's positions are one vector, so a builder concatenates its sequences. Restore the sequence axis here.
        source_shape = (positions.reshape_source or positions).shape
        has_sequence_axis = batch == 1 and len(source_shape) > 1 and math.prod(source_shape[-2:]) == n_tokens
        token_shape = source_shape[-2:] if has_sequence_axis else (n_tokens,)
        frequency_indices = pair_indices
        positions = positions.reshape(*token_shape, 1, 1)

    def expand_pairs(x: Value) -> Value:
        indices = np.repeat(pair_indices, 2) if mode == RopeMode.NORMAL else np.tile(pair_indices, 2)
        return gather(x, constant(indices), -1)

    base_frequency = params.freq_base ** (-2.0 * frequency_indices / params.n_dims)
    frequency = constant(base_frequency * _compute_yarn_scale(params, pair_indices), "f32")
    if factors := op.get_optional_input(2):
        frequency = frequency / factors.reshape(-1)[:n_pairs]
    angle = (positions if positions.shape[-1] == 1 else expand_pairs(positions)).astype("f32") * expand_pairs(frequency)
    magnitude = params.attn_factor * (1 - 0.1 * math.log(params.freq_scale) if params.ext_factor else 1)
    return cos(angle) * magnitude, sin(angle) * (-magnitude if op.node.op == "ROPE_BACK" else magnitude)


def _assign_sections(params: SimpleNamespace, mode: RopeMode, pair_indices: Array) -> tuple[Array, Array]:
    """Return, for each pair, which of a token's four positions it uses and the index of its frequency."""
    sizes = np.array([params.section0, params.section1, params.section2, params.section3])
    if sizes.min() < 0 or not sizes.any():
        raise ValueError(f"sections must be nonnegative and not all zero, but are {sizes.tolist()}")
    cycle_index = pair_indices % sizes.sum()
    ends = sizes.cumsum()
    if mode == RopeMode.IMROPE:
        return np.where(cycle_index < 3 * sizes[cycle_index % 3], cycle_index % 3, 3), pair_indices
    section = np.searchsorted(ends, cycle_index, side="right")
    if mode != RopeMode.VISION:
        return section, pair_indices
    # Of the sections that start at one index, ggml restarts only the first: one after an empty section continues.
    restarts = np.append(True, sizes[:3] > 0)
    return section, np.where(restarts[section], cycle_index - (ends - sizes)[section], pair_indices)


def _compute_yarn_scale(params: SimpleNamespace, pair_indices: Array) -> Array | float:
    """Return the frequency scale of each pair.

    YaRN scales only the pairs that complete few rotations in the original context, with a linear ramp to the others.
    """
    if not params.ext_factor:
        return params.freq_scale
    with np.errstate(divide="ignore"):
        rotation_angles = np.array([params.beta_fast, params.beta_slow]) * 2 * math.pi
        low, high = params.n_dims / 2 * np.log(params.n_ctx_orig / rotation_angles) / math.log(params.freq_base)
    if not params.unrounded:
        low = np.floor(low)
        high = np.ceil(high)
    low = max(low, 0)
    high = min(high, params.n_dims - 1)
    extrapolation_weight = (1 - np.clip((pair_indices - low) / max(high - low, 0.001), 0, 1)) * params.ext_factor
    return params.freq_scale * (1 - extrapolation_weight) + extrapolation_weight
