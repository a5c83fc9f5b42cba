"""Ends a prompt inside its last assistant message, so that the reply continues that message."""

import json
import re

from op_table.errors import InputError
from ov_frontend.text.chat.transforms import Variables


class Continuation:
    """The template renders a marker instead of the text, since it could trim or edit the text."""

    def __init__(self, source: str, variables: Variables, text: str) -> None:
        """Modify `variables`, whose last message has the content `text`."""
        messages = variables["messages"]
        opening_tag = re.match(r"<[^<>\s]+>", text)
        self._opening_tag = opening_tag[0] if opening_tag and opening_tag[0] in source else ""
        self._marker = ""
        # A text that starts with the template's own markup, such as `<think>`, follows the generation prompt.
        if len(messages) > 1 and (self._opening_tag or not (text or messages[-1].get("reasoning_content"))):
            messages.pop()
            return
        input_text = source + json.dumps(variables)
        self._marker = "CONTINUE" + "X" * max(map(len, re.findall("CONTINUEX*", input_text)), default=0) + "XY"
        messages[-1]["content"] = self._marker
        variables["add_generation_prompt"] = False

    def cut_prompt(self, prompt: str) -> str:
        """Return the part of the rendered `prompt` that precedes the continued text."""
        if not self._marker:
            prefix, tag, suffix = prompt.rpartition(self._opening_tag) if self._opening_tag else ("", "", "")
            is_tag_repeated = tag and suffix.strip() in ("", f"</{tag[1:]}")
            return prefix if is_tag_repeated else prompt
        if self._marker not in prompt:
            raise InputError("the chat template omits the last assistant message, so the reply cannot continue it")
        return prompt[: prompt.rindex(self._marker)]
