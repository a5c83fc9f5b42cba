"""Continuous batching: selects the tokens of each step, and passes its logits to the requests."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

from op_table.ggml.blocks import Array
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.cache.base import SequenceState, get_common_prefix_length
from ov_frontend.runtime.cache.prefix import PrefixCache
from ov_frontend.runtime.generation.request import GenerationRequest
from ov_frontend.runtime.generation.speculation import Speculator
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput

# The plugin's kernel for a single token rounds differently. If the last prefill step always has more tokens, a prompt's
# logits do not depend on how much of it was cached, and so a seed repeats a reply.
_MIN_PREFILL_TOKENS = 2
_MIN_SHARED_PREFIX = 16  # a request waits for another to compute a common prefix of at least this length

type StepPlan = dict[GenerationRequest, ScheduledSequence]


@dataclass(frozen=True)
class SchedulerConfig:
    token_budget: int  # the maximum number of tokens in a step
    max_running: int  # the maximum number of requests in a step
    prefix_cache: PrefixCache | None
    create_speculator: Callable[[SequenceState], Speculator | None]


class Scheduler:
    """Requests may be added and removed between steps. One thread uses it; several schedulers may share a runner."""

    def __init__(self, runner: Resource[DecoderRunner], config: SchedulerConfig) -> None:
        self._runner = runner
        self._info = runner.get_value().info
        self._config = config
        self._max_running = config.max_running if self._info.supports_batching else 1
        self._waiting: deque[GenerationRequest] = deque()
        self._running: dict[GenerationRequest, SequenceState] = {}
        self._speculators: dict[GenerationRequest, Speculator | None] = {}  # from a request's first token on
        self._prefilled_token_count = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add_request(self, request: GenerationRequest) -> None:
        """Queue `request`, unless it has finished."""
        if not request.finish_reason:
            self._waiting.append(request)

    def remove_request(self, request: GenerationRequest) -> None:
        """Remove `request`, if it is waiting or running."""
        self._speculators.pop(request, None)
        if state := self._running.pop(request, None):
            if self._config.prefix_cache:
                self._config.prefix_cache.release_sequence(state, request.is_chat)
        elif not request.finish_reason and request in self._waiting:
            self._waiting.remove(request)

    def run_requests(self, requests: Iterable[GenerationRequest]) -> Generator[str]:
        """Run `requests` to completion, and yield each piece of text as it is generated."""
        for request in requests:
            self.add_request(request)
        if self._info.is_recurrent and len(self._waiting) > 1:
            self._checkpoint_common_prefix()
        total = sum(request.user_prompt_length for request in self._waiting)
        bar = create_progress_bar("Prefilling", total, unit="token")
        try:
            while self:
                pieces = self.run_step()
                if bar.n < total:
                    bar.update(self._prefilled_token_count - bar.n)
                    if bar.n >= total:
                        bar.close()
                yield from filter(None, pieces)
        finally:
            bar.close()
            for request in list(self._running):
                self.remove_request(request)

    def run_step(self) -> list[str]:
        """Run one step, remove the requests that it finishes, and return the text of each sampled token."""
        plan = self.schedule_step()
        pieces = []
        start = 0
        with self._runner.lock:  # another scheduler's step would overwrite the state that a rejected draft restores
            logits = self._runner.get_value().run(StepInput(list(plan.values()))).logits
            for request, sequence in plan.items():
                pieces += self._update_request(request, sequence, logits[start : start + sequence.n_logits])
                start += sequence.n_logits
        return pieces

    def schedule_step(self) -> StepPlan:
        """Admit requests, and select the next step's tokens. Older requests have priority for the token budget."""
        self._admit_requests()
        plan = {}
        token_budget = self._config.token_budget
        for request, state in self._running.items():
            if token_budget <= 0:
                break
            start = len(state.token_ids)
            end = request.checkpoint_length if start < request.checkpoint_length else len(request.token_ids)
            if end - start > token_budget:
                end = max(min(start + token_budget, end - _MIN_PREFILL_TOKENS), start + 1)
            draft_token_ids = self._propose_draft_tokens(request, start)
            plan[request] = ScheduledSequence(
                state,
                request.token_ids[start:end] + draft_token_ids,
                n_logits=int(end == len(request.token_ids)) + len(draft_token_ids),
                encoder_token_ids=request.encoder_token_ids,
            )
            token_budget -= end - start
        if self._info.is_recurrent:
            # A scan needs equal lengths. Prefills go first, so that the decode steps have as many requests as possible.
            max_length = max(len(sequence.token_ids) for sequence in plan.values())
            return {request: sequence for request, sequence in plan.items() if len(sequence.token_ids) == max_length}
        return plan

    def _update_request(self, request: GenerationRequest, sequence: ScheduledSequence, logits: Array) -> list[str]:
        state = sequence.state
        cache = self._runner.get_value().cache
        if len(request.token_ids) == request.prompt_length:
            self._prefilled_token_count += len(sequence.token_ids)
        if len(state.token_ids) == request.checkpoint_length:
            cache.save_checkpoint(state)
        pieces = []
        for row in logits:  # a row is valid only if every draft token before it was accepted
            n_accepted = len(request.token_ids)
            pieces.append(request.sample_next_token(row))
            if request.finish_reason or state.token_ids[n_accepted : n_accepted + 1] != request.token_ids[-1:]:
                break
        if rejected_count := len(logits) - len(pieces):
            cache.discard_step_tokens(state, len(sequence.token_ids), rejected_count)
        if request.finish_reason:
            self.remove_request(request)
        elif pieces and request not in self._speculators:
            self._speculators[request] = self._config.create_speculator(state) if request.settings.speculate else None
        return pieces

    def _admit_requests(self) -> None:
        while self._waiting and len(self._running) < self._max_running and not self._should_wait_for_prefix():
            request = self._waiting.popleft()
            state = self._running[request] = self._acquire_sequence(request)
            request.record_start(len(state.token_ids))
            self._prefilled_token_count += len(state.token_ids) + request.user_prompt_length - request.prompt_length

    def _acquire_sequence(self, request: GenerationRequest) -> SequenceState:
        if not (prefix_cache := self._config.prefix_cache):
            return SequenceState()
        with self._runner.lock:
            cache = self._runner.get_value().cache
            prefix = _get_cacheable_prefix(request)
            return prefix_cache.acquire_sequence(prefix, len(request.token_ids), self._running.values(), cache)

    def _should_wait_for_prefix(self) -> bool:
        """Return whether a running request has yet to compute a prefix that the next waiting request shares."""
        for request, state in self._running.items():
            if len(state.token_ids) < request.prompt_length:
                length = get_common_prefix_length(request.token_ids, _get_cacheable_prefix(self._waiting[0]))
                if self._info.is_recurrent:
                    length = request.checkpoint_length if request.checkpoint_length <= length else 0
                if length > len(state.token_ids) and length >= _MIN_SHARED_PREFIX:
                    return True
        return False

    def _checkpoint_common_prefix(self) -> None:
        """A recurrent state can be shared only at a checkpoint."""
        first, *others = map(_get_cacheable_prefix, self._waiting)
        if (length := min(get_common_prefix_length(first, other) for other in others)) >= _MIN_SHARED_PREFIX:
            for request in self._waiting:
                request.checkpoint_length = length

    def _propose_draft_tokens(self, request: GenerationRequest, cached_length: int) -> list[int]:
        """Return draft token ids for `request`, or [] during its prefill or if more than one request is running."""
        if len(self._running) > 1 or not (speculator := self._speculators.get(request)):
            return []
        length = len(request.token_ids)
        replay_count = length - cached_length - 1
        max_count = min(request.max_length - length, self._config.token_budget - replay_count) - 1
        draft_token_ids = speculator.propose_tokens(request.token_ids, max_count, replay_count)
        return [min(token_id, self._info.n_vocab - 1) for token_id in draft_token_ids]


def _get_cacheable_prefix(request: GenerationRequest) -> list[int]:
    return request.token_ids[:-_MIN_PREFILL_TOKENS]
