"""Converts a chat to the message format that its template expects.

Templates differ in that format and do not declare it. Each template is therefore probed with small chats, to select
the transforms without which it raises an error or omits a text. Only the features that a chat uses are probed.
"""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from op_table.errors import Error
from ov_frontend.text.chat import transforms
from ov_frontend.text.chat.hermes_tools import write_tools_as_text
from ov_frontend.text.chat.messages import LANGUAGE_KEYS
from ov_frontend.text.chat.sandbox import render_template
from ov_frontend.text.chat.transforms import Transform, Variables

type Message = dict[str, Any]
type Renderer = Callable[..., str]  # `_render_probe`, bound to a template and a set of transforms
type Candidates = Sequence[Sequence[Transform]]

_ORDERED_TRANSFORMS: tuple[Transform, ...] = (
    transforms.rename_developer_role,
    write_tools_as_text,
    transforms.add_tool_defaults,
    transforms.add_parameter_descriptions,
    transforms.add_function_variables,
    transforms.hoist_system_messages,
    transforms.merge_system_into_first_turn,
    transforms.split_parallel_calls,
    transforms.split_content_from_calls,
    transforms.shorten_call_ids,
    transforms.keep_turn_open,
    transforms.move_call_content_to_reasoning,
    *transforms.REASONING_RENAMERS,
    transforms.write_reasoning_as_markup,
    transforms.write_reasoning_as_part,
    transforms.add_empty_reasoning,
    transforms.parse_arguments,
    transforms.serialize_arguments,
    transforms.wrap_content_in_parts,
    transforms.unwrap_assistant_content,
    transforms.add_language_codes,
    transforms.set_empty_content_to_none,
)

_TEXT = "a probe"
_OTHER_TEXT = "another text"
_USER = {"role": "user", "content": "Why?"}
_ASSISTANT = {"role": "assistant", "content": "Because"}
_SYSTEM = {"role": "system", "content": _TEXT}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}, "required": ["key"]}
_FUNCTION = {"name": "find", "description": "Finds", "parameters": _PARAMETERS}
_RESULT_TEXT = "Found it"


def adapt_variables(source: str, variables: Variables, control_texts: Collection[str] = ()) -> None:
    """Transform `variables` in place into the format that the template `source` expects.

    `control_texts` are the tokens that will be masked, so that the template cannot see them in a message.
    """
    selected = _select_transforms(source, _list_features(variables))
    if "</think>" in control_texts:
        selected -= {transforms.write_reasoning_as_markup}
    _apply_transforms(selected, variables)


@lru_cache(16)
def ignores_tools(source: str) -> bool:
    """Return whether `tools` has no effect on the output of the template `source`."""
    render = partial(_render_probe, source, _select_transforms(source, frozenset()), [_USER])
    return render() == render(_FUNCTION) != ""


def _list_features(variables: Variables) -> frozenset[str]:
    messages = variables["messages"]
    roles = ["system" if message["role"] == "developer" else message["role"] for message in messages]
    is_used = {
        "developer": transforms.filter_messages("developer", variables),
        "later_system": "system" in roles[1:],
        "last_assistant": roles[-1] == "assistant",
        "tools": variables.get("tools"),
        "calls": "tool" in roles or any(message.get("tool_calls") for message in messages),
        "reasoning": any(message.get("reasoning_content") for message in messages),
    }
    return frozenset(feature for feature, value in is_used.items() if value)


