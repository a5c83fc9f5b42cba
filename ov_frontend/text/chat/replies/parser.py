"""The streaming parser that divides one reply's tokens into reasoning, text and tool calls."""

from collections.abc import Callable
from typing import Literal

from ov_frontend.text.chat.replies.call_formats import BARE_JSON, CallFormat
from ov_frontend.text.chat.replies.calls import CallBuilder, ReplyDelta, ToolCall, ToolSchemas
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from ov_frontend.text.chat.replies.scanner import MalformedCallError, Reader, Scanner, Tag
from ov_frontend.text.stream import TextStream


class ReplyParser:
    """Passes the text of `stream` through unchanged, for a reply that has no tags."""

    def __init__(self, stream: TextStream) -> None:
        self.deltas: list[ReplyDelta] = []
        self.tool_calls: list[ToolCall] = []
        self._stream = stream

    @property
    def is_stopped(self) -> bool:
        return self._stream.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

    def push_token(self, token_id: int) -> str:
        """Parse a token, which may append to `deltas`. Return the decoded text that was parsed, with any tags."""
        return self._parse_text(self._stream.push_token(token_id), is_last=False)

    def finish_reply(self) -> str:
        """Parse the buffered text. An incomplete tag or call becomes text."""
        return self._parse_text(self._stream.flush_text(), is_last=True)

    def join_deltas(self, delta_type: Literal["reasoning", "text"]) -> str:
        return "".join(delta.text for delta in self.deltas if delta.type == delta_type)

    def _parse_text(self, text: str, is_last: bool) -> str:
        if text:
            self.deltas.append(ReplyDelta("text", text))
        return text


