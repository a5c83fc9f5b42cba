"""Generates the tokens for one audio window by greedy decoding, sampling or beam search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.audio.vocabulary import WhisperVocabulary

MAX_INITIAL_TIMESTAMP_FRAME = 50  # without this limit, the model tends to skip a window's first words


class Network(Protocol):
    n_frames: int
    n_context: int

    def encode_audio(self, mel: Array) -> None:
        """Encode `mel`, the window that subsequent calls attend to."""

    def reset_cache(self) -> None:
        """Clear the self-attention cache, leaving one empty sequence."""

    def decode_tokens(self, tokens: Sequence[Sequence[int]], parents: Sequence[int]) -> Array:
        """Form sequence i by appending `tokens[i]` to sequence `parents[i]`, and return the next-token logits."""

    def compute_cross_attention(self, tokens: Sequence[int]) -> Iterator[Array]:
        """Yield each layer's cross-attention weights for the full sequence `tokens`: [heads, tokens, frames]."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    total_logprob: float = 0

    def append_token(self, token: int, logprob: float) -> Hypothesis:
        return Hypothesis((*self.tokens, token), (*self.logprobs, logprob), self.total_logprob + logprob)

    @property
    def mean_logprob(self) -> float:
        return self.total_logprob / max(len(self.tokens), 1)


class TokenSearch:
    def __init__(self, network: Network, vocabulary: WhisperVocabulary, beam_size: int, seed: int) -> None:
        self._network = network
        self._vocabulary = vocabulary
        self._beam_size = beam_size
        self._rng = np.random.default_rng(seed)
        self._suppressed_ids = np.array(
            [*vocabulary.annotation_ids, *range(vocabulary.start_id, vocabulary.first_timestamp_id)]
        )

    def generate_tokens(self, logits: Array, max_tokens: int, temperature: float, timestamps: bool) -> Hypothesis:
        """Generate up to `max_tokens` tokens from a prompt's `logits`. The result includes the end token, if any."""
        beam_width = self._beam_size if temperature == 0 else 1
        active = [Hypothesis()]
        finished = []
        while True:
            candidates = []
            for parent, (hypothesis, row_logits) in enumerate(zip(active, logits, strict=True)):
                logprobs = self._compute_logprobs(row_logits, hypothesis.tokens, timestamps)
                for token in self._select_tokens(logprobs, beam_width, temperature):
                    candidates.append((hypothesis.append_token(token, float(logprobs[token])), parent))
            active = []
            parents = []
            for hypothesis, parent in sorted(candidates, key=lambda candidate: -candidate[0].total_logprob):
                if hypothesis.tokens[-1] == self._vocabulary.end_id:
                    finished.append(hypothesis)
                else:
                    active.append(hypothesis)
                    parents.append(parent)
                if len(active) == beam_width:
                    break
            if len(finished) >= beam_width or not active or len(active[0].tokens) >= max_tokens:
                return max(finished or active, key=lambda hypothesis: hypothesis.mean_logprob)
            logits = self._network.decode_tokens([hypothesis.tokens[-1:] for hypothesis in active], parents)

    def _select_tokens(self, logprobs: Array, beam_width: int, temperature: float) -> list[int]:
        if temperature > 0:
            cumulative_weights = np.exp((logprobs.astype("f8") - logprobs.max()) / temperature).cumsum()
            return [int(np.searchsorted(cumulative_weights, self._rng.random() * cumulative_weights[-1], side="right"))]
        if beam_width == 1:
            return [int(logprobs.argmax())]
        # Select `beam_width` + 1 tokens, because one of them can be the end token.
        top_ids = np.argpartition(logprobs, -beam_width - 1)[-beam_width - 1 :]
        return top_ids[logprobs[top_ids] > -np.inf].tolist()

    def _compute_logprobs(self, logits: Array, tokens: Sequence[int], timestamps: bool) -> Array:
        """Return log-probabilities normalized over the tokens that may follow `tokens`. Modifies `logits` in place."""
        first_timestamp = self._vocabulary.first_timestamp_id
        logits[self._suppressed_ids] = -np.inf
        if not timestamps:
            logits[first_timestamp:] = -np.inf
            return log_softmax(logits)
        self._apply_timestamp_rules(logits, tokens)
        logprobs = log_softmax(logits)
        # Probability is spread over adjacent timestamps, so their sum is compared with the best text token.
        timestamp_probability = np.exp(logprobs[first_timestamp:]).sum()
        if timestamp_probability > np.exp(logprobs[:first_timestamp].max()):
            logprobs[:first_timestamp] = -np.inf
            logprobs[first_timestamp:] -= np.log(timestamp_probability)
        return logprobs

    def _apply_timestamp_rules(self, logits: Array, tokens: Sequence[int]) -> None:
        """Mask `logits` so that a segment is a timestamp, text and a later timestamp, and segments do not overlap."""
        first_timestamp = self._vocabulary.first_timestamp_id
        if not tokens:
            logits[:first_timestamp] = logits[first_timestamp + MAX_INITIAL_TIMESTAMP_FRAME + 1 :] = -np.inf
        elif tokens[-1] < first_timestamp:
            start_timestamp = next(token for token in reversed(tokens) if token >= first_timestamp)
            logits[first_timestamp : start_timestamp + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first_timestamp:
            logits[first_timestamp:] = -np.inf
        else:
            logits[: self._vocabulary.end_id] = logits[first_timestamp : tokens[-1]] = -np.inf


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
