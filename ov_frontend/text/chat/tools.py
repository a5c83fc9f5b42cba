"""Validates `tools` and `tool_choice`, and builds the schema that forces a call."""

import json
from collections.abc import Mapping
from typing import Any

from op_table.errors import InputError
from ov_frontend.text.chat.messages import is_list_of_dicts
from ov_frontend.text.chat.replies.calls import ToolSchemas

_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def get_tool_schemas(tools: Any) -> ToolSchemas:
    if tools is not None and not is_list_of_dicts(tools):
        raise InputError("tools must be a list of dicts")
    schemas = {}
    for index, tool in enumerate(tools or ()):
        if not (name := _get_function_name(tool)):
            raise InputError(f'tools[{index}] must be like {{"type": "function", "function": {{"name": "find"}}}}')
        schemas[name] = tool.get("function", tool).get("parameters") or {}
        if not isinstance(schemas[name], Mapping):
            raise InputError(f"the parameters of tools[{index}] must be a JSON schema as a dict")
    return schemas


def build_forced_call_schema(tool_choice: Any, schemas: ToolSchemas) -> dict[str, Any] | None:
    """Return the schema that forces the call that `tool_choice` requires, or None if it requires none.

    The call is bare JSON, to which any model's output can be constrained.
    """
    if tool_choice in (None, "none", "auto"):
        return None
    if tool_choice == "required":
        names = list(schemas)
    elif name := _get_function_name(tool_choice):
        names = [name]
    else:
        raise InputError(
            'tool_choice must be "auto", "none", "required" or like {"type": "function", "function": {"name": "find"}}'
        )
    if not names or names[0] not in schemas:
        raise InputError("tool_choice requires a function that is not in tools")
    calls = []
    for index, name in enumerate(names):
        text = json.dumps(schemas[name]).replace('"$ref": "#', f'"$ref": "#/anyOf/{index}/properties/arguments')
        arguments = {"type": "object", "properties": {}} | json.loads(text)
        _forbid_undeclared_properties(arguments, includes_definitions='"allOf"' not in text)
        properties = {"name": {"const": name}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls}


def _get_function_name(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return name if isinstance(function, Mapping) and isinstance(name := function.get("name"), str) else None


def _forbid_undeclared_properties(schema: Any, includes_definitions: bool) -> None:
    """Default `additionalProperties` to false, except in a schema that only declares part of an object."""
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    children = [schema.get("items"), *(properties.values() if isinstance(properties, dict) else ())]
    if isinstance(properties, dict) and not schema.keys() & _COMBINING_KEYWORDS:
        schema.setdefault("additionalProperties", False)
        if schema["additionalProperties"] is False and isinstance(required := schema.get("required"), list):
            properties.update({name: {} for name in map(str, required) if name not in properties})
    for keyword in ("anyOf", "oneOf"):
        if not properties and isinstance(branches := schema.get(keyword), list):
            children += branches
    for keyword in ("$defs", "definitions"):
        if includes_definitions and isinstance(definitions := schema.get(keyword), dict):
            children += definitions.values()
    for child in children:
        _forbid_undeclared_properties(child, includes_definitions)