class ChatReplyParser(ReplyParser):
    """Recognizes calls to the functions in `schemas`. Without `allows_parallel_calls`, the first call ends the reply.

    If `is_constrained`, only the reasoning is parsed until `start_constrained_text` or `start_unconstrained_text`.
    """

    def __init__(
        self,
        stream: TextStream,
        reply_format: ReplyFormat,
        start: ReplyStart,
        schemas: ToolSchemas,
        *,
        allows_parallel_calls: bool = True,
        is_constrained: bool = False,
    ) -> None:
        super().__init__(stream)
        self.is_reasoning = False
        self._format = reply_format
        self._schemas = schemas
        self._allows_parallel_calls = allows_parallel_calls
        self._scanner = Scanner(reply_format.tokens)
        remove_placeholders = reply_format.tokens.remove_placeholders
        self._reasoning = _TextWriter("reasoning", self.deltas, remove_placeholders)
        self._text = _TextWriter("text", self.deltas, remove_placeholders)
        self._text.is_enabled = not is_constrained  # only whitespace and tags can precede the constrained text
        self._reader = self._read_reply(start)
        next(self._reader)

    @property
    def is_stopped(self) -> bool:
        return self._stream.stopped or (bool(self.tool_calls) and not self._allows_parallel_calls)

    def start_constrained_text(self, is_call: bool) -> None:
        """Parse the remaining tokens as verbatim text or, if `is_call`, as one call in bare JSON."""
        self._scanner = Scanner(self._format.tokens)
        self._text = _TextWriter("text", self.deltas, self._format.tokens.expand_placeholders)
        self._reader = self._read_constrained_text(is_call)

    def start_unconstrained_text(self) -> None:
        self._text.is_enabled = True

    def _parse_text(self, text: str, is_last: bool) -> str:
        self._scanner.text += text
        self._scanner.is_finished = is_last
        next(self._reader, None)
        return self._format.tokens.expand_placeholders(text)

    def _read_reply(self, start: ReplyStart) -> Reader[None]:
        scanner = self._scanner
        messages = self._format.messages
        calls = {call.first_pattern: call for call in self._format.calls if self._schemas}
        # A message's tags are recognized before its text. Inside the text, only control tokens are unambiguous.
        message_tags = (*messages.reasoning_starts, *messages.text_starts, *messages.text_ends, *messages.separators)
        inline_tags = (
            *filter(scanner.tokens.starts_with_control_token, (*message_tags, *calls)),
            *(pattern for pattern, call in calls.items() if not call.is_anchored),
        )
        is_in_text = start in (ReplyStart.TEXT, ReplyStart.CONTINUATION)
        expects_text_end = is_in_text
        if start not in (ReplyStart.TURN, ReplyStart.CONTINUATION):
            self._text.mark_tag()
        if start is ReplyStart.REASONING:
            expects_text_end = yield from self._read_reasoning()
        while True:
            tag = None
            if not is_in_text:
                self._text.write_text((yield from scanner.read_whitespace()))
                tag = yield from scanner.match_tag(*message_tags, *calls)
            patterns = inline_tags + messages.text_ends if expects_text_end else inline_tags
            if not (tag := tag or (yield from scanner.read_until_tag(patterns, self._text.write_text))):
                return self._text.flush_whitespace()
            if tag.pattern in calls:
                is_in_text = not (yield from self._read_calls(calls[tag.pattern], tag))
                continue
            self._text.mark_tag()
            is_in_text = expects_text_end = tag.pattern in messages.text_starts
            if tag.pattern in messages.reasoning_starts:
                expects_text_end = yield from self._read_reasoning()

    def _read_reasoning(self) -> Reader[bool]:
        """Return whether the tag that ends the reasoning also opens the text."""
        messages = self._format.messages
        self.is_reasoning = True
        self._reasoning.mark_tag()
        tag = yield from self._scanner.read_until_tag(messages.reasoning_ends, self._reasoning.write_text)
        self._reasoning.write_text("\n")  # separates it from any later reasoning
        self.is_reasoning = False
        return tag is not None and tag.pattern in messages.text_starts

    def _read_calls(self, call_format: CallFormat, tag: Tag | None) -> Reader[bool]:
        """Read a section of calls whose first tag is `tag`. Return False if one is malformed, and so became text."""
        scanner = self._scanner
        while tag:
            call = CallBuilder(tag.name, self._schemas, self.deltas.append)
            try:
                yield from call_format.arguments.read_arguments(scanner, call)
                self.tool_calls.append(call.finish_call())
            except MalformedCallError:
                # Scanning resumes after this text, so that a call quoted in a truncated argument is not made.
                self._text.write_text(scanner.text[tag.start : scanner.position])
                return False
            self._text.mark_tag()
            yield from self._skip_closing_tag(call_format.end)
            tag = yield from scanner.match_tag(f" {call_format.separator} {call_format.start}".replace("  ", " "))
        yield from self._skip_closing_tag(call_format.section_end)
        return True

    def _skip_closing_tag(self, pattern: str) -> Reader[None]:
        """Consume `pattern` if it is next, or the part of it with which the reply ends."""
        scanner = self._scanner
        if not pattern or (yield from scanner.match_tag(f" {pattern}")) or not scanner.is_finished:
            return
        if scanner.tokens.compile_pattern(f" {pattern}").match(scanner.text, scanner.position, partial=True):
            scanner.position = len(scanner.text)

    def _read_constrained_text(self, is_call: bool) -> Reader[None]:
        if is_call and (tag := (yield from self._scanner.match_tag(" {"))):
            yield from self._read_calls(BARE_JSON, tag)
        yield from self._scanner.read_until_tag((), self._text.write_text)
        self._text.flush_whitespace()


class _TextWriter:
    """Appends deltas of one type, without the whitespace between a tag and the start or end of the whole text."""

    def __init__(
        self, delta_type: Literal["reasoning", "text"], deltas: list[ReplyDelta], convert: Callable[[str], str]
    ) -> None:
        self._type: Literal["reasoning", "text"] = delta_type
        self._deltas = deltas
        self._convert = convert
        self.is_enabled = True
        self._whitespace = ""
        self._is_empty = True
        self._follows_tag = False

    def mark_tag(self) -> None:
        self._follows_tag = True

    def write_text(self, text: str) -> None:
        if not self.is_enabled:
            return
        text = self._whitespace + self._convert(text)
        body = text.rstrip()
        self._whitespace = text[len(body) :]
        if not body:
            return
        if self._is_empty and self._follows_tag:
            start = len(body) - len(body.lstrip())
            body = body[body.rfind("\n", 0, start) + 1 or start :]  # keeps the first line's indentation
        self._is_empty = self._follows_tag = False
        self._deltas.append(ReplyDelta(self._type, body))

    def flush_whitespace(self) -> None:
        if self._whitespace and not self._follows_tag:
            self._deltas.append(ReplyDelta(self._type, self._whitespace))