class _Selector:
    """Accumulates the transforms that a template needs."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.selected: set[Transform] = set()

    def select_by_test(self, candidates: Candidates, is_correct: Callable[[Renderer], bool]) -> bool:
        """Add the first candidate with which `is_correct` holds, and return whether there is one."""
        for candidate in candidates:
            if is_correct(partial(_render_probe, self.source, {*self.selected, *candidate})):
                self.selected.update(candidate)
                return True
        return False

    def select_by_text(self, candidates: Candidates, messages: list[Message], *functions: dict[str, Any]) -> bool:
        """Add the first candidate with which the prompt has each probe text of the chat."""
        texts = [text for text in (_TEXT, _OTHER_TEXT) if text in json.dumps([messages, functions])]

        def has_texts(render: Renderer) -> bool:
            prompt = render(messages, *functions)
            # The Python repr of a call's arguments is not valid JSON.
            return bool(prompt) and all(text in prompt for text in texts) and repr({"key": _TEXT}) not in prompt

        return self.select_by_test(candidates, has_texts)


@lru_cache(64)
def _select_transforms(source: str, features: frozenset[str]) -> frozenset[Transform]:
    selector = _Selector(source)
    _probe_content(selector)
    _probe_system_messages(selector, features)
    if "tools" in features and ignores_tools(source):
        selector.selected.add(write_tools_as_text)
    elif "tools" in features:
        _probe_tools(selector)
    if "calls" in features and write_tools_as_text not in selector.selected:
        _probe_calls(selector)
    if "reasoning" in features:
        _probe_reasoning(selector)
    return frozenset(selector.selected)


def _probe_content(selector: _Selector) -> None:
    wrap = transforms.wrap_content_in_parts
    selector.select_by_text(
        [(), (wrap,), (wrap, transforms.add_language_codes), (transforms.add_function_variables,)],
        [_USER | {"content": _TEXT}],
    )
    selector.select_by_text(
        [(), (transforms.unwrap_assistant_content,), (transforms.add_empty_reasoning,)],
        [_USER, _ASSISTANT | {"content": _TEXT}, _USER],
    )


def _probe_system_messages(selector: _Selector, features: Collection[str]) -> None:
    merge = [(), (transforms.merge_system_into_first_turn,)]
    selector.select_by_text(merge, [_SYSTEM, _USER])
    if "last_assistant" in features:  # Mistral Nemo writes the system text only into a last user message
        selector.select_by_text(merge, [_SYSTEM, _USER, _ASSISTANT])
    rename = transforms.rename_developer_role
    if "developer" in features and "developer" not in selector.source:  # OpenAI's newer name for the system role
        selector.selected.add(rename)
    candidates: Candidates = [(), (rename,), (rename, transforms.hoist_system_messages)]
    if "developer" in features:
        selector.select_by_text(candidates, [_SYSTEM | {"role": "developer"}, _USER])
    if "later_system" in features:
        for role in ("system", "developer") if "developer" in features else ("system",):
            other = {"role": role, "content": _OTHER_TEXT}
            for messages in ([other, _USER], [_USER, _ASSISTANT, other, _USER], [_USER, other]):
                selector.select_by_text(candidates, [_SYSTEM, *messages])


def _probe_tools(selector: _Selector) -> None:
    selector.select_by_text([(), (transforms.add_tool_defaults,)], [_USER], {"name": "find"})
    parameters = _PARAMETERS | {"properties": {"key": {"type": "string"}}}
    selector.select_by_text(
        [(), (transforms.add_parameter_descriptions,)], [_USER], _FUNCTION | {"parameters": parameters}
    )


def _probe_calls(selector: _Selector) -> None:
    formats = [
        (arguments, *content)
        for content in ((), (transforms.set_empty_content_to_none,))
        for arguments in (transforms.parse_arguments, transforms.serialize_arguments)
    ]
    if not selector.select_by_text(formats, _create_call_messages({"call00001": _TEXT}), _FUNCTION):
        if ignores_tools(selector.source):
            selector.select_by_text([(write_tools_as_text,)], _create_call_messages({"call00001": _TEXT}))
        return
    for transform, messages in (
        (transforms.shorten_call_ids, _create_call_messages({"call_with_a_long_id": _TEXT})),
        (transforms.split_parallel_calls, _create_call_messages({"call00001": _TEXT, "call00002": _OTHER_TEXT})),
        (transforms.split_content_from_calls, _create_call_messages({"call00001": _TEXT}, content="So")),
        (transforms.merge_system_into_first_turn, [_SYSTEM, *_create_call_messages()]),
    ):
        selector.select_by_text([(), (transform,)], messages, _FUNCTION)

    def has_open_turn(render: Renderer) -> bool:
        prompt = render(_create_call_messages(content=_TEXT), _FUNCTION)
        ending = render(_create_call_messages(), _FUNCTION).rpartition(_RESULT_TEXT)[2]
        return _TEXT in prompt and prompt.rpartition(_RESULT_TEXT)[2] == ending

    selector.select_by_test([(), (transforms.keep_turn_open,)], has_open_turn)


def _probe_reasoning(selector: _Selector) -> None:
    answer = _ASSISTANT | {"reasoning_content": _TEXT}

    def has_reasoning(render: Renderer) -> bool:
        # Many templates keep the reasoning of only the current turn, and some only beside a call.
        prompt = render([_USER, answer], add_generation_prompt=False)
        prompt += render(_create_call_messages(reasoning_content=_TEXT), _FUNCTION)
        return _TEXT in prompt and "'type': 'thinking'" not in prompt and '"type": "thinking"' not in prompt

    def reads_markup(render: Renderer) -> bool:
        later_prompt = render([_USER, answer, _USER, _ASSISTANT, _USER])
        return has_reasoning(render) and _ASSISTANT["content"] in later_prompt and _TEXT not in later_prompt

    fields = [(), *((rename,) for rename in transforms.REASONING_RENAMERS), (transforms.write_reasoning_as_part,)]
    if not selector.select_by_test(fields, has_reasoning):
        selector.select_by_test([(transforms.write_reasoning_as_markup,)], reads_markup)
    selector.select_by_test(  # GPT-OSS rejects a call that has both
        [(), (transforms.move_call_content_to_reasoning,)],
        lambda render: bool(render(_create_call_messages(content=_TEXT, reasoning_content=_TEXT), _FUNCTION)),
    )


def _create_call_messages(values_by_id: dict[str, str] | None = None, **assistant_fields: str) -> list[Message]:
    values_by_id = values_by_id or {"call00001": "value"}
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "find", "arguments": {"key": value}}}
        for call_id, value in values_by_id.items()
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "name": "find", "content": _RESULT_TEXT} for call in calls]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **assistant_fields}, *results]


def _render_probe(
    source: str, selected: Collection[Transform], messages: list[Message], *functions: dict[str, Any], **options: Any
) -> str:
    """Return the prompt, or "" if the template raises an error."""
    variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, "enable_thinking": True}
    variables |= dict.fromkeys(LANGUAGE_KEYS, "en") | {"messages": messages} | options
    if functions:
        variables["tools"] = [{"type": "function", "function": function} for function in functions]
    variables = json.loads(json.dumps(variables))
    _apply_transforms(selected, variables)
    with suppress(Error):
        return render_template(source, variables)
    return ""


def _apply_transforms(selected: Collection[Transform], variables: Variables) -> None:
    for transform in _ORDERED_TRANSFORMS:
        if transform in selected:
            transform(variables)
