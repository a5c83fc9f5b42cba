"""The base class of the runners that extend sequences."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.cache.manager import CacheManager
from ov_frontend.runtime.runners.step import StepInput, StepOutput


@dataclass(frozen=True)
class StepCost:
    """The time that draft tokens add to a step, as a fraction of a step of one token."""

    fixed: float
    per_token: float

    def estimate_time(self, draft_count: int) -> float:
        return 1 + bool(draft_count) * self.fixed + draft_count * self.per_token


@dataclass(frozen=True)
class RunnerInfo:
    n_vocab: int
    weight_bytes: int  # those that one token reads, which determine the time of a step
    supports_batching: bool  # whether a step may have several sequences
    is_recurrent: bool = False  # then all the sequences of a step must have the same number of new tokens
    step_cost: StepCost | None = None  # None if the runner cannot verify draft tokens


class DecoderRunner(ABC):
    """It is not thread-safe: callers hold the lock of the `Resource` that contains it."""

    def __init__(self, compiler: Compiler, info: RunnerInfo, cache: CacheManager, models: ModelCache[Any, Any]) -> None:
        self._compiler = compiler
        self.info = info
        self.cache = cache
        self.models = models
        self.draft_head: DecoderRunner | None = None  # its inputs are in `cache.hidden_states`

    def run(self, step: StepInput) -> StepOutput:
        """Append the new tokens to their sequences. If the step fails, no sequence has changed."""
        with self._compiler.device.translate_errors("run"), self._compiler.allow_callbacks():
            output = self._execute_step(step)
        for sequence in step.sequences:
            sequence.state.token_ids += sequence.token_ids
        return output

    @abstractmethod
    def _execute_step(self, step: StepInput) -> StepOutput:
        """Compute the outputs, check that they are finite, and update the caches."""
