"""Writes tools, calls and results as message text in the Hermes format, for a template that ignores tools."""

import json
from typing import Any

from ov_frontend.text.chat.transforms import Variables, get_function, join_paragraphs, parse_arguments

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

Write each call as a JSON object between tags, and then end your turn:
<tool_call>
{{"name": "FUNCTION_NAME", "arguments": {{"PARAMETER_NAME": "VALUE"}}}}
</tool_call>

Each result comes back between <tool_response> and </tool_response>. If you need no function, answer directly."""


def write_tools_as_text(variables: Variables) -> None:
    """Move the tools into the system message, each call into its message's content, and results into a user turn."""
    parse_arguments(variables)
    messages: list[dict[str, Any]] = []
    follows_result = False
    for message in variables["messages"]:
        calls = [_format_call(get_function(call)) for call in message.pop("tool_calls", [])]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and message["role"] == "user":  # some templates require alternating roles
            messages[-1]["content"] += f"\n{message['content']}"
        else:
            messages.append(message)
        follows_result = is_result
    if tools := variables.pop("tools", None):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        instructions = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        messages[0]["content"] = join_paragraphs(messages[0]["content"], instructions)
    variables["messages"] = messages


def _format_call(function: dict[str, Any]) -> str:
    call = {"name": function.get("name"), "arguments": function.get("arguments", {})}
    return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"
