"""The format of a model's replies, and the part of a reply that its prompt has opened."""

from dataclasses import astuple
from enum import Enum, auto
from itertools import cycle

from ov_frontend.text.chat.replies.call_formats import HERMES, select_call_formats
from ov_frontend.text.chat.replies.message_formats import select_message_format
from ov_frontend.text.chat.replies.scanner import TagTokens
from ov_frontend.text.tokenizer import Tokenizer

_MAX_TAG_TOKENS = 64


class ReplyStart(Enum):
    TURN = auto()  # the model may reason, or not
    REASONING = auto()
    AFTER_REASONING = auto()
    TEXT = auto()  # after a tag that opens the text
    CONTINUATION = auto()  # inside the text


class ReplyFormat:
    """`has_default_tools` is whether the prompt describes tools in the Hermes format, since the template does not."""

    def __init__(self, template_source: str, tokenizer: Tokenizer, has_default_tools: bool = False) -> None:
        self._tokenizer = tokenizer
        special_tokens = tokenizer.special_tokens
        has_think_token = any(token.text == "<think>" for token in special_tokens.by_descending_length)
        self.messages = select_message_format(template_source, has_think_token)
        self.calls = select_call_formats(template_source) + ((HERMES,) if has_default_tools else ())
        self.tokens = TagTokens(special_tokens, _list_strings((astuple(self.messages), *map(astuple, self.calls))))

    def find_reply_start(self, prompt: list[int], continued_text: str = "") -> ReplyStart:
        """`continued_text` is the content of a last assistant message, with which `prompt` ends."""
        messages = self.messages
        text = self._decode_tail(prompt, _MAX_TAG_TOKENS + len(continued_text.encode()))
        continued_text = continued_text.strip()
        is_opened = text.removesuffix(continued_text).rstrip().endswith(messages.reasoning_starts)
        is_closed = any(end in continued_text for end in messages.reasoning_ends)
        if (is_opened or continued_text.startswith(messages.reasoning_starts)) and not is_closed:
            return ReplyStart.REASONING
        if continued_text and not continued_text.endswith(messages.reasoning_ends):
            return ReplyStart.CONTINUATION
        if text.endswith(messages.reasoning_ends) and not text.endswith(messages.text_ends):
            return ReplyStart.AFTER_REASONING
        return ReplyStart.TEXT if text.endswith(messages.text_starts) else ReplyStart.TURN

    def tokenize_reasoning_end(self, prompt: list[int]) -> list[int]:
        """Return the tag that closes the reasoning that `prompt` opens."""
        text = self._decode_tail(prompt, _MAX_TAG_TOKENS)
        pairs = zip(self.messages.reasoning_starts, cycle(self.messages.reasoning_ends))
        end = next(end for start, end in pairs if text.endswith(start))
        return self._tokenizer.tokenize(end, add_special=False, parse_special=True)

    def _decode_tail(self, prompt: list[int], token_count: int) -> str:
        return b"".join(map(self._tokenizer.token_to_piece, prompt[-token_count:])).decode(errors="replace").rstrip()


def _list_strings(value: object) -> list[str]:
    if isinstance(value, tuple):
        return [text for item in value for text in _list_strings(item)]
    return [value] if isinstance(value, str) else []
