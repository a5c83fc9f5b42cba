"""Samples the next token, in llama.cpp's order: bias, penalties, DRY, top-k, top-p, min-p, XTC, temperature."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from op_table.errors import InputError
from op_table.ggml.blocks import Array
from ov_frontend.runtime.generation.dry import apply_dry_penalty
from ov_frontend.runtime.generation.logit_bias import parse_logit_bias
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenLogprob:
    """From the model's distribution, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the most likely tokens, in descending order


class Sampler:
    def __init__(
        self, settings: GenerationSettings, tokenizer: Tokenizer, n_vocab: int, banned_token_ids: Iterable[int] = ()
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        biases = parse_logit_bias(settings.logit_bias, tokenizer, n_vocab)
        self._biased_token_ids = np.array(list(biases), int)
        self._biases = np.array(list(biases.values()), "f4")
        self._banned_token_ids = np.array(list(banned_token_ids), int)
        self._random = np.random.default_rng(settings.seed)

    def sample_token(self, logits: Array, previous_token_ids: list[int]) -> int:
        """Return a token id. It modifies `logits`, since a copy would double its time."""
        settings = self._settings
        logits.put(self._banned_token_ids, -np.inf)
        if len(self._biases):
            logits[self._biased_token_ids] += self._biases
            if logits.max() == -np.inf:
                raise InputError("logit_bias bans every token that can come next")
        self._apply_penalties(logits, previous_token_ids)
        if settings.dry_multiplier:
            apply_dry_penalty(logits, previous_token_ids, settings, self._tokenizer.token_to_piece)
        applies_xtc = settings.xtc_probability and self._random.random() < settings.xtc_probability
        if settings.temperature == 0 and not applies_xtc:
            return int(logits.argmax())

        # ndarray's methods avoid NumPy's Python wrappers, which are slow after a step has evicted the CPU's caches.
        candidates = find_top_tokens(logits, settings.top_k or len(logits))
        shifted = logits.take(candidates).astype("f8")
        shifted -= shifted[0]
        cumulative = np.exp(shifted).cumsum()
        count = int(cumulative.searchsorted(settings.top_p * cumulative[-1])) + 1
        if settings.min_p:
            count = min(count, int((-shifted).searchsorted(-math.log(settings.min_p), "right")))
        if applies_xtc:  # of the tokens that reach the threshold, only the least likely remains
            probabilities = np.exp(shifted[:count]) / cumulative[count - 1]
            start = max(0, int(((probabilities >= settings.xtc_threshold) & (probabilities > 0)).sum()) - 1)
            candidates = candidates[start:]
            shifted = shifted[start:] - shifted[start]
            count -= start
            if settings.temperature == 0:
                return int(candidates[0])
        cumulative = np.exp(shifted[:count] / settings.temperature).cumsum()
        return int(candidates[cumulative.searchsorted(self._random.random() * cumulative[-1])])

    def _apply_penalties(self, logits: Array, previous_token_ids: list[int]) -> None:
        settings = self._settings
        window = settings.repeat_last_n
        if window and (settings.repeat_penalty != 1 or settings.frequency_penalty or settings.presence_penalty):
            recent, counts = np.unique(previous_token_ids[-window if window > 0 else 0 :], return_counts=True)
            logits[recent] *= np.where(logits[recent] > 0, 1 / settings.repeat_penalty, settings.repeat_penalty)
            logits[recent] -= counts * settings.frequency_penalty + settings.presence_penalty


def find_top_tokens(logits: Array, count: int) -> Array:
    """Return the ids of the `count` largest logits, in descending order."""
    count = min(count, len(logits))
    # The top of a strided sample is a threshold that few logits pass, which avoids sorting the full vocabulary.
    sample = logits[:: max(1, math.isqrt(len(logits) // count) // 4)].copy()
    sample.partition(-count)
    (candidates,) = (logits >= sample[-count]).nonzero()
    return candidates.take((-logits.take(candidates)).argsort(kind="stable")[:count])


def compute_token_logprob(logits: Array, token_id: int, top_count: int) -> TokenLogprob:
    shifted = logits.astype("f8") - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = find_top_tokens(logits, top_count) if top_count else ()
    return TokenLogprob(token_id, float(logprobs[token_id]), {int(other): float(logprobs[other]) for other in top})
