"""The perplexity of a text. docs/api.md describes the windows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from op_table.errors import InputError
from op_table.ggml.blocks import Array
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.sequence import Sequence
from ov_frontend.text.tokenizer import Tokenizer

_MAX_LOGITS_ROWS = 256  # bounds the memory for logits
_MIN_CONTEXT = 3  # the second half of a smaller window has no token to score


class Perplexity(NamedTuple):
    perplexity: float
    standard_error: float | None  # None if only one token is scored
    tokens: int
    scored_tokens: int


class _Window(NamedTuple):
    """Indices in the text's tokens. Those from `first_scored` to `end` are predicted from those since `start`."""

    start: int
    first_scored: int
    end: int


def measure_perplexity(
    text: str, tokenizer: Tokenizer, context: int, create_sequence: Callable[[], Sequence]
) -> Perplexity:
    token_ids = tokenizer.tokenize(text)
    if not text:
        raise InputError("the text is empty, so it has no perplexity")
    if len(token_ids) < 2:
        raise InputError(f"perplexity needs a text of at least 2 tokens, not {len(token_ids)}")
    if context < _MIN_CONTEXT:
        raise InputError(f"perplexity needs a context of at least {_MIN_CONTEXT} tokens, not {context}")
    windows = _split_into_windows(len(token_ids), context)
    losses: list[float] = []
    with create_progress_bar("Scoring", sum(end - start - 1 for start, _, end in windows), unit="token") as bar:
        for start, first_scored, end in windows:
            window_ids = token_ids[start:end]
            if tokenizer.add_bos:
                window_ids[0] = token_ids[0]
            sequence = create_sequence()
            for chunk in _split_into_chunks(0, first_scored - start - 1):
                sequence.extend(window_ids[chunk])
                bar.update(chunk.stop - chunk.start)
            for chunk in _split_into_chunks(len(sequence), len(window_ids) - 1):
                next_ids = window_ids[chunk.start + 1 : chunk.stop + 1]
                losses += map(_compute_loss, sequence.extend(window_ids[chunk], "all"), next_ids, strict=True)
                bar.update(len(next_ids))
    perplexity = float(np.exp(np.mean(losses)))
    standard_error = perplexity * float(np.std(losses, ddof=1) / len(losses) ** 0.5) if len(losses) > 1 else None
    return Perplexity(perplexity, standard_error, len(token_ids), len(losses))


def _split_into_windows(token_count: int, context: int) -> list[_Window]:
    half = context // 2
    if token_count >= 2 * context:  # the windows of llama-perplexity, which rejects a shorter text
        starts = range(0, token_count - context + 1, context)
        return [_Window(start, start + half + 1, start + context) for start in starts]
    windows = [_Window(0, 1, min(context, token_count))]
    while (first_scored := windows[-1].end) < token_count:
        start = first_scored - half - 1
        windows.append(_Window(start, first_scored, min(start + context, token_count)))
    return windows


def _split_into_chunks(start: int, end: int) -> Iterator[slice]:
    return (slice(index, min(index + _MAX_LOGITS_ROWS, end)) for index in range(start, end, _MAX_LOGITS_ROWS))


def _compute_loss(logits: Array, token_id: int) -> float:
    """Return the negative log-likelihood of `token_id`."""
    shifted = logits - logits.max()
    return float(np.log(np.exp(shifted).sum(dtype="f8")) - shifted[token_id])
