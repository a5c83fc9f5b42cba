"""Computes word timestamps from the decoder's cross-attention weights."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from op_table.ggml.blocks import Array
from ov_frontend.audio.vocabulary import WhisperVocabulary

_N_ALIGNMENT_HEADS = 8
_MEDIAN_FILTER_WIDTH = 7  # in frames


def compute_start_frames(layers: Iterable[Array]) -> Array:
    """Return each token's start frame. `layers` yields cross-attention weights of shape [heads, tokens, frames]."""
    heads = _select_alignment_heads(layers)
    heads = (heads - heads.mean(1, keepdims=True)) / (heads.std(1, keepdims=True) + 1e-9)
    padded = np.pad(heads, [(0, 0), (0, 0), (_MEDIAN_FILTER_WIDTH // 2,) * 2], "edge")
    filtered = np.sort(sliding_window_view(padded, _MEDIAN_FILTER_WIDTH, axis=2))[..., _MEDIAN_FILTER_WIDTH // 2]
    return _find_monotonic_alignment(filtered.mean(0))


def find_word_ranges(tokens: Sequence[int], vocabulary: WhisperVocabulary, uses_spaces: bool) -> list[tuple[int, int]]:
    """Return each word's index range in `tokens`. Without `uses_spaces`, a run of complete characters is a word."""
    starts = [0]
    for index in range(1, len(tokens)):
        word = vocabulary.decode_text(tokens[starts[-1] : index])
        next_character = vocabulary.decode_text(tokens[index : index + 4])[:1]
        starts_word = next_character.isspace() or (
            not uses_spaces and next_character.isalnum() and not (word + next_character).isascii()
        )
        # Punctuation alone, such as an opening quote, is attached to the next word.
        if starts_word and any(map(str.isalnum, word)):
            starts.append(index)
    return list(pairwise([*starts, len(tokens)]))


def _select_alignment_heads(layers: Iterable[Array]) -> Array:
    """Return the heads whose weights are most concentrated along both the token axis and the frame axis.

    A model file does not list its alignment heads, so they are selected by this heuristic.
    """
    selected: list[tuple[float, Array]] = []
    for layer in layers:
        sharpness = np.linalg.norm(layer, axis=1).sum(1) + np.linalg.norm(layer, axis=2).sum(1)
        candidates = [*selected, *zip(sharpness, map(np.copy, layer), strict=True)]
        selected = sorted(candidates, key=lambda pair: -pair[0])[:_N_ALIGNMENT_HEADS]
    return np.stack([head for _, head in selected])


def _find_monotonic_alignment(scores: Array) -> Array:
    """Return each token's start frame in the monotonic alignment that maximizes the sum of `scores`."""
    n_tokens, n_frames = scores.shape
    # gains[t, f] is the best total for the tokens before t if they end before frame f, minus prefix_sums[t, f].
    gains = np.zeros((n_tokens, n_frames + 1))
    prefix_sums = np.pad(scores.cumsum(1, "f8"), [(0, 0), (1, 0)])
    totals = prefix_sums[0]
    for token in range(1, n_tokens):
        gains[token] = totals - prefix_sums[token]
        totals = prefix_sums[token] + np.maximum.accumulate(gains[token])
    starts = np.zeros(n_tokens, int)
    end = n_frames
    for token in range(n_tokens - 1, 0, -1):
        starts[token] = end = int(gains[token, : end + 1].argmax())
    return starts
