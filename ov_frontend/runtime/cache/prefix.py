"""Keeps finished sequences, so that a later prompt with the same prefix computes only its new tokens."""

import threading
from collections.abc import Iterable

from ov_frontend.runtime.cache.base import SequenceState, get_common_prefix_length
from ov_frontend.runtime.cache.manager import CacheManager

_MAX_SEQUENCES = 4


class PrefixCache:
    """All the schedulers of one model share it."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._finished: dict[SequenceState, bool] = {}  # oldest first; the value is whether it is a chat
        self._lock = threading.RLock()

    def acquire_sequence(
        self, prefix: list[int], prompt_length: int, running: Iterable[SequenceState], cache: CacheManager
    ) -> SequenceState:
        """Return a sequence with as much of `prefix` as any finished or `running` sequence has computed."""
        with self._lock:
            lengths = {
                sequence: cache.get_reusable_length(sequence, get_common_prefix_length(sequence.token_ids, prefix))
                for sequence in (*self._finished, *running)
            }
            best = max(lengths, key=lengths.__getitem__, default=None)
            # A finished sequence that matches for at least half its length is continued. Any other is forked.
            is_consumed = best in self._finished and 2 * lengths[best] >= min(len(best.token_ids), prompt_length)
            # A chat may be continued later. Other sequences are evicted now, so that their memory is reused.
            self._finished = {
                sequence: True
                for sequence, is_chat in self._finished.items()
                if is_chat and not (is_consumed and sequence is best)
            }
            if best is None or not lengths[best]:
                return SequenceState()
            if not is_consumed:
                return cache.fork_sequence(best, lengths[best])
            cache.trim_sequence(best, lengths[best])
            return best

    def release_sequence(self, sequence: SequenceState, is_chat: bool) -> None:
        with self._lock:
            finished = self._finished
            finished[sequence] = is_chat
            while len(finished) > _MAX_SEQUENCES or sum(len(s.token_ids) for s in finished) > self._max_tokens:
                del finished[next(iter(finished))]
