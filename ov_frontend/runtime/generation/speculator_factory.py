"""Selects the sources of draft tokens for a model's requests."""

from op_table.errors import UnsupportedError
from ov_frontend.runtime.backend.shape_buckets import TokenLimits
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.generation.draft_head import DraftHeadProposer
from ov_frontend.runtime.generation.proposers import DraftModelProposer, NgramProposer
from ov_frontend.runtime.generation.speculation import Proposer, Speculator
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners.base import DecoderRunner

_DRAFT_STEP_OVERHEAD = 0.04  # as a fraction of a step of the target model


class SpeculatorFactory:
    """N-gram lookup is tried first. Then comes the draft model or, if there is none, the model's draft head."""

    def __init__(self, runner: Resource[DecoderRunner], chunk: int) -> None:
        self._runner = runner
        self._chunk = chunk
        self._draft_model: tuple[Resource[DecoderRunner], TokenLimits] | None = None

    def set_draft_model(self, runner: Resource[DecoderRunner], limits: TokenLimits) -> None:
        self._draft_model = runner, limits

    def create_speculator(self, sequence: SequenceState) -> Speculator | None:
        """Return a speculator for one request, or None if the runner cannot verify draft tokens."""
        runner = self._runner.get_value()
        if not runner.info.step_cost:
            return None
        proposers: list[Proposer] = [NgramProposer()]
        if self._draft_model:
            draft_runner, limits = self._draft_model
            token_cost = _estimate_token_cost(draft_runner.get_value(), runner)
            proposers.append(DraftModelProposer(draft_runner, limits, token_cost))
        elif runner.draft_head:
            token_cost = _estimate_token_cost(runner.draft_head, runner)
            proposers.append(DraftHeadProposer(self._runner, sequence, self._chunk, token_cost))
        return Speculator(runner.info.step_cost, proposers, runner.info.is_recurrent)


def check_speculation_support(runner: DecoderRunner, name: str) -> None:
    if not runner.info.step_cost:
        raise UnsupportedError(f"{name} cannot speculate: that needs a decoder from a builder, with dynamic shapes")


def _estimate_token_cost(draft_runner: DecoderRunner, target_runner: DecoderRunner) -> float:
    return draft_runner.info.weight_bytes / target_runner.info.weight_bytes + _DRAFT_STEP_OVERHEAD
