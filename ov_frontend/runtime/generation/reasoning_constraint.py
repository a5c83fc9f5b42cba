"""Applies a constraint to a chat reply's text, which starts after any reasoning."""

import re
from collections import defaultdict
from enum import Enum, auto
from functools import cached_property
from itertools import product

import numpy as np

from op_table.ggml.blocks import Array
from ov_frontend.runtime.generation.structured_output import Constraint
from ov_frontend.text.chat.replies.parser import ChatReplyParser
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from ov_frontend.text.tokenizer import Tokenizer

_WHITESPACE = ("", " ", "\n\n", "\n")


class _Part(Enum):
    TAGS = auto()  # before the reasoning, or between it and the text
    REASONING = auto()
    TEXT = auto()
    CALLS = auto()


class TagVocabulary:
    """Finds the tokens that spell a format's tags. Texts are encoded as the parser scans them, with placeholders."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int, reply_format: ReplyFormat) -> None:
        self.format = reply_format
        self.end_token_ids = [token_id for token_id in tokenizer.end_tokens if token_id < n_vocab]
        self.special_token_ids = tokenizer.special_tokens.ids
        self._tokenizer = tokenizer
        self._n_vocab = n_vocab

    def encode_tag(self, text: str) -> bytes:
        return self.format.tokens.insert_placeholders(text).encode(errors="surrogatepass")

    def find_prefix_tokens(self, text: bytes) -> dict[int, bytes]:
        """Return the piece of each token with which `text` can start, by token id."""
        prefixes = (text[:end] for end in range(1, len(text) + 1))
        return {token_id: prefix for prefix in prefixes for token_id in self._ids_by_piece.get(prefix, ())}

    @cached_property
    def _ids_by_piece(self) -> dict[bytes, list[int]]:
        excluded = self._tokenizer.special_tokens.control_ids | self._tokenizer.end_tokens
        ids_by_piece = defaultdict(list)
        for token_id in range(min(self._n_vocab, len(self._tokenizer.vocabulary.tokens))):
            if placeholder := self.format.tokens.placeholders.get(token_id):
                ids_by_piece[self.encode_tag(placeholder)].append(token_id)
            elif token_id not in excluded:
                ids_by_piece[self._tokenizer.token_to_piece(token_id)].append(token_id)
        return ids_by_piece


class ReasoningConstraint:
    """Also allows the tags that open reasoning and, if `allows_calls`, those that open unconstrained tool calls.

    `is_call` is whether `constraint` describes a call, instead of text.
    """

    def __init__(
        self,
        constraint: Constraint,
        parser: ChatReplyParser,
        vocabulary: TagVocabulary,
        start: ReplyStart,
        *,
        is_call: bool,
        allows_calls: bool,
    ) -> None:
        self._constraint = constraint
        self._parser = parser
        self._vocabulary = vocabulary
        self._is_call = is_call
        self._allows_calls = allows_calls
        self._part = _Part.REASONING if start is ReplyStart.REASONING else _Part.TAGS
        self._openings = self._list_openings(start)
        self._tag_text = b""  # the prefix of an opening that has been generated
        self._tag_pieces: dict[int, bytes] = {}  # the tokens that extend it

    def mask_logits(self, logits: Array) -> Array:
        if self._part is _Part.REASONING and not self._parser.is_reasoning:
            self._part = _Part.TAGS
            self._openings = self._list_openings(ReplyStart.AFTER_REASONING)
            self._tag_text = b""
        match self._part:
            case _Part.TAGS:
                return self._mask_before_text(logits)
            case _Part.REASONING:
                masked = logits.copy()
                masked[self._vocabulary.end_token_ids] = -np.inf  # a reply that ends here would have no text
                return masked
            case _Part.TEXT:
                return self._constraint.mask_logits(logits)
            case _Part.CALLS:
                return logits

    def accept_token(self, token_id: int) -> None:
        """Call this before the parser receives `token_id`."""
        if self._part is _Part.TAGS:
            if piece := self._tag_pieces.get(token_id):
                self._tag_text += piece
                self._part = self._openings.get(self._tag_text, _Part.TAGS)
                if self._part is _Part.CALLS:
                    self._parser.start_unconstrained_text()
                return
            self._part = _Part.TEXT
            self._parser.start_constrained_text(self._is_call)
        if self._part is _Part.TEXT:
            self._constraint.accept_token(token_id)

    def _mask_before_text(self, logits: Array) -> Array:
        self._tag_pieces = {
            token_id: piece
            for opening in self._openings
            if opening.startswith(self._tag_text)
            for token_id, piece in self._vocabulary.find_prefix_tokens(opening[len(self._tag_text) :]).items()
        }
        if self._tag_text.strip() and self._tag_text not in self._openings:  # inside a tag
            masked = np.full_like(logits, -np.inf)
        else:
            masked = self._constraint.mask_logits(logits)
            # Only the model's first choice can open a tag, so the mask never pushes it out of the constraint.
            best_id = int(logits.argmax())
            is_ordinary_text = masked[best_id] > -np.inf and best_id not in self._vocabulary.special_token_ids
            piece = None if is_ordinary_text else self._tag_pieces.get(best_id)
            self._tag_pieces = {best_id: piece} if piece else {}
        masked[list(self._tag_pieces)] = logits[list(self._tag_pieces)]
        return masked

    def _list_openings(self, start: ReplyStart) -> dict[bytes, _Part]:
        """Return each text that may precede the constrained text, with the part that follows it."""
        if start in (ReplyStart.TEXT, ReplyStart.CONTINUATION):
            return {}
        messages = self._vocabulary.format.messages
        parts = dict.fromkeys(messages.text_starts[:1], _Part.TAGS)
        if start is ReplyStart.TURN:
            parts |= dict.fromkeys(messages.reasoning_starts[:1], _Part.REASONING)
        if self._allows_calls:
            message_tags = [tag.lstrip() for tag in (*messages.text_starts[:1], *messages.reasoning_starts[:1])]
            for call_format in self._vocabulary.format.calls:
                tag = re.split(r"[ $]", call_format.first_pattern)[0]
                if len(tag) > 1 and not any(other.startswith(tag) for other in message_tags):
                    parts[tag] = _Part.CALLS
        openings = dict.fromkeys(_WHITESPACE[1:] if start is ReplyStart.AFTER_REASONING else (), _Part.TAGS)
        for separator, whitespace, tag in product(("", *messages.separators), _WHITESPACE, parts):
            openings[separator + whitespace + tag] = parts[tag]
        return {self._vocabulary.encode_tag(text): part for text, part in openings.items()}
