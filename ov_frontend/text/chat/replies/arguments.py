"""The syntaxes of a call's arguments. Each reads them from a scanner and writes them as JSON."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ov_frontend.text.chat.replies.argument_types import ValueSchema
from ov_frontend.text.chat.replies.calls import CallBuilder
from ov_frontend.text.chat.replies.scanner import MalformedCallError, Reader, Scanner, Tag, Writer

_MAX_DEPTH = 64
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_METADATA_KEYS = ("id", "tool_call_id", "type")


class ArgumentSyntax(Protocol):
    def read_arguments(self, scanner: Scanner, call: CallBuilder) -> Reader[None]: ...


@dataclass(frozen=True)
class ObjectArguments:
    """The members of an object, after its opening bracket. Values are JSON or Python literals; keys may be unquoted."""

    assignment: str = ":"
    end: str = "}"
    raw_quotes: tuple[str, ...] = ()  # the delimiters of strings that have no escape sequences

    def read_arguments(self, scanner: Scanner, call: CallBuilder) -> Reader[None]:
        yield from self._read_object(scanner, call.write_json, self.assignment, self.end, 0)

    def _read_members(
        self, scanner: Scanner, assignment: str, end: str, read_member: Callable[[str], Reader[None]]
    ) -> Reader[None]:
        while not (yield from scanner.match_tag(f" {end}")):
            fragments: list[str] = []
            if (yield from self._read_string(scanner, fragments.append)):
                yield from scanner.expect_tag(f" {assignment}")
                key = _load_json(fragments)
            else:
                key = (yield from scanner.expect_tag(f" $key {assignment}")).key
            yield from read_member(key)
            if (yield from scanner.expect_tag(f" {end}", " ,")).pattern != " ,":
                return

    def _read_object(self, scanner: Scanner, write: Writer, assignment: str, end: str, depth: int) -> Reader[None]:
        separator = ""

        def read_member(key: str) -> Reader[None]:
            nonlocal separator
            write(f"{separator}{_dump_json(key)}: ")
            separator = ", "
            yield from self._read_value(scanner, write, depth + 1)

        write("{")
        yield from self._read_members(scanner, assignment, end, read_member)
        write("}")

    def _read_array(self, scanner: Scanner, write: Writer, depth: int) -> Reader[None]:
        write("[")
        separator = ""
        while not (yield from scanner.match_tag(" ]")):
            write(separator)
            separator = ", "
            yield from self._read_value(scanner, write, depth + 1)
            if (yield from scanner.expect_tag(" ]", " ,")).pattern == " ]":
                break
        write("]")

    def _read_value(self, scanner: Scanner, write: Writer, depth: int) -> Reader[None]:
        if depth > _MAX_DEPTH:
            raise MalformedCallError
        if (yield from self._read_string(scanner, write)):
            return
        tag = yield from scanner.expect_tag(" {", " [", " $literal")
        if tag.key:
            literal = _PYTHON_CONSTANTS.get(tag.key, tag.key)
            _load_json([literal])
            write(literal)
        elif tag.pattern == " [":
            yield from self._read_array(scanner, write, depth)
        else:
            yield from self._read_object(scanner, write, ":", "}", depth)

    def _read_string(self, scanner: Scanner, write: Writer) -> Reader[bool]:
        """Read a string, or return False if the next value is not one."""
        if not (tag := (yield from scanner.match_tag(*(f" {quote}" for quote in (*self.raw_quotes, '"', "'"))))):
            return False
        quote = tag.pattern.lstrip()
        patterns = (quote,) if quote in self.raw_quotes else (quote, "\\$escape", "\\$character")
        write('"')
        while (tag := (yield from _read_string_text(scanner, patterns, write))).pattern != quote:
            write(_convert_escape(scanner.tokens.expand_placeholders(tag.key), tag.pattern == "\\$escape"))
        write('"')
        return True


@dataclass(frozen=True)
class NamedObjectArguments(ObjectArguments):
    """An object with the function's name and its arguments, after its opening brace."""

    is_strict: bool = False  # requires the arguments and rejects other keys, for JSON that no tag marks as a call

    def read_arguments(self, scanner: Scanner, call: CallBuilder) -> Reader[None]:
        has_arguments = False

        def read_member(key: str) -> Reader[None]:
            nonlocal has_arguments
            if key in _ARGUMENT_KEYS:
                if has_arguments:
                    raise MalformedCallError
                has_arguments = True
                if (yield from scanner.match_tag(" {")):
                    return (yield from self._read_object(scanner, call.write_json, ":", "}", 0))
            elif self.is_strict and key not in _NAME_KEYS + _METADATA_KEYS:
                raise MalformedCallError
            fragments: list[str] = []
            yield from self._read_value(scanner, fragments.append, 0)
            value = _load_json(fragments)
            if key in _NAME_KEYS and isinstance(value, str):
                call.name = call.name or value
            elif key in _ARGUMENT_KEYS:  # as in OpenAI's API, they may be a string of JSON
                call.write_json("{}" if value is None else value if isinstance(value, str) else _dump_json(value))

        yield from self._read_members(scanner, ":", "}", read_member)
        if not has_arguments:
            if self.is_strict:
                raise MalformedCallError
            call.write_json("{}")


