"""Creates the parts of a chat's request: its prompt, its reply parser and its constraint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from op_table.errors import InputError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.runtime.generation.reasoning_constraint import ReasoningConstraint, TagVocabulary
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.runtime.generation.structured_output import ConstraintFactory
from ov_frontend.text.chat.dialects import ignores_tools
from ov_frontend.text.chat.messages import get_continued_text, normalize_messages
from ov_frontend.text.chat.reasoning_effort import build_effort_variables
from ov_frontend.text.chat.replies.parser import ChatReplyParser, ReplyParser
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.chat.tools import build_forced_call_schema, get_tool_schemas
from ov_frontend.text.stream import TextStream
from ov_frontend.text.tokenizer import Tokenizer

type Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    template_args: Mapping[str, Any] | None = None
    chat_template: str | None = None

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        return cls(**{field.name: options.pop(field.name, None) for field in fields(cls)})

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]] | None:
        return None if self.tool_choice == "none" else self.tools


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    vocabulary: TagVocabulary
    start: ReplyStart
    is_continued: bool


class ChatFactory:
    def __init__(
        self, file: GGUFFile, tokenizer: Tokenizer, n_vocab: int, constraints: ConstraintFactory, has_roles: bool
    ) -> None:
        self._name = file.path.name
        self._tokenizer = tokenizer
        self._constraints = constraints
        self._has_roles = has_roles
        self._template = ChatTemplate(file, tokenizer)
        self._get_vocabulary = lru_cache(4)(
            lambda source, has_default_tools: TagVocabulary(
                tokenizer, n_vocab, ReplyFormat(source, tokenizer, has_default_tools)
            )
        )

    def create_prompt(self, messages: Messages, options: ChatOptions) -> ChatPrompt:
        source = self._template.select_source(options.chat_template, bool(options.offered_tools))
        vocabulary = self._get_vocabulary(source, bool(options.offered_tools) and ignores_tools(source))
        reply_format = vocabulary.format
        variables = build_effort_variables(options.reasoning_effort, source, reply_format.messages.effort_levels)
        token_ids = self._tokenize_messages(messages, options, variables)
        continued_text = get_continued_text(messages, options.template_args) or ""
        start = reply_format.find_reply_start(token_ids, continued_text)
        if start is ReplyStart.REASONING and options.reasoning_effort == "none" and not continued_text:
            token_ids += reply_format.tokenize_reasoning_end(token_ids)  # the template has no switch
            start = ReplyStart.AFTER_REASONING
        return ChatPrompt(token_ids, vocabulary, start, bool(continued_text))

    def create_parser(
        self, prompt: ChatPrompt, options: ChatOptions, settings: GenerationSettings
    ) -> tuple[ReplyParser, ReasoningConstraint | None]:
        """Return the reply's parser, and the constraint that follows that parser's state."""
        schemas = get_tool_schemas(options.offered_tools)
        if call_schema := build_forced_call_schema(options.tool_choice, schemas):
            settings = replace(settings, response_format=call_schema, grammar=None, regex=None, stop=())
        constraint = self._constraints.create_constraint(settings)
        reply_format = prompt.vocabulary.format
        has_tags = bool(schemas or constraint or reply_format.messages.has_tags)
        placeholders = reply_format.tokens.placeholders if has_tags else {}
        stream = TextStream(self._tokenizer, settings.stop, continues_prompt=prompt.is_continued, tags=placeholders)
        if not has_tags:
            return ReplyParser(stream), None
        parser = ChatReplyParser(
            stream,
            reply_format,
            prompt.start,
            schemas,
            allows_parallel_calls=options.parallel_tool_calls is not False,
            is_constrained=bool(constraint),
        )
        if not constraint:
            return parser, None
        is_call = bool(call_schema)
        return parser, ReasoningConstraint(
            constraint,
            parser,
            prompt.vocabulary,
            prompt.start,
            is_call=is_call,
            allows_calls=bool(schemas) and not is_call,
        )

    def _tokenize_messages(self, messages: Messages, options: ChatOptions, variables: dict[str, Any]) -> list[int]:
        """For T5 without a template, the prompt is the messages' texts, one per line."""
        template_args = options.template_args
        if not (self._has_roles or options.chat_template):
            if options.offered_tools or template_args:
                name = "tools" if options.offered_tools else "template_args"
                raise InputError(f"{self._name} has no chat template, so it takes no {name}")
            return self._tokenizer.tokenize("\n".join(message["content"] for message in normalize_messages(messages)))
        if template_args is None or isinstance(template_args, Mapping):  # the template rejects any other type
            template_args = {**variables, **(template_args or {})}
        return self._template.tokenize_messages(
            messages, tools=options.offered_tools, template_args=template_args, chat_template=options.chat_template
        )
