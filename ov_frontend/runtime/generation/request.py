"""The state of one reply while it is generated, and its result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from op_table.ggml.blocks import Array
from ov_frontend.runtime.generation.reasoning_constraint import ReasoningConstraint
from ov_frontend.runtime.generation.sampling import Sampler, TokenLogprob, compute_token_logprob
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.runtime.generation.structured_output import Constraint
from ov_frontend.text.chat.replies.calls import ReplyDelta, ToolCall
from ov_frontend.text.chat.replies.parser import ReplyParser
from ov_frontend.text.tokenizer import Tokenizer

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that came from the prefix cache
    prompt_seconds: float  # up to the first new token
    generated_tokens: int
    generation_seconds: float  # from the first new token to the last


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # the generated ids, without the end token
    finish_reason: FinishReason
    timings: Timings
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the entry of `stop` that ended the reply

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message in OpenAI's format."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.text or None, "tool_calls": [call.to_dict() for call in self.tool_calls]}
        return message

    def __str__(self) -> str:
        return self.text


class GenerationRequest:
    """In an encoder-decoder, the user's prompt is `encoder_token_ids`, and `prompt` is the decoder's start token.

    So its `context` and its repeat penalty do not count the user's prompt.
    """

    def __init__(
        self,
        prompt: list[int],
        settings: GenerationSettings,
        tokenizer: Tokenizer,
        *,
        context: int,
        sampler: Sampler,
        is_chat: bool,
        parser: ReplyParser,
        constraint: Constraint | ReasoningConstraint | None = None,
        encoder_token_ids: Sequence[int] = (),
    ) -> None:
        self.token_ids = list(prompt)  # the prompt, then the generated tokens
        self.prompt_length = len(prompt)
        self.encoder_token_ids = encoder_token_ids
        self.settings = settings
        self.is_chat = is_chat
        self.max_length = context if settings.max_tokens is None else min(context, len(prompt) + settings.max_tokens)
        self.checkpoint_length = 0  # the length at which to save a recurrent state for a later prompt
        self.pieces: list[str] = []  # the text that each sampled token released, with any tags
        self.logprobs: list[TokenLogprob] = []
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self.max_length else None
        self._end_token_ids = tokenizer.end_tokens
        self._constraint = constraint
        self._sampler = sampler
        self._parser = parser
        self._timestamps: list[float] = []  # of the start, then of each token
        self._cached_token_count = 0

    @property
    def user_prompt_length(self) -> int:
        return len(self.encoder_token_ids) or self.prompt_length

    @property
    def deltas(self) -> list[ReplyDelta]:
        """The parsed output so far. The list only grows."""
        return self._parser.deltas

    def record_start(self, cached_token_count: int) -> None:
        self._cached_token_count = cached_token_count
        self._timestamps = [time.perf_counter()]

    def sample_next_token(self, logits: Array) -> str:
        """Sample and append a token, and return the text that is now final."""
        scores = logits if self.settings.logprobs is None else logits.copy()
        if self._constraint:
            scores = self._constraint.mask_logits(scores)
        token_id = self._sampler.sample_token(scores, self.token_ids)
        is_end = token_id in self._end_token_ids
        piece = ""
        if not is_end:
            if self._constraint:
                self._constraint.accept_token(token_id)
            self.token_ids.append(token_id)
            piece = self._parser.push_token(token_id)
            if self.settings.logprobs is not None:
                self.logprobs.append(compute_token_logprob(logits, token_id, self.settings.logprobs))
        if is_end or self._parser.is_stopped or len(self.token_ids) >= self.max_length:
            piece += self._parser.finish_reply()
            self.finish_reason = "stop" if is_end or self._parser.is_stopped else "length"
        self.pieces.append(piece)
        self._timestamps.append(time.perf_counter())
        return piece

    def create_reply(self) -> Reply:
        assert self.finish_reason
        token_ids = self.token_ids[self.prompt_length :]
        timestamps = self._timestamps or [0.0, 0.0]
        timings = Timings(
            self.user_prompt_length,
            self._cached_token_count,
            prompt_seconds=timestamps[1] - timestamps[0],
            generated_tokens=len(token_ids),
            generation_seconds=timestamps[-1] - timestamps[1],
        )
        logprobs = None if self.settings.logprobs is None else self.logprobs
        text, reasoning = self._parser.join_deltas("text"), self._parser.join_deltas("reasoning")
        return Reply(
            text,
            token_ids,
            self.finish_reason,
            timings,
            logprobs,
            reasoning,
            list(self._parser.tool_calls),
            self._parser.stop_string,
        )
