"""Turns a prompt and its options into a generation request."""

from collections.abc import Mapping
from typing import Any

from op_table.errors import Error, FormatError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.runtime.cache.base import get_common_prefix_length
from ov_frontend.runtime.generation.chat_factory import ChatFactory, ChatOptions, Messages
from ov_frontend.runtime.generation.reasoning_constraint import ReasoningConstraint
from ov_frontend.runtime.generation.request import GenerationRequest
from ov_frontend.runtime.generation.sampling import Sampler
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.runtime.generation.structured_output import Constraint, ConstraintFactory
from ov_frontend.runtime.validation import validate_token_ids
from ov_frontend.text.chat.replies.parser import ReplyParser
from ov_frontend.text.stream import TextStream
from ov_frontend.text.tokenizer import Tokenizer


class RequestFactory:
    """`decoder_start_token_id` is None unless the model is an encoder-decoder."""

    def __init__(
        self, file: GGUFFile, tokenizer: Tokenizer, n_vocab: int, context: int, decoder_start_token_id: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._n_vocab = n_vocab
        self._context = context
        self._decoder_start_token_id = decoder_start_token_id
        self._defaults = GenerationSettings.from_file(file)
        self._banned_token_ids = _list_banned_tokens(file, n_vocab)
        self._constraints = ConstraintFactory(tokenizer, n_vocab, self._banned_token_ids)
        has_roles = decoder_start_token_id is None or "tokenizer.chat_template" in file.metadata
        self._chats = ChatFactory(file, tokenizer, n_vocab, self._constraints, has_roles)

    def tokenize_chat(self, messages: Messages, options: ChatOptions) -> list[int]:
        return self._chats.create_prompt(messages, options).token_ids

    def create_request(
        self, prompt: Any, options: Mapping[str, Any], is_chat: bool, needs_checkpoint: bool
    ) -> GenerationRequest:
        options = dict(options)
        chat_options = ChatOptions.pop_from(options) if is_chat else ChatOptions()
        chat_prompt = self._chats.create_prompt(prompt, chat_options) if is_chat else None
        token_ids = chat_prompt.token_ids if chat_prompt else self._tokenize_prompt(prompt)
        token_ids = validate_token_ids(token_ids, self._n_vocab, self._context)
        settings = self._defaults.apply_options(options)
        end_token_ids = self._tokenizer.end_tokens if settings.ignore_eos else ()
        banned_token_ids = [*self._banned_token_ids, *(end for end in end_token_ids if end < self._n_vocab)]
        start_token_ids = [] if self._decoder_start_token_id is None else [self._decoder_start_token_id]
        constraint: Constraint | ReasoningConstraint | None
        if chat_prompt:
            parser, constraint = self._chats.create_parser(chat_prompt, chat_options, settings)
        else:
            parser = ReplyParser(TextStream(self._tokenizer, settings.stop, continues_prompt=not start_token_ids))
            constraint = self._constraints.create_constraint(settings)
        request = GenerationRequest(
            start_token_ids or token_ids,
            settings,
            self._tokenizer,
            context=self._context + len(start_token_ids),
            sampler=Sampler(settings, self._tokenizer, self._n_vocab, banned_token_ids),
            is_chat=is_chat,
            parser=parser,
            constraint=constraint,
            encoder_token_ids=token_ids if start_token_ids else (),
        )
        if needs_checkpoint:
            request.checkpoint_length = self._measure_stable_prefix(prompt, token_ids, chat_options)
        return request

    def _tokenize_prompt(self, prompt: Any) -> Any:
        if not isinstance(prompt, str):
            return prompt
        token_ids = self._tokenizer.tokenize(prompt, parse_special=True)
        if token_ids[:2] == [self._tokenizer.bos] * 2 and self._tokenizer.add_bos:  # the text also starts with BOS
            del token_ids[0]
        return token_ids

    def _measure_stable_prefix(self, messages: Messages, token_ids: list[int], options: ChatOptions) -> int:
        """Return how many of `token_ids` the next turn's prompt will start with. A template may rewrite the end."""
        try:
            next_turn = [*messages, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
            return get_common_prefix_length(token_ids, self.tokenize_chat(next_turn, options))
        except Error:  # the template rejects such a turn
            return len(token_ids)


def _list_banned_tokens(file: GGUFFile, n_vocab: int) -> list[int]:
    suppressed = file.get_metadata("tokenizer.ggml.suppress_tokens", list, [])
    token_ids = [token_id for token_id in suppressed if token_id in range(n_vocab)]
    # Some files pad the output matrix with rows that have no token.
    token_ids += range(len(file.get_metadata("tokenizer.ggml.tokens", list, [])) or n_vocab, n_vocab)
    if len(set(token_ids)) == n_vocab:
        raise FormatError(f"{file.path}: tokenizer.ggml.suppress_tokens leaves no token to generate")
    return token_ids
