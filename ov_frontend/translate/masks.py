"""Additive attention masks, computed from the positions of the queries and the keys."""

import math

from op_table.emit import where
from op_table.value import Value
from ov_frontend.models.inputs import CausalMask

# Finite even in f16, so that a padding token, whose keys may all be masked, writes no NaN to the cache.
_MASKED_SCORE = -65504.0


def build_causal_mask(mask: CausalMask, query_positions: Value, key_positions: Value, is_valid_key: Value) -> Value:
    """Return `mask` as [sequences, 1, queries, keys]. `is_valid_key` is [sequences, keys], and false for padding."""
    distance = query_positions[:, None] - key_positions
    is_visible = (distance >= 0) & (distance < mask.window) if mask.window else distance >= 0
    if mask.chunk:
        is_visible = is_visible & (key_positions >= (query_positions // mask.chunk * mask.chunk)[:, None])
    is_visible = is_visible & is_valid_key[:, None, None]
    if mask.alibi:  # a head's slope would shrink a finite value, so use -inf and let a padding token attend to itself
        return where(is_visible, -distance.astype("f32"), where(distance.equals(0), 0.0, -math.inf))
    return to_additive_mask(is_visible)


def to_additive_mask(is_visible: Value) -> Value:
    return where(is_visible, 0, _MASKED_SCORE)
