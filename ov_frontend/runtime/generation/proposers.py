"""Sources of draft tokens: n-gram lookup, and a draft model."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.runtime.backend.shape_buckets import TokenLimits
from ov_frontend.runtime.cache.base import SequenceState, get_common_prefix_length
from ov_frontend.runtime.generation.speculation import DraftToken
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput

_MAX_CANDIDATES = 8  # the most recent occurrences of the last two tokens
# The prior probability that a text continues as it did before, by the number of matching tokens.
_MATCH_LENGTHS = (2, 3, 4, 6, 9, 14, 24)
_MATCH_PRIORS = (0.2, 0.3, 0.4, 0.55, 0.7, 0.82, 0.93)
_PRIOR_WEIGHT = 4
_DECAY = 0.97


@dataclass
class _AcceptanceStats:
    """Exponentially decayed counts of draft tokens."""

    accepted: float = 0
    proposed: float = 0

    def record_result(self, is_accepted: bool) -> None:
        self.accepted = self.accepted * _DECAY + is_accepted
        self.proposed = self.proposed * _DECAY + 1

    def estimate_rate(self, prior: float) -> float:
        return (self.accepted + prior * _PRIOR_WEIGHT) / (self.proposed + _PRIOR_WEIGHT)


class NgramProposer:
    """Proposes the tokens that followed an earlier occurrence of the sequence's last tokens."""

    token_cost = 0.0

    def __init__(self) -> None:
        self._next_indices: dict[tuple[int, int], list[int]] = defaultdict(list)  # the indices after each bigram
        self._indexed_length = 2
        self._distance = 0  # back to the last match; it stays constant while the reply quotes a text
        self._stats = defaultdict[int, _AcceptanceStats](_AcceptanceStats)  # by index in _MATCH_LENGTHS

    def propose_tokens(self, token_ids: list[int], max_count: int) -> Iterator[DraftToken]:
        end = len(token_ids)
        for index in range(self._indexed_length, end):
            self._next_indices[token_ids[index - 2], token_ids[index - 1]].append(index)
        self._indexed_length = max(end, 2)
        if end < 2 or not (indices := self._next_indices.get((token_ids[-2], token_ids[-1]))):
            return
        distances = [self._distance] if self._distance else []
        distances += [end - index for index in indices[: -_MAX_CANDIDATES - 1 : -1]]
        lengths = [_measure_match(token_ids, distance) for distance in distances]
        length = max(lengths)
        self._distance = distance = distances[lengths.index(length)]
        for offset in range(max_count):
            category = bisect_right(_MATCH_LENGTHS, length + offset) - 1
            acceptance_rate = self._stats[category].estimate_rate(_MATCH_PRIORS[category])
            yield DraftToken(token_ids[end - distance + offset % distance], acceptance_rate, category)

    def record_result(self, draft: DraftToken, is_accepted: bool) -> None:
        self._stats[draft.category].record_result(is_accepted)


def _measure_match(token_ids: list[int], distance: int) -> int:
    """Return how many of the last tokens are equal to those `distance` tokens earlier."""
    max_length = min(_MATCH_LENGTHS[-1], len(token_ids) - distance)
    return next((n for n in range(max_length) if token_ids[-1 - n] != token_ids[-1 - n - distance]), max_length)


class GreedyProposer(ABC):
    """Proposes the likeliest tokens of a model, and estimates their acceptance rates from their probabilities."""

    def __init__(self, token_cost: float) -> None:
        self.token_cost = token_cost
        self._stats = defaultdict[int, _AcceptanceStats](_AcceptanceStats)  # by confidence

    @abstractmethod
    def propose_tokens(self, token_ids: list[int], max_count: int) -> Iterator[DraftToken]: ...

    def record_result(self, draft: DraftToken, is_accepted: bool) -> None:
        self._stats[draft.category].record_result(is_accepted)

    def _select_token(self, logits: Array) -> DraftToken:
        token_id = int(logits.argmax())
        confidence = round(4 / float(np.exp(logits - logits[token_id]).sum()))  # the probability, in quarters
        return DraftToken(token_id, self._stats[confidence].estimate_rate(0.2 + 0.17 * confidence), confidence)


class DraftModelProposer(GreedyProposer):
    """Proposes a smaller model's greedy continuation."""

    def __init__(self, runner: Resource[DecoderRunner], limits: TokenLimits, token_cost: float) -> None:
        super().__init__(token_cost)
        self._runner = runner
        self._limits = limits
        self._state = SequenceState()

    def propose_tokens(self, token_ids: list[int], max_count: int) -> Iterator[DraftToken]:
        if len(token_ids) + max_count >= self._limits.context:
            return
        with self._runner.lock:
            runner = self._runner.get_value()
            runner.cache.trim_sequence(self._state, get_common_prefix_length(self._state.token_ids, token_ids[:-1]))
            new_token_ids = token_ids[len(self._state.token_ids) :]
            logits = self._extend_sequence([min(token_id, runner.info.n_vocab - 1) for token_id in new_token_ids])
        yield (draft := self._select_token(logits))
        with self._runner.lock:
            runner.cache.save_checkpoint(self._state)  # a recurrent state returns to it if a draft token is rejected
        while True:
            yield (draft := self._select_token(self._extend_sequence([draft.token_id])))

    def _extend_sequence(self, token_ids: list[int]) -> Array:
        for start in range(0, len(token_ids), self._limits.chunk):
            sequence = ScheduledSequence(self._state, token_ids[start : start + self._limits.chunk], 1)
            with self._runner.lock:
                (logits,) = self._runner.get_value().run(StepInput([sequence])).logits
        return logits
