"""Keeps the caches of one runner consistent with each other and with a sequence's tokens."""

from ov_frontend.runtime.cache.base import Cache, KVCache, SequenceState
from ov_frontend.runtime.cache.hidden_states import HiddenStateCache
from ov_frontend.runtime.cache.recurrent import RecurrentCache, SlotCache


class CacheManager:
    def __init__(
        self,
        kv: KVCache | None = None,
        recurrent: RecurrentCache | None = None,
        hidden_states: HiddenStateCache | None = None,
    ) -> None:
        self.kv = kv
        self.recurrent = recurrent
        self.hidden_states = hidden_states
        self._caches: list[Cache] = [cache for cache in (kv, recurrent, hidden_states) if cache]

    def get_reusable_length(self, sequence: SequenceState, length: int) -> int:
        """Return the largest length, up to `length`, that every cache can trim `sequence` to."""
        for cache in self._caches:
            length = cache.get_reusable_length(sequence, length)
        return length

    def trim_sequence(self, sequence: SequenceState, max_length: int) -> None:
        length = self.get_reusable_length(sequence, max_length)
        for cache in self._caches:
            cache.trim_sequence(sequence, length)
        del sequence.token_ids[length:]

    def discard_step_tokens(self, sequence: SequenceState, step_length: int, discard_count: int) -> None:
        """Discard the last `discard_count` of the `step_length` tokens that the last step added to `sequence`.

        A recurrent state exists only before and after a step, so it loses all `step_length` tokens.
        """
        if self.recurrent:
            assert isinstance(self.recurrent, SlotCache)
            self.recurrent.undo_step(sequence)
            discard_count = step_length
        length = len(sequence.token_ids) - discard_count
        for cache in self._caches:
            if cache is not self.recurrent:
                cache.trim_sequence(sequence, length)
        del sequence.token_ids[length:]

    def fork_sequence(self, source: SequenceState, max_length: int) -> SequenceState:
        """Return a new sequence with the longest reusable prefix of `source`, up to `max_length` tokens."""
        length = self.get_reusable_length(source, max_length)
        sequence = SequenceState()
        for cache in self._caches:
            cache.copy_prefix(source, sequence, length)
        sequence.token_ids = source.token_ids[:length]
        return sequence

    def save_checkpoint(self, sequence: SequenceState) -> None:
        """Make the current length of `sequence` reusable after more tokens are added."""
        if self.recurrent:
            self.recurrent.save_checkpoint(sequence)
