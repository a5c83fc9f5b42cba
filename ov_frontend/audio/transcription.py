"""Whisper's transcription loop: encode a window, generate its text, and advance to the end of that text."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.audio import alignment
from ov_frontend.audio.languages import LANGUAGES_WITHOUT_SPACES
from ov_frontend.audio.mel import compute_log_mel
from ov_frontend.audio.search import Hypothesis, Network, TokenSearch, log_softmax
from ov_frontend.audio.spans import Span, join_spans, split_at_timestamps
from ov_frontend.audio.transcript import Segment, Word
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.audio.windows import AudioWindow

# Whisper's default thresholds.
_MIN_MEAN_LOGPROB = -1.0
_MAX_COMPRESSION_RATIO = 2.4
_MAX_CONTEXT_TEMPERATURE = 0.5
# If the speech probability is below this fraction of 1 - no_speech_threshold, even high-probability text is a
# hallucination, such as "Thank you."
_MIN_SPEECH_PROBABILITY_RATIO = 1 / 2
_END_MARGIN_FRAMES = 50  # a word this close to the end of a window may be truncated
_MIN_REMAINDER_FRAMES = 15  # a shorter remainder after the last segment cannot contain a word


@dataclass(frozen=True)
class TranscriptionOptions:
    """The options of one transcription. `SpeechModel.transcribe` documents them."""

    language: str | None
    translate: bool
    initial_prompt: str
    timestamps: bool
    word_timestamps: bool
    beam_size: int
    temperatures: Sequence[float]
    no_speech_threshold: float
    carry_context: bool
    seed: int


class Transcriber:
    def __init__(
        self, network: Network, vocabulary: WhisperVocabulary, filters: Array, options: TranscriptionOptions
    ) -> None:
        self._network = network
        self._vocabulary = vocabulary
        self._filters = filters
        self._options = options
        self._search = TokenSearch(network, vocabulary, options.beam_size, options.seed)
        self._known_language = options.language if vocabulary.is_multilingual else "en"
        self.language = self._known_language or "en"
        prompt = options.initial_prompt.strip()
        self._context = vocabulary.encode_text(f" {prompt}") if prompt else []

    def transcribe_windows(self, window: AudioWindow) -> Iterator[list[Segment]]:
        """Yield the segments of each window, after advancing `window` past them."""
        while window.n_frames >= (_MIN_REMAINDER_FRAMES if window.start else 1):
            spans, n_consumed = self._transcribe_window(window)
            if spans and not self._options.timestamps:
                spans = [join_spans(spans)]
            needs_alignment = spans and self._options.word_timestamps
            words_by_span = self._align_words(spans, window) if needs_alignment else [[] for _ in spans]
            segments = [
                self._build_segment(span, words, window) for span, words in zip(spans, words_by_span, strict=True)
            ]
            window.advance_frames(n_consumed)
            yield segments

    def _transcribe_window(self, window: AudioWindow) -> tuple[list[Span], int]:
        """Return the spans of `window`, and the number of frames consumed."""
        if window.is_silent:
            return [], window.n_frames
        self._network.encode_audio(compute_log_mel(window.get_samples(), self._filters))
        # Timestamps are required to determine where the next window starts.
        hypothesis, temperature = self._generate_with_fallback(self._options.timestamps or not window.is_last)
        if not hypothesis.tokens:
            # A window of noise with a few words at its end is classified as no speech, so the end is decoded again.
            return [], window.n_frames - (0 if window.is_last else window.n_frames // 6)
        spans, n_consumed = self._select_complete_spans(hypothesis, window)
        spans = [span for span in spans if self._decode_text(span.tokens)]
        if spans:
            # The search limits the first timestamp, so the span can start long before the speech does.
            onset, _ = window.find_voiced_ranges(spans[0].start, spans[0].end)[0]
            spans[0] = replace(spans[0], start=max(spans[0].start, onset - _END_MARGIN_FRAMES // 2))
            self._known_language = self.language
            self._update_context(spans, is_reliable=temperature <= _MAX_CONTEXT_TEMPERATURE)
        return spans, n_consumed

    def _generate_with_fallback(self, timestamps: bool) -> tuple[Hypothesis, float]:
        """Return the first hypothesis that is probable and not repetitive, and the temperature that produced it.

        The hypothesis is empty if the window has no speech.
        """
        fallbacks = []
        threshold = self._options.no_speech_threshold
        context = self._context[1 - self._network.n_context // 2 :]
        for temperature in self._options.temperatures:
            prompt_context = context if temperature <= _MAX_CONTEXT_TEMPERATURE else []
            logits, max_tokens, no_speech_probability = self._prefill_prompt(prompt_context, timestamps)
            if no_speech_probability > threshold and context:  # on noise, the model repeats its context
                context = []
                logits, max_tokens, no_speech_probability = self._prefill_prompt(context, timestamps)
            if 1 - no_speech_probability < (1 - threshold) * _MIN_SPEECH_PROBABILITY_RATIO:
                return Hypothesis(), temperature
            hypothesis = self._search.generate_tokens(logits, max_tokens, temperature, timestamps)
            text = self._vocabulary.decode_bytes(hypothesis.tokens)
            is_repetitive = len(text) > _MAX_COMPRESSION_RATIO * len(zlib.compress(text))
            is_improbable = hypothesis.mean_logprob < _MIN_MEAN_LOGPROB
            if no_speech_probability > threshold and (is_repetitive or is_improbable):
                return Hypothesis(), temperature
            if not any(map(str.isalnum, self._decode_text(hypothesis.tokens))):
                break
            if not (is_repetitive or is_improbable):
                return hypothesis, temperature
            fallbacks.append((is_repetitive, hypothesis, temperature))
        # Log-probability favors degenerate text, so the first hypothesis that is not repetitive is preferred.
        return min(fallbacks, key=lambda attempt: attempt[0])[1:] if fallbacks else (Hypothesis(), 0)

    def _prefill_prompt(self, context: list[int], timestamps: bool) -> tuple[Array, int, float]:
        """Prefill the prompt, and return the next logits, the remaining token budget and the no-speech probability."""
        network = self._network
        vocabulary = self._vocabulary
        prefix = [vocabulary.previous_text_id, *context, vocabulary.start_id] if context else [vocabulary.start_id]
        if not self._known_language and context:  # the context would bias detection toward its language
            self._detect_language(self._start_sequence([vocabulary.start_id]))
        logits = self._start_sequence(prefix)
        if not self._known_language and not context:
            self._detect_language(logits)
        no_speech_probability = float(np.exp(log_softmax(logits[0])[vocabulary.no_speech_id]))
        if task_tokens := vocabulary.build_task_tokens(self.language, self._options.translate, timestamps):
            logits = network.decode_tokens([task_tokens], [0])
        return logits, network.n_context - len(prefix) - len(task_tokens), no_speech_probability

    def _start_sequence(self, tokens: list[int]) -> Array:
        self._network.reset_cache()
        return self._network.decode_tokens([tokens], [0])

    def _detect_language(self, logits: Array) -> None:
        tokens = self._vocabulary.language_ids
        self.language = max(tokens, key=lambda code: logits[0, tokens[code]])

    def _select_complete_spans(self, hypothesis: Hypothesis, window: AudioWindow) -> tuple[list[Span], int]:
        """Return the spans that are complete in `window`, and the frame at which the next window starts."""
        closed_spans, open_span = split_at_timestamps(hypothesis, self._vocabulary, window.n_frames)
        if (
            window.is_last
            and hypothesis.tokens[-1] == self._vocabulary.end_id
            and (open_span is None or open_span.tokens)
        ):
            return [*closed_spans, open_span] if open_span else closed_spans, window.n_frames
        if closed_spans and not window.is_last and closed_spans[-1].end > window.n_frames - _END_MARGIN_FRAMES:
            open_span = closed_spans.pop()
        if closed_spans:
            return closed_spans, closed_spans[-1].end
        return self._truncate_at_pause(open_span, window) if open_span and open_span.tokens else ([], window.n_frames)

    def _truncate_at_pause(self, span: Span, window: AudioWindow) -> tuple[list[Span], int]:
        """Truncate a `span` that fills its window at a pause, because no timestamp marks where to resume."""
        (words,) = self._align_words([span], window)
        ends = [0, *(word.end for word in words)]
        # The last word may be truncated, so only pauses before a word qualify. A later pause re-decodes less audio.
        pauses = [(word.start - ends[i], i) for i, word in enumerate(words) if word.start >= window.n_frames // 2]
        if not pauses:
            return [span], window.n_frames
        _, n_words = max(pauses)
        resume_frame = max(ends[n_words], words[n_words].start - _MIN_REMAINDER_FRAMES, 1)
        return [join_spans(words[:n_words])] if n_words else [], resume_frame

    def _update_context(self, spans: list[Span], is_reliable: bool) -> None:
        first_timestamp = self._vocabulary.first_timestamp_id
        for span in spans:
            self._context += [first_timestamp + span.start, *span.tokens, first_timestamp + span.end]
        carry_context = is_reliable and self._options.carry_context
        self._context = self._context[-self._network.n_context :] if carry_context else []

    def _align_words(self, spans: list[Span], window: AudioWindow) -> list[list[Span]]:
        vocabulary = self._vocabulary
        text_tokens = join_spans(spans).tokens
        prefix = [
            vocabulary.start_id,
            *vocabulary.build_task_tokens(self.language, self._options.translate, timestamps=False),
        ]
        # Each position attends to the audio of the token that it predicts, so the last one locates the end of the text.
        layers = self._network.compute_cross_attention([*prefix, *text_tokens][: self._network.n_context])
        frames = alignment.compute_start_frames(layer[:, len(prefix) - 1 :, : window.n_frames] for layer in layers)
        frames = np.pad(frames, (0, len(text_tokens) + 1 - len(frames)), "edge")
        uses_spaces = self._options.translate or self.language not in LANGUAGES_WITHOUT_SPACES
        words_by_span = []
        for span in spans:
            token_frames = frames.clip(span.start, span.end).tolist()
            words = []
            for start, end in alignment.find_word_ranges(span.tokens, vocabulary, uses_spaces):
                frame_range = _find_max_range(window.find_voiced_ranges(token_frames[start], token_frames[end]))
                words.append(Span(*frame_range, span.tokens[start:end], span.logprobs[start:end]))
            words_by_span.append(words)
            frames = frames[len(span.tokens) :]
        return words_by_span

    def _build_segment(self, span: Span, words: list[Span], window: AudioWindow) -> Segment:
        def get_times_and_text(span: Span) -> tuple[float, float, str]:
            return (
                window.frame_to_seconds(span.start),
                window.frame_to_seconds(span.end),
                self._decode_text(span.tokens),
            )

        timed_words = tuple(Word(*get_times_and_text(word), float(np.exp(word.logprobs).mean())) for word in words)
        return Segment(*get_times_and_text(span), span.tokens, timed_words)

    def _decode_text(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode_text(tokens).strip()


def _find_max_range(ranges: list[tuple[int, int]]) -> tuple[int, int]:
    return max(ranges, key=lambda frame_range: frame_range[1] - frame_range[0])
