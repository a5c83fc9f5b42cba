"""Renders chat messages into a prompt with the model file's Jinja template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from op_table.errors import Error, FormatError, InputError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.text.chat.continuation import Continuation
from ov_frontend.text.chat.dialects import adapt_variables, ignores_tools
from ov_frontend.text.chat.masking import ControlTokenMask, map_strings
from ov_frontend.text.chat.messages import get_continued_text, is_list_of_dicts, normalize_messages
from ov_frontend.text.chat.sandbox import render_template
from ov_frontend.text.tokenizer import Tokenizer

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """The constructor only reads the metadata. A template is compiled on first use."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = file.get_metadata("tokenizer.chat_template", str, "")
        self._tool_source = file.get_metadata("tokenizer.chat_template.tool_use", str, "")

    def tokenize_messages(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[int]:
        """Return the prompt ids for the assistant's next turn. Control tokens in the arguments are encoded as text."""
        source = self.select_source(chat_template, bool(tools))
        variables = _build_variables(messages, tools, template_args)
        continued_text = get_continued_text(messages, template_args)
        continuation = None if continued_text is None else Continuation(source, variables, continued_text)
        control_texts = self._tokenizer.special_tokens.structural_texts
        adapt_variables(source, variables, control_texts)
        mask = ControlTokenMask(control_texts, source + json.dumps([variables, continued_text], ensure_ascii=False))

        tokens_masked = map_strings(mask.mask_tokens, variables)
        initials_masked = map_strings(mask.mask_initials, variables)
        masks_differ = tokens_masked != initials_masked  # compared before rendering, which can mutate them
        masked_text = mask.unescape_placeholders(self._render_prompt(source, tokens_masked))
        text = mask.unmask_text(masked_text)
        if masks_differ:
            # A template that concatenates or edits strings can form a control token from fragments. Masking initials
            # prevents that, but also hides tags such as `</think>`, so it is used only if the text is unchanged.
            with suppress(Error):
                strictly_masked_text = mask.unescape_placeholders(self._render_prompt(source, initials_masked))
                masked_text = strictly_masked_text if mask.unmask_text(strictly_masked_text) == text else masked_text
        if continuation:
            masked_text = continuation.cut_prompt(masked_text) + mask.mask_initials(continued_text or "")
            text = mask.unmask_text(masked_text)
        if not text:
            raise FormatError("the chat template produced no text for the messages")
        return self._tokenizer.tokenize_chat(text, masked_text)

    @property
    def uses_default_tool_format(self) -> bool:
        """Whether the file's template ignores tools, so that the prompt asks for calls in the Hermes format."""
        return ignores_tools(self.select_source(has_tools=True))

    def select_source(self, chat_template: str | None = None, has_tools: bool = False) -> str:
        """Return the Jinja source that is used to render a chat."""
        if chat_template is None:
            chat_template = (has_tools and self._tool_source) or self._source or self._tool_source or "chatml"
        if not isinstance(chat_template, str):
            raise InputError(f"chat_template must be the text of a Jinja template, not {type(chat_template).__name__}")
        return CHATML if chat_template == "chatml" else chat_template

    def _render_prompt(self, source: str, variables: dict[str, Any]) -> str:
        tokens = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        token_texts = {
            name: "" if token is None else self._tokenizer.detokenize([token]) for name, token in tokens.items()
        }
        return render_template(source, token_texts | variables)


def _build_variables(messages: Any, tools: Any, template_args: Any) -> dict[str, Any]:
    if tools is not None and not is_list_of_dicts(tools):
        raise InputError("tools must be a list of dicts")
    if template_args is not None and not isinstance(template_args, Mapping):
        raise InputError(f"template_args must be a dict, not {type(template_args).__name__}")
    variables = {"add_generation_prompt": True, **(template_args or {}), "messages": normalize_messages(messages)}
    if tools:
        variables["tools"] = tools
    try:
        return dict(map_strings(str, variables))
    except RecursionError, TypeError:
        raise InputError("messages, tools and template_args must be JSON data within the nesting limit") from None
