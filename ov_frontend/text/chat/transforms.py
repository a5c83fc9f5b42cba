"""In-place changes to a template's variables. `dialects` selects those that a template needs."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any

from ov_frontend.text.chat.masking import map_strings
from ov_frontend.text.chat.messages import LANGUAGE_KEYS

log = logging.getLogger(__name__)

type Variables = dict[str, Any]
type Transform = Callable[[Variables], None]

_DEFAULT_LANGUAGE = "en-GB"  # as in llama.cpp


def filter_messages(role: str, variables: Variables) -> list[dict[str, Any]]:
    return [message for message in variables["messages"] if message["role"] == role]


def get_function(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def join_paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _iterate_calls(variables: Variables) -> Iterator[dict[str, Any]]:
    for message in variables["messages"]:
        yield from message.get("tool_calls", [])


def rename_developer_role(variables: Variables) -> None:
    for message in filter_messages("developer", variables):
        message["role"] = "system"


def hoist_system_messages(variables: Variables) -> None:
    """Join all system messages into one, at index 0."""
    if system_messages := filter_messages("system", variables):
        content = join_paragraphs(*(message["content"] for message in system_messages))
        other_messages = [message for message in variables["messages"] if message["role"] != "system"]
        variables["messages"] = [system_messages[0] | {"content": content}, *other_messages]


def merge_system_into_first_turn(variables: Variables) -> None:
    messages = variables["messages"]
    while len(messages) > 1 and messages[0]["role"] == "system":
        system = messages.pop(0)
        messages[0]["content"] = f"{system['content']}\n{messages[0]['content']}"


def add_function_variables(variables: Variables) -> None:
    tools = variables.get("tools")
    variables.setdefault("functions", json.dumps(tools, indent=2, ensure_ascii=False) if tools else "")
    variables.setdefault("datetime", datetime.now().strftime("%b %d %Y"))


def add_tool_defaults(variables: Variables) -> None:
    for function in map(get_function, variables.get("tools", [])):
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}, "required": []}
        if isinstance(function["parameters"], dict):
            function["parameters"].setdefault("properties", {})


def add_parameter_descriptions(variables: Variables) -> None:
    for function in map(get_function, variables.get("tools", [])):
        with suppress(AttributeError):  # the template reports a schema that is not made of objects
            for schema in function.get("parameters", {}).get("properties", {}).values():
                schema.setdefault("description", "")


def parse_arguments(variables: Variables) -> None:
    for function in map(get_function, _iterate_calls(variables)):
        if isinstance(text := function.get("arguments"), str):
            with suppress(ValueError, RecursionError):
                function["arguments"] = map_strings(str, json.loads(text.strip() or "{}"))  # limits the depth
            if not isinstance(function["arguments"], dict):  # `max_tokens` can truncate a call
                function["arguments"] = {"invalid_json": text}


def serialize_arguments(variables: Variables) -> None:
    for function in map(get_function, _iterate_calls(variables)):
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def shorten_call_ids(variables: Variables) -> None:
    """Give each call an id of nine alphanumeric characters."""
    references = [(call, "id") for call in _iterate_calls(variables)]
    references += [(message, "tool_call_id") for message in filter_messages("tool", variables)]
    for owner, key in references:
        if not re.fullmatch("[0-9A-Za-z]{9}", str(call_id := owner.get(key))):
            owner[key] = hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def split_parallel_calls(variables: Variables) -> None:
    """Give each call its own assistant message, followed by its result."""
    remaining = variables["messages"]
    variables["messages"] = messages = []
    while remaining:
        message = remaining.pop(0)
        results = list(takewhile(lambda other: other["role"] == "tool", remaining))
        if len(calls := message.get("tool_calls", [])) < 2 or not results:
            messages.append(message)
            continue
        del remaining[: len(results)]
        for index, call in enumerate(calls):
            messages.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            if result := next((result for result in results if result.get("tool_call_id") == call.get("id")), None):
                results.remove(result)
                messages.append(result)
        messages += results


def split_content_from_calls(variables: Variables) -> None:
    """Give the content beside calls its own message."""
    messages = []
    for message in variables["messages"]:
        if message.get("tool_calls") and message["content"]:
            messages.append({"role": message["role"], "content": message["content"]})
            message["content"] = ""
        messages.append(message)
    variables["messages"] = messages


def move_call_content_to_reasoning(variables: Variables) -> None:
    for message in filter_messages("assistant", variables):
        if message.get("tool_calls") and message["content"]:
            message["reasoning_content"] = join_paragraphs(message.get("reasoning_content"), message["content"])
            message["content"] = ""


def keep_turn_open(variables: Variables) -> None:
    """Empty the content of messages with calls, since the template would write it last and then end the turn.

    In the current turn it becomes reasoning. An earlier turn's reasoning is omitted, so there it joins the answer.
    """
    messages = variables["messages"]
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    move_call_content_to_reasoning({"messages": messages[start:]})
    previous: dict[str, Any] = {}
    for message in messages[:start]:
        if message["role"] == "assistant" and previous.get("tool_calls"):
            message["content"] = join_paragraphs(previous["content"], message["content"])
            previous["content"] = ""
        if message["role"] != "tool":
            previous = message


def _create_reasoning_renamer(key: str) -> Transform:
    def rename_reasoning(variables: Variables) -> None:
        for message, reasoning in _pop_reasoning(variables):
            message[key] = reasoning

    return rename_reasoning


REASONING_RENAMERS = [_create_reasoning_renamer(key) for key in ("thinking", "reasoning", "thought")]


def _pop_reasoning(variables: Variables) -> Iterator[tuple[dict[str, Any], str]]:
    for message in filter_messages("assistant", variables):
        if message.get("reasoning_content"):
            yield message, message.pop("reasoning_content")


def write_reasoning_as_part(variables: Variables) -> None:
    for message, reasoning in _pop_reasoning(variables):
        text_parts = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *text_parts]


def write_reasoning_as_markup(variables: Variables) -> None:
    for message, reasoning in _pop_reasoning(variables):
        message["content"] = f"<think>\n{reasoning}\n</think>\n{message['content']}"


def add_empty_reasoning(variables: Variables) -> None:
    for message in filter_messages("assistant", variables):
        if "reasoning" not in message:
            message.setdefault("reasoning_content", "")


def wrap_content_in_parts(variables: Variables) -> None:
    for message in variables["messages"]:
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]


def unwrap_assistant_content(variables: Variables) -> None:
    for message in filter_messages("assistant", variables):
        if isinstance(message["content"], list):
            message["content"] = message["content"][-1].get("text", "")


def add_language_codes(variables: Variables) -> None:
    for message in filter_messages("user", variables):
        for key in LANGUAGE_KEYS:
            if not (code := message.get(key) or variables.get(key)):
                log.warning("template_args has no %s; using %s", key, _DEFAULT_LANGUAGE)
            message["content"][0][key] = code or _DEFAULT_LANGUAGE


def set_empty_content_to_none(variables: Variables) -> None:
    for message in variables["messages"]:
        if message.get("tool_calls") and not message["content"]:
            message["content"] = None