@dataclass(frozen=True)
class TaggedArguments:
    """A pair of tags around each value. Strings are unquoted, so only the schema distinguishes "3" from 3."""

    value_starts: tuple[str, ...]
    value_end: str
    end: str
    padding: tuple[str, str] = ("", "")  # optional text before and after a value, which is not part of it

    def read_arguments(self, scanner: Scanner, call: CallBuilder) -> Reader[None]:
        next_patterns = [f" {pattern}" for pattern in (self.end, *self.value_starts)]
        # A value may contain its end tag, which counts only if the call's next tag follows it.
        value_ends = tuple(
            f"{padding}{self.value_end}{pattern}" for padding in (self.padding[1], "") for pattern in next_patterns
        )
        call.write_json("{")
        tag = yield from scanner.expect_tag(*next_patterns)
        separator = ""
        while tag.key:
            call.write_json(f"{separator}{_dump_json(tag.key)}: ")
            separator = ", "
            yield from scanner.match_tag(self.padding[0])
            schema = call.schema.get_property(tag.key)
            is_marked_as_string = tag.type in ("true", "string") and (not schema.types or "string" in schema.types)
            if schema.types == {"string"} or is_marked_as_string:
                call.write_json('"')
                tag = yield from _read_string_text(scanner, value_ends, call.write_json)
                call.write_json('"')
            else:
                text, tag = yield from _read_text(scanner, value_ends)
                call.write_json(_dump_json(schema.convert_text(text)))
        call.write_json("}")


@dataclass(frozen=True)
class ElementArguments:
    """Nested XML elements, each tag of which follows `prefix`. An array's elements are named `item`."""

    prefix: str
    end: str

    def read_arguments(self, scanner: Scanner, call: CallBuilder) -> Reader[None]:
        children = yield from self._read_children(scanner, call.schema, self.end, 0)
        call.write_json(_dump_json(dict(children)))

    def _read_children(
        self, scanner: Scanner, schema: ValueSchema, end: str, depth: int
    ) -> Reader[list[tuple[str, Any]]]:
        children = []
        while not (yield from scanner.match_tag(f" {self.prefix}{end}")):
            key = (yield from scanner.expect_tag(f" {self.prefix}<$key>")).key
            if depth > _MAX_DEPTH or key.startswith("/"):
                raise MalformedCallError
            child_schema = schema.get_items() if "array" in schema.types else schema.get_property(key)
            children.append((key, (yield from self._read_element(scanner, child_schema, depth + 1))))
        return children

    def _read_element(self, scanner: Scanner, schema: ValueSchema, depth: int) -> Reader[Any]:
        text, tag = yield from _read_text(scanner, (f"{self.prefix}<$key>",))
        if tag.key.startswith("/"):
            if not text and "string" not in schema.types and schema.types & {"array", "object"}:
                return [] if "array" in schema.types else {}
            return schema.convert_text(text)
        if text.strip():
            raise MalformedCallError
        scanner.position = tag.start
        children = yield from self._read_children(scanner, schema, "</$key>", depth)
        is_array = schema.types != {"object"} and all(key == "item" for key, _ in children)
        return [value for _, value in children] if is_array else dict(children)


def _read_text(scanner: Scanner, patterns: tuple[str, ...]) -> Reader[tuple[str, Tag]]:
    fragments: list[str] = []
    if not (tag := (yield from scanner.read_until_tag(patterns, fragments.append))):
        raise MalformedCallError
    return scanner.tokens.expand_placeholders("".join(fragments)), tag


def _read_string_text(scanner: Scanner, patterns: tuple[str, ...], write: Writer) -> Reader[Tag]:
    """Write the text up to the next tag, escaped for a JSON string."""

    def write_escaped(text: str) -> None:
        write(_dump_json(scanner.tokens.expand_placeholders(text))[1:-1])

    if not (tag := (yield from scanner.read_until_tag(patterns, write_escaped))):
        raise MalformedCallError
    return tag


def _convert_escape(text: str, is_code_point: bool) -> str:
    """Return the JSON for a backslash followed by `text`. As in Python, an unknown escape keeps its backslash."""
    if is_code_point:
        if (code_point := int(text[1:], 16)) > sys.maxunicode:
            raise MalformedCallError
        return json.dumps(chr(code_point))[1:-1]
    if text in '"\\/bfnrt':
        return f"\\{text}"
    return _dump_json(text if text == "'" else f"\\{text}")[1:-1]


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _load_json(fragments: list[str]) -> Any:
    try:
        return json.loads("".join(fragments))
    except ValueError:
        raise MalformedCallError from None
