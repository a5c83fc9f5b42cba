"""DRY ("don't repeat yourself"): penalizes each token that would extend a repetition of earlier tokens."""

import math
from collections.abc import Callable

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.runtime.generation.settings import GenerationSettings

_MAX_PENALTY = 1e30  # keeps a float32 logit finite
_MAX_EXPONENT = 1000  # bounds the search if `dry_base` is close to 1


def apply_dry_penalty(
    logits: Array, previous_token_ids: list[int], settings: GenerationSettings, token_to_piece: Callable[[int], bytes]
) -> None:
    """Subtract `dry_multiplier * dry_base ** (length - dry_allowed_length)` from the logit of each such token."""
    window = settings.dry_penalty_last_n
    token_ids = previous_token_ids[-window if window > 0 else 0 :] if window else []
    breakers = [breaker.encode(errors="replace") for breaker in settings.dry_sequence_breakers]
    # Beyond this exponent, a longer match does not change the penalty.
    max_exponent = int(math.log(_MAX_PENALTY, settings.dry_base)) if settings.dry_base > 1 else 0
    max_exponent = min(max_exponent, _MAX_EXPONENT)
    suffix = token_ids[len(token_ids) - min(len(token_ids), settings.dry_allowed_length + max_exponent) :]
    max_length = _count_tokens_after_breaker([token_to_piece(token_id) for token_id in suffix], breakers)
    for token_id, length in _measure_repetitions(np.array(token_ids), settings.dry_allowed_length, max_length).items():
        if not any(breaker in token_to_piece(token_id) for breaker in breakers):
            penalty = settings.dry_multiplier * settings.dry_base ** (length - settings.dry_allowed_length)
            logits[token_id] -= penalty


def _count_tokens_after_breaker(pieces: list[bytes], breakers: list[bytes]) -> int:
    """Return how many of the last `pieces` follow every breaker. A breaker can span several pieces."""
    text = b"".join(pieces)
    end = max((text.rindex(breaker) + len(breaker) for breaker in breakers if breaker in text), default=0)
    return int((np.cumsum([0, *map(len, pieces)])[:-1] >= end).sum())


def _measure_repetitions(token_ids: Array, min_length: int, max_length: int) -> dict[int, int]:
    """Map each token to the length of the longest suffix of `token_ids` that it has followed, up to `max_length`."""
    lengths = np.zeros(len(token_ids), int)  # of the match that ends before each index
    indices = np.arange(len(token_ids))
    for length in range(1, max_length + 1):
        indices = indices[indices >= length]
        indices = indices[token_ids[indices - length] == token_ids[-length]]
        if not len(indices):
            break
        lengths[indices] = length
    (matches,) = (lengths >= min_length).nonzero()
    matches = matches[lengths[matches].argsort()]  # a token's longest match is last, so the dict keeps it
    return dict(zip(token_ids[matches].tolist(), lengths[matches].tolist(), strict=True))
