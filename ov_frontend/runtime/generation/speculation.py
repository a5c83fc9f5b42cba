"""Speculative decoding: selects the draft tokens that one step verifies.

Every token is still sampled from the target model's logits, and a draft token saves a step only if it is equal to the
sampled one. The number of draft tokens depends on the reply so far and never on a clock, so a seed repeats a reply.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from ov_frontend.runtime.runners.base import StepCost

MAX_DRAFT_TOKENS = 31
_MIN_SPEEDUP = 1.15  # for draft tokens that cost nothing to propose
_INITIAL_SAVED_TIME = 1.0  # in steps, so that one early rejection starts no backoff
_SAVED_TIME_DECAY = 0.9


class DraftToken(NamedTuple):
    token_id: int
    acceptance_rate: float  # the estimate, if all earlier draft tokens are accepted
    category: int  # the proposer tracks a separate acceptance rate for each


class Proposer(Protocol):
    """A source of draft tokens for one request."""

    token_cost: float  # the time to propose one token, as a fraction of a step of the target model

    def propose_tokens(self, token_ids: list[int], max_count: int) -> Iterable[DraftToken]:
        """Return a lazy continuation of `token_ids`, which may be empty. `token_ids` only ever grows."""

    def record_result(self, draft: DraftToken, is_accepted: bool) -> None: ...


class _Backoff:
    """Skips a proposer for exponentially more steps, while its recent proposals have cost more time than they saved."""

    def __init__(self) -> None:
        self._saved_time = _INITIAL_SAVED_TIME
        self._interval = 1
        self._steps_to_skip = 0

    def should_skip_step(self) -> bool:
        self._steps_to_skip -= 1
        return self._steps_to_skip >= 0

    def record_saved_time(self, saved_time: float) -> None:
        self._saved_time = self._saved_time * _SAVED_TIME_DECAY + saved_time
        if self._saved_time > 0:
            self._interval = 1
        else:
            self._steps_to_skip = self._interval
            self._interval *= 2


class _Proposal(NamedTuple):
    proposer: Proposer
    drafts: list[DraftToken]
    verified_count: int  # the step verifies only the first drafts
    start: int  # the index of the first draft token in the sequence
    replay_count: int


class Speculator:
    """Takes the draft tokens of the first proposer whose tokens are expected to save time.

    Times are in steps of one token. If the target `is_recurrent`, a rejected draft token undoes its entire step, and
    the next step replays the tokens before it.
    """

    def __init__(self, step_cost: StepCost, proposers: Sequence[Proposer], is_recurrent: bool = False) -> None:
        self._step_cost = step_cost
        self._proposers = proposers
        self._is_recurrent = is_recurrent
        self._backoffs = {proposer: _Backoff() for proposer in proposers if proposer.token_cost}
        self._last_proposal: _Proposal | None = None

    def propose_tokens(self, token_ids: list[int], max_count: int, replay_count: int = 0) -> list[int]:
        """`replay_count` is the number of tokens that the step computes before the last of `token_ids`."""
        if self._last_proposal:
            self._record_results(self._last_proposal, token_ids)
            self._last_proposal = None
        max_count = min(max_count, MAX_DRAFT_TOKENS - replay_count)  # which also bounds the next `replay_count`
        if max_count < 1:
            return []
        for proposer in self._proposers:
            if proposer in self._backoffs and self._backoffs[proposer].should_skip_step():
                continue
            candidates = islice(proposer.propose_tokens(token_ids, max_count), max_count)
            drafts, count = self._collect_drafts(candidates, proposer.token_cost, replay_count)
            if drafts:
                self._last_proposal = _Proposal(proposer, drafts, count, len(token_ids), replay_count)
            if count:
                return [draft.token_id for draft in drafts[:count]]
        return []

    def _record_results(self, proposal: _Proposal, token_ids: list[int]) -> None:
        proposer, drafts, verified_count, start, replay_count = proposal
        accepted_count = 0
        for draft, actual in zip(drafts, token_ids[start:], strict=False):
            proposer.record_result(draft, draft.token_id == actual)
            if draft.token_id != actual:
                break
            accepted_count += 1
        if backoff := self._backoffs.get(proposer):
            time = len(drafts) * proposer.token_cost + self._estimate_verification_time(verified_count, replay_count)
            if accepted_count < verified_count:
                time += self._estimate_replay_time(replay_count + 1 + accepted_count)
            backoff.record_saved_time(min(accepted_count, verified_count) - time)

    def _collect_drafts(
        self, candidates: Iterable[DraftToken], token_cost: float, replay_count: int
    ) -> tuple[list[DraftToken], int]:
        """Take `candidates` while another could save time. Return them, and the count with the highest speedup."""
        drafts = []
        acceptance_rate = expected_tokens = 1.0
        expected_replay_time = 0.0
        best_count = 0
        best_speedup = 1.0 if token_cost else _MIN_SPEEDUP
        for count, draft in enumerate(candidates, 1):
            drafts.append(draft)
            rejection_rate = acceptance_rate * (1 - draft.acceptance_rate)  # of this token, as the first one
            expected_replay_time += rejection_rate * self._estimate_replay_time(replay_count + count)
            acceptance_rate *= draft.acceptance_rate
            expected_tokens += acceptance_rate
            time = 1 + self._estimate_verification_time(count, replay_count) + expected_replay_time
            if (speedup := expected_tokens / time) > best_speedup:
                best_count = count
                best_speedup = speedup
            if acceptance_rate < (self._step_cost.per_token + token_cost) * speedup:
                break
        return drafts, best_count

    def _estimate_verification_time(self, draft_count: int, replay_count: int) -> float:
        """Return the time that draft tokens add to a step. Its replay was counted in the step that caused it."""
        return self._step_cost.estimate_time(replay_count + draft_count) - self._step_cost.estimate_time(replay_count)

    def _estimate_replay_time(self, token_count: int) -> float:
        """Return the time that a rejection after `token_count` valid tokens adds to the next step."""
        return self._step_cost.estimate_time(token_count) - 1 if self._is_recurrent else 0
