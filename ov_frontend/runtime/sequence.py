"""One sequence of tokens, for callers that need the logits."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from op_table.errors import InputError
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.shape_buckets import TokenLimits
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.cache.serialization import ModelIdentity, restore_sequence, save_sequence
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from ov_frontend.runtime.validation import validate_token_ids

type StrPath = str | PathLike[str]


class Sequence:
    """It is independent of every other sequence. Its caches are freed when it is no longer referenced."""

    def __init__(
        self, runner: Resource[DecoderRunner], limits: TokenLimits, identity: ModelIdentity, path: StrPath | None
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._identity = identity
        self._n_vocab = runner.get_value().info.n_vocab
        self._state = SequenceState()
        if path is not None:
            with runner.lock:
                cache = runner.get_value().cache
                self._state = restore_sequence(Path(path).expanduser(), cache, identity, self._n_vocab, limits.context)

    def save(self, path: StrPath) -> None:
        """Write a file that `model.sequence(path)` restores, in this process or another."""
        with self._runner.lock:
            save_sequence(Path(path).expanduser(), self._state, self._runner.get_value().cache, self._identity)

    @property
    def tokens(self) -> list[int]:
        return list(self._state.token_ids)

    def __len__(self) -> int:
        return len(self._state.token_ids)

    def extend(self, ids: Iterable[int], logits: Literal["last", "all"] = "last") -> NDArray[np.float32]:
        """Append tokens, and return the logits after the last of them or after each."""
        if logits not in ("last", "all"):
            raise InputError(f"logits must be 'last' or 'all', not {logits!r}")
        context, chunk = self._limits
        token_ids = validate_token_ids(ids, self._n_vocab, context, len(self))
        if len(token_ids) <= chunk:
            sequence = ScheduledSequence(self._state, token_ids, len(token_ids) if logits == "all" else 1)
            with self._runner.lock:
                return self._runner.get_value().run(StepInput([sequence])).logits
        results = []
        with create_progress_bar("Prefilling", len(token_ids), unit="token") as bar:
            for start in range(0, len(token_ids), chunk):
                results.append(self.extend(part := token_ids[start : start + chunk], logits))
                bar.update(len(part))
        return np.concatenate(results) if logits == "all" else results[-1]
