"""Draft tokens from a model's own multi-token prediction layer."""

import logging
from collections.abc import Iterator

from op_table.errors import DeviceError, UnsupportedError
from ov_frontend.runtime.cache.base import SequenceState, get_common_prefix_length
from ov_frontend.runtime.cache.hidden_states import DraftHeadState
from ov_frontend.runtime.generation.proposers import GreedyProposer
from ov_frontend.runtime.generation.speculation import DraftToken
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput, StepOutput

log = logging.getLogger(__name__)


class DraftHeadProposer(GreedyProposer):
    """Proposes the greedy continuation of the runner's `draft_head`. A head that fails is removed from the runner."""

    def __init__(self, runner: Resource[DecoderRunner], target: SequenceState, chunk: int, token_cost: float) -> None:
        super().__init__(token_cost)
        self._runner = runner
        self._target = target
        self._chunk = chunk
        self._sequence: SequenceState | None = None  # only tokens whose input is the main model's hidden state

    def propose_tokens(self, token_ids: list[int], max_count: int) -> Iterator[DraftToken]:
        runner = self._runner.get_value()
        if not (head := runner.draft_head) or not runner.cache.hidden_states:
            return
        try:
            with self._runner.lock:
                state = runner.cache.hidden_states.get_state(self._target)
                output = self._append_accepted_tokens(head, state, token_ids)
                draft_sequence = head.cache.fork_sequence(state.sequence, len(token_ids))
            while True:
                yield (draft := self._select_token(output.logits[0]))
                with self._runner.lock:
                    output = _run_head(
                        head, ScheduledSequence(draft_sequence, [draft.token_id], 1, output.hidden_states)
                    )
        except (DeviceError, UnsupportedError) as error:
            log.warning("the multi-token prediction layer is disabled: %s", error)
            runner.draft_head = None

    def _append_accepted_tokens(self, head: DecoderRunner, state: DraftHeadState, token_ids: list[int]) -> StepOutput:
        """Extend the head's sequence to `token_ids`, and return the output for the last of them."""
        if self._sequence is None:
            # At least two tokens are computed, since a step of one token rounds differently.
            length = get_common_prefix_length(state.sequence.token_ids, token_ids[:-2])
            self._sequence = state.sequence = head.cache.fork_sequence(state.sequence, length)
        sequence = self._sequence
        head.cache.trim_sequence(sequence, min(len(sequence.token_ids), len(token_ids) - 1))  # for a repeated step
        for start in range(len(sequence.token_ids), len(token_ids), self._chunk):
            end = min(start + self._chunk, len(token_ids))
            output = _run_head(head, ScheduledSequence(sequence, token_ids[start:end], 1, state.inputs[start:end]))
        return output


def _run_head(head: DecoderRunner, sequence: ScheduledSequence) -> StepOutput:
    return head.run(StepInput([sequence], returns_hidden_states=True))
