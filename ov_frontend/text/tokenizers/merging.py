"""The pair-merging loop that BPE and SentencePiece share."""

from collections.abc import Mapping
from heapq import heapify, heappop, heappush


def merge_symbols(word: str, ranks: Mapping[str, float], separator: str) -> list[str]:
    """Merge adjacent symbols in O(n log n), lowest rank first and leftmost first on a tie.

    The initial symbols are the characters of `word`. A pair's key in `ranks` is its symbols joined by `separator`.
    """
    length = len(word)
    get_rank = ranks.get
    # An active symbol is word[start:ends[start]]. The end is 0 for a merged symbol and for the sentinel at `length`.
    ends = [*range(1, length + 1), 0]
    previous_starts = list(range(-1, length))
    heap = [
        (rank, start, start + 2)
        for start in range(length - 1)
        if (rank := get_rank(f"{word[start]}{separator}{word[start + 1]}")) is not None
    ]
    heapify(heap)
    while heap:
        _, start, end = heappop(heap)
        middle = ends[start]
        if not middle or ends[middle] != end:
            continue  # stale entry: one of the two symbols is already part of another merge
        ends[start] = end
        ends[middle] = 0
        previous_starts[end] = start
        merged = word[start:end]
        left_start = previous_starts[start]
        right_end = ends[end]
        if start and (rank := get_rank(f"{word[left_start:start]}{separator}{merged}")) is not None:
            heappush(heap, (rank, left_start, end))
        if right_end and (rank := get_rank(f"{merged}{separator}{word[end:right_end]}")) is not None:
            heappush(heap, (rank, start, right_end))
    return [word[start:end] for start, end in enumerate(ends) if end]
