"""Validates chat messages and normalizes them to a single format for templates."""

from collections.abc import Mapping, Sequence
from typing import Any

from op_table.errors import InputError, UnsupportedError

LANGUAGE_KEYS = ("source_lang_code", "target_lang_code")  # TranslateGemma reads these from a text part

_MEDIA_PART_TYPES = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
    "file",
)


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return `messages` with each content as a single string. Other keys, such as `tool_calls`, pass through."""
    if not is_list(messages) or not messages:
        raise InputError("messages must be a list with at least one message")
    return [_normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def get_continued_text(messages: Sequence[Mapping[str, Any]], template_args: Mapping[str, Any] | None) -> str | None:
    """Return the content of the last message if the reply continues it, or None if the reply is a new turn."""
    message = _normalize_message(messages[-1], f"messages[{len(messages) - 1}]")
    if message["role"] != "assistant" or message.get("tool_calls") or "add_generation_prompt" in (template_args or {}):
        return None
    return str(message["content"])


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_list_of_dicts(value: Any) -> bool:
    return is_list(value) and all(isinstance(item, Mapping) for item in value)


def _normalize_message(message: object, location: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{location} must be a dict with a role and a content, not {type(message).__name__}")
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f'{location}.role must be a non-empty string, such as "user"')
    # OpenAI's clients send None for an absent field, but templates only test whether the key exists.
    fields = {key: value for key, value in message.items() if value is not None}
    if not is_list_of_dicts(fields.get("tool_calls", [])):
        raise InputError(f"{location}.tool_calls must be a list of dicts")
    if isinstance(fields.get("reasoning"), str):  # the name that vLLM and OpenRouter use
        fields.setdefault("reasoning_content", fields["reasoning"])
    if not isinstance(fields.get("reasoning_content", ""), str):
        raise InputError(f"{location}.reasoning_content must be a string")
    content: Any = fields.get("content", "" if fields.get("tool_calls") or fields.get("reasoning_content") else None)
    if is_list(content):
        parts = content
        content = "\n".join(_get_part_text(part, location) for part in content)
        fields |= {key: part[key] for part in parts for key in LANGUAGE_KEYS if key in part}
    if not isinstance(content, str):
        raise InputError(f"{location}.content must be a string or a list of text parts, not {type(content).__name__}")
    return fields | {"content": content}


def _get_part_text(part: object, location: str) -> str:
    if isinstance(part, Mapping):
        if part.get("type") in _MEDIA_PART_TYPES:
            raise UnsupportedError(f"{location} has a part of type {part['type']!r}, and only text is supported")
        if part.get("type") == "text" and isinstance(text := part.get("text"), str):
            return text
    raise InputError(f'each part of {location}.content must have the format {{"type": "text", "text": "Hello"}}')
