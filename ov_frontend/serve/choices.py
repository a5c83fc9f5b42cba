"""Formats the output deltas of one generation as a choice of a chat completion or a text completion."""

from abc import ABC, abstractmethod
from typing import Any

from ov_frontend.serve.worker import OutputDelta
from ov_frontend.text.chat.replies.calls import ReplyDelta
from ov_frontend.text.tokenizer import Tokenizer

type JSONObject = dict[str, Any]


class ChoiceFormatter(ABC):
    object_type: str
    chunk_object_type: str

    def __init__(self, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._has_logprobs = has_logprobs

    @abstractmethod
    def format_chunks(self, delta: OutputDelta) -> list[JSONObject]:
        """Return the choice objects for the next chunks of a streamed response."""

    @abstractmethod
    def format_complete_choice(self, delta: OutputDelta) -> JSONObject:
        """Return the choice object for a non-streamed response. `delta` holds all of the generation's tokens."""

    def _get_token_text(self, token: int) -> str:
        return self._tokenizer.token_to_piece(token).decode(errors="backslashreplace")


class TextChoiceFormatter(ChoiceFormatter):
    object_type = chunk_object_type = "text_completion"
    _text_offset = 0

    def format_chunks(self, delta: OutputDelta) -> list[JSONObject]:
        return [self.format_complete_choice(delta)]

    def format_complete_choice(self, delta: OutputDelta) -> JSONObject:
        logprobs: JSONObject = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for text, token_logprob in delta.tokens:
            if token_logprob:
                top_logprobs = {self._get_token_text(token): value for token, value in token_logprob.top.items()}
                row = self._get_token_text(token_logprob.token), token_logprob.logprob, top_logprobs, self._text_offset
                for column, value in zip(logprobs.values(), row, strict=True):
                    column.append(value)
            self._text_offset += len(text)
        return {
            "index": delta.choice_index,
            "text": "".join(output.text for output in delta.tokens),
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": delta.reply and delta.reply.finish_reason,
        }


class ChatChoiceFormatter(ChoiceFormatter):
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    _call_count = 0
    _has_sent_role = False

    def format_chunks(self, delta: OutputDelta) -> list[JSONObject]:
        messages = [self._format_part(part) for part in delta.parts]
        if not self._has_sent_role:
            self._has_sent_role = True
            messages[:1] = [{"role": "assistant"} | (messages[0] if messages else {"content": ""})]
        if not messages and (delta.reply or self._has_logprobs):
            messages = [{}]
        choices = [
            {"index": delta.choice_index, "delta": message, "logprobs": None, "finish_reason": None}
            for message in messages
        ]
        return [*choices[:-1], choices[-1] | self._format_status(delta)] if choices else []

    def format_complete_choice(self, delta: OutputDelta) -> JSONObject:
        assert delta.reply
        return {"index": delta.choice_index, "message": delta.reply.message} | self._format_status(delta)

    def _format_part(self, part: ReplyDelta) -> JSONObject:
        if part.type in ("reasoning", "text"):
            return {"content" if part.type == "text" else "reasoning_content": part.text}
        call: JSONObject = {"function": {"arguments": part.text}}
        if part.type == "tool_call":
            self._call_count += 1
            call = {"id": part.call_id, "type": "function", "function": {"name": part.text, "arguments": ""}}
        return {"tool_calls": [{"index": self._call_count - 1} | call]}

    def _format_status(self, delta: OutputDelta) -> JSONObject:
        reply = delta.reply
        has_calls = reply and reply.tool_calls and reply.finish_reason == "stop"
        finish_reason = "tool_calls" if has_calls else reply and reply.finish_reason
        return {"logprobs": self._format_logprobs(delta), "finish_reason": finish_reason}

    def _format_logprobs(self, delta: OutputDelta) -> JSONObject | None:
        def format_entry(token: int, logprob: float) -> JSONObject:
            return {
                "token": self._get_token_text(token),
                "logprob": logprob,
                "bytes": list(self._tokenizer.token_to_piece(token)),
            }

        content = [
            format_entry(token_logprob.token, token_logprob.logprob)
            | {"top_logprobs": [format_entry(*alternative) for alternative in token_logprob.top.items()]}
            for _, token_logprob in delta.tokens
            if token_logprob
        ]
        return {"content": content} if self._has_logprobs else None
