"""Gives an unquoted argument the type that its JSON schema declares."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class ValueSchema:
    """The schema of one value. `root` is the function's schema, to which `$ref` is relative."""

    schema: Any
    root: Any

    def get_property(self, key: str) -> ValueSchema:
        schemas = [
            properties[key]
            if isinstance(properties := branch.get("properties"), Mapping) and key in properties
            else branch.get("additionalProperties")
            for branch in self._branches
        ]
        return ValueSchema({"anyOf": schemas}, self.root)

    def get_items(self) -> ValueSchema:
        return ValueSchema({"anyOf": [branch.get("items") for branch in self._branches]}, self.root)

    @cached_property
    def types(self) -> set[str]:
        """The names of the declared types, which is empty if there are none."""
        names = {_TYPE_NAMES.get(type(value), "") for value in self._constants}
        for branch in self._branches:
            declared = branch.get("type", [])
            names.update(map(str, declared if isinstance(declared, list) else [declared]))
        return names | {"integer"} if "number" in names else names

    def convert_text(self, text: str) -> Any:
        """Return the value that `text` denotes. It is a string unless it parses as another type that is allowed."""
        if text in self._constants:
            return text
        for parse in (json.loads, _parse_python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
                type_name = _TYPE_NAMES[type(value)]
                if "string" not in self.types or type_name in self.types - {"string"}:
                    return value
        return text

    @cached_property
    def _constants(self) -> list[Any]:
        constants = [branch["const"] for branch in self._branches if "const" in branch]
        return constants + [value for branch in self._branches for value in _get_list(branch, "enum")]

    @cached_property
    def _branches(self) -> list[Mapping[str, Any]]:
        """The schema, and every schema that it includes through `$ref`, `anyOf`, `oneOf` or `allOf`."""
        branches: dict[int, Mapping[str, Any]] = {}
        pending = [self.schema]
        while pending:
            if isinstance(schema := pending.pop(), Mapping) and id(schema) not in branches:
                branches[id(schema)] = schema
                pending += self._iterate_included_schemas(schema)
        return list(branches.values())

    def _iterate_included_schemas(self, schema: Mapping[str, Any]) -> Iterator[Any]:
        for keyword in ("anyOf", "oneOf", "allOf"):
            yield from _get_list(schema, keyword)
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target = self.root
            with suppress(LookupError, TypeError, ValueError):
                for part in unquote(reference).split("/")[1:]:
                    key = part.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
                yield target


def _get_list(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return list(value) if isinstance(value := schema.get(keyword), list | tuple) else []


def _parse_python_literal(text: str) -> Any:
    """Some templates render a value with `str`, so their models write `True` and `{'a': None}`."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return ast.literal_eval(text)
