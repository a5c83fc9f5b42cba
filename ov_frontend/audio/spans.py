"""Spans of tokens between two frames of an audio window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ov_frontend.audio.search import Hypothesis
from ov_frontend.audio.vocabulary import WhisperVocabulary


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


def join_spans(spans: Sequence[Span]) -> Span:
    tokens = sum((span.tokens for span in spans), ())
    logprobs = sum((span.logprobs for span in spans), ())
    return Span(spans[0].start, spans[-1].end, tokens, logprobs)


def split_at_timestamps(
    hypothesis: Hypothesis, vocabulary: WhisperVocabulary, n_frames: int
) -> tuple[list[Span], Span | None]:
    """Return the spans of `hypothesis` that end with a timestamp, and the trailing open span, if any."""
    closed_spans = []
    open_span = None
    for token, logprob in zip(hypothesis.tokens, hypothesis.logprobs, strict=True):
        frame = min(token - vocabulary.first_timestamp_id, n_frames)
        if token < vocabulary.end_id:
            open_span = open_span or Span(0, n_frames)
            open_span = replace(open_span, tokens=(*open_span.tokens, token), logprobs=(*open_span.logprobs, logprob))
        elif frame >= 0 and open_span and open_span.tokens:
            closed_spans.append(replace(open_span, end=frame))
            open_span = None
        elif frame >= 0:
            open_span = Span(frame, n_frames)
    # A span that starts after the end of the audio is a hallucination.
    closed_spans = [span for span in closed_spans if span.start < n_frames]
    return closed_spans, open_span if open_span and open_span.start < n_frames else None
