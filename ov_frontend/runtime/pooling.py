"""Computes one row for each text, an embedding or its scores, with an encoder or a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from op_table.errors import InputError
from op_table.ggml.blocks import Array
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.pooling import Pooling
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.pooling import read_pooling_type
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.encoder import EncoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput

_ENCODER_BATCH_TOKENS = 512  # a larger batch is no faster, since its activations exceed the CPU's cache
_MAX_DECODER_BATCH_SIZE = 32  # each sequence takes a block of the KV cache, or a full recurrent state


class TokenizedText(NamedTuple):
    token_ids: list[int]
    second_segment_start: int | None = None  # the index at which the second text of a pair starts


class Pooler(ABC):
    """It is not thread-safe: callers hold the lock of the `Resource` that contains it."""

    def __init__(self, width: int) -> None:
        self.width = width

    @abstractmethod
    def split_into_batches(self, texts: Sequence[TokenizedText]) -> list[list[int]]:
        """Return the indices of the texts in each batch."""

    @abstractmethod
    def compute_rows(self, batch: Sequence[TokenizedText]) -> Array:
        """Return [texts, width] for one of the batches."""


class EncoderPooler(Pooler):
    def __init__(self, runner: EncoderRunner) -> None:
        super().__init__(runner.output_width)
        self.runner = runner

    def split_into_batches(self, texts: Sequence[TokenizedText]) -> list[list[int]]:
        max_tokens = _ENCODER_BATCH_TOKENS if self.runner.supports_batching else 0
        return list(_batch_by_length([len(text.token_ids) for text in texts], lambda length: max_tokens // length))

    def compute_rows(self, batch: Sequence[TokenizedText]) -> Array:
        sequences = [
            ScheduledSequence(SequenceState(), text.token_ids, 1, second_segment_start=text.second_segment_start)
            for text in batch
        ]
        return self.runner.run(StepInput(sequences)).logits


class DecoderPooler(Pooler):
    """The runner's graph ends before the output matrix, so its `logits` are hidden states or a classifier's scores."""

    def __init__(self, runner: DecoderRunner, pooling: Pooling, chunk: int) -> None:
        super().__init__(1 if pooling is Pooling.RANK else runner.info.n_vocab)
        self._runner = runner
        self._pooling = pooling
        self._chunk = chunk

    def split_into_batches(self, texts: Sequence[TokenizedText]) -> list[list[int]]:
        info = self._runner.info
        lengths = [len(self._select_token_ids(text)) for text in texts]
        max_size = _MAX_DECODER_BATCH_SIZE if info.supports_batching else 1
        batches = _batch_by_length(lengths, lambda length: min(self._chunk // length, max_size))
        if info.is_recurrent:  # a scan needs equal lengths
            return [list(group) for batch in batches for _, group in groupby(batch, lengths.__getitem__)]
        return list(batches)

    def compute_rows(self, batch: Sequence[TokenizedText]) -> Array:
        """The batch is a single text, or fits in one chunk."""
        token_lists = [self._select_token_ids(text) for text in batch]
        states = [SequenceState() for _ in batch]
        is_mean = self._pooling is Pooling.MEAN
        rows = np.zeros((len(batch), self._runner.info.n_vocab))
        for start in range(0, len(token_lists[0]), self._chunk):
            chunks = [token_ids[start : start + self._chunk] for token_ids in token_lists]
            counts = [len(chunk) if is_mean else 1 for chunk in chunks]
            outputs = self._runner.run(
                StepInput(list(map(ScheduledSequence, states, chunks, counts, strict=True)))
            ).logits
            rows = rows + np.add.reduceat(outputs, np.cumsum([0, *counts[:-1]]), dtype="f8") if is_mean else outputs
        if is_mean:
            rows = rows / [[len(token_ids)] for token_ids in token_lists]
        return rows if rows.shape[1] == self.width else _compute_first_label_probability(rows)

    def _select_token_ids(self, text: TokenizedText) -> list[int]:
        return text.token_ids[:1] if self._pooling is Pooling.CLS else text.token_ids  # the first attends to no other


def select_decoder_pooling(file: GGUFFile, reranks: bool) -> Pooling:
    """The default is the last token, since only that one attends to the full text."""
    pooling = read_pooling_type(Hyperparameters(file))
    if "cls.output.weight" not in file.tensors if reranks else pooling is Pooling.RANK:
        raise create_pooling_error(file.path, reranks)
    return Pooling.RANK if reranks else pooling or Pooling.LAST


def create_pooling_error(path: Path, reranks: bool) -> InputError:
    if reranks:
        return InputError(f"{path.name} has no classifier (cls.output.weight), so it cannot rerank")
    return InputError(f"{path.name} is a reranker: it can rerank, but not embed")


def _batch_by_length(lengths: list[int], get_batch_size: Callable[[int], int]) -> Iterator[list[int]]:
    """Yield batches of indices, longest first. `get_batch_size` takes the length of a batch's longest text."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        end = start + max(get_batch_size(lengths[order[start]]), 1)
        yield order[start:end]
        start = end


def _compute_first_label_probability(scores: Array) -> Array:
    """The labels are "yes" and "no". This runs on the host, since in 16 bits all relevant documents would tie at 1."""
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights[:, :1] / weights.sum(axis=1, keepdims=True)
