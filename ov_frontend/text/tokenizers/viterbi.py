"""The Viterbi segmentation that Unigram and PLaMo share."""

import math
from collections.abc import Mapping


class ViterbiSegmenter:
    """Splits text into the pieces with the highest total score. A character not in `scores` has `unknown_score`."""

    def __init__(self, scores: Mapping[str, float], unknown_score: float) -> None:
        self._scores = scores
        self._unknown_score = unknown_score
        self._max_piece_length = max(map(len, scores), default=1)

    def split_text(self, text: str) -> list[str]:
        """Return the best segmentation of `text`. A tie resolves to the one with the longer last piece."""
        get_score = self._scores.get
        totals = [0.0]
        starts = [0]
        for end in range(1, len(text) + 1):
            best_total = -math.inf
            best_start = end - 1
            for start in range(max(0, end - self._max_piece_length), end):
                score = get_score(text[start:end], self._unknown_score if start == end - 1 else None)
                if score is not None and totals[start] + score > best_total:
                    best_total = totals[start] + score
                    best_start = start
            totals.append(best_total)
            starts.append(best_start)
        pieces = []
        end = len(text)
        while end:
            pieces.append(text[starts[end] : end])
            end = starts[end]
        return pieces[::-1]
