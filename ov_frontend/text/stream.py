"""Incremental detokenization of generated tokens."""

import codecs
from collections.abc import Mapping, Sequence

from op_table.errors import InputError
from ov_frontend.text.tokenizer import Tokenizer


class TextStream:
    """Decodes one reply, up to its first stop string. Control tokens produce no text, but match in a stop string.

    `continues_prompt` is true if the reply continues the prompt. Otherwise SentencePiece's leading space is removed.
    `tags` maps the ids of control tokens that a parser needs to the lone surrogate that each produces.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        continues_prompt: bool,
        tags: Mapping[int, str] | None = None,
    ) -> None:
        self._stop_strings = [stop] if isinstance(stop, str) else stop
        if not isinstance(self._stop_strings, Sequence) or not all(
            isinstance(text, str) and text for text in self._stop_strings
        ):
            raise InputError("stop must be a list of non-empty strings")
        tags = tags or {}
        self._placeholders = dict(tags)  # also for the control tokens that occur in a stop string
        self._stops_by_variant = {
            variant: text for text in self._stop_strings for variant in (text, self._replace_controls(text, tokenizer))
        }
        self._stop_strings = list(self._stops_by_variant)
        self._placeholder_deletions = {
            ord(text): None for token, text in self._placeholders.items() if token not in tags
        }
        self.stopped = False
        self.stop_string: str | None = None  # the one that matched
        self._token_to_piece = tokenizer.token_to_piece
        self._control_ids = tokenizer.special_tokens.control_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_leading_space = tokenizer.add_space_prefix and not continues_prompt
        self._buffer = ""

    def push_token(self, token: int) -> str:
        """Decode `token` and return the text that is final: complete characters that cannot begin a stop string."""
        piece = self._token_to_piece(token)
        placeholder = self._placeholders.get(token)
        if self.stopped or not piece or (token in self._control_ids and not placeholder):
            return ""
        if self._strip_leading_space and not placeholder:
            piece = piece.removeprefix(b" ")
            self._strip_leading_space = False
        text = self._consume_until_stop(placeholder or self._decoder.decode(piece))
        if not self._stop_strings:
            return text
        if not self.stopped:
            final_length = min([find_partial_match(text, stop) for stop in self._stop_strings])
            self._buffer = text[final_length:]
            text = text[:final_length]
        return text.translate(self._placeholder_deletions)

    def flush_text(self) -> str:
        """Return the buffered text at the end of the reply. An incomplete character becomes U+FFFD."""
        text = "" if self.stopped else self._consume_until_stop(self._decoder.decode(b"", final=True))
        return text.translate(self._placeholder_deletions)

    def _replace_controls(self, stop: str, tokenizer: Tokenizer) -> str:
        """Replace each control token in `stop` with a lone surrogate, which decoded text never contains."""
        for special in tokenizer.special_tokens.by_descending_length:
            if (special.is_control or special.id in self._placeholders) and special.text in stop:
                placeholder = self._placeholders.setdefault(special.id, chr(0xD800 + len(self._placeholders)))
                stop = stop.replace(special.text, placeholder)
        return stop

    def _consume_until_stop(self, new_text: str) -> str:
        text = self._buffer + new_text
        self._buffer = ""
        if matches := [(text.index(stop), stop) for stop in self._stop_strings if stop in text]:
            offset, variant = min(matches)
            self.stopped = True
            self.stop_string = self._stops_by_variant[variant]
            return text[:offset]
        return text


def find_partial_match(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`, or `len(text)` if there is none."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
