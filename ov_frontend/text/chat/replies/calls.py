"""The parts of a parsed reply, and the tool call that is being read."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ov_frontend.text.chat.replies.argument_types import ValueSchema
from ov_frontend.text.chat.replies.scanner import MalformedCallError

type ToolSchemas = Mapping[str, Mapping[str, Any]]  # the JSON schema of each function's arguments, by function name

# A delta cannot be retracted, so arguments up to this length are validated before any of them is published.
_MAX_BUFFERED_LENGTH = 128


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the call in OpenAI's format."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ReplyDelta(NamedTuple):
    """`text` is the function's name in a "tool_call" delta, and a fragment of JSON in the "arguments" after it."""

    type: Literal["reasoning", "text", "tool_call", "arguments"]
    text: str
    call_id: str = ""


class CallBuilder:
    """Collects one call's arguments as JSON text, and publishes its deltas."""

    def __init__(self, name: str, schemas: ToolSchemas, publish: Callable[[ReplyDelta], object]) -> None:
        self.name = name
        self._schemas = schemas
        self._publish = publish
        self._id = secrets.token_hex(5)[:9]  # Mistral's templates accept only nine alphanumeric characters
        self._published_fragments: list[str] = []
        self._buffer = ""

    @property
    def schema(self) -> ValueSchema:
        schema = self._schemas.get(self.name)
        return ValueSchema(schema, schema)

    def write_json(self, fragment: str) -> None:
        # The last fragment stays buffered, so the published arguments of a malformed call are never valid JSON.
        if (self._published_fragments or len(self._buffer) > _MAX_BUFFERED_LENGTH) and self.name in self._schemas:
            self._publish_buffer()
        self._buffer += fragment

    def finish_call(self) -> ToolCall:
        try:
            arguments = json.loads("".join(self._published_fragments) + self._buffer)
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # rejects lone surrogates
        except ValueError, RecursionError:
            raise MalformedCallError from None
        if self.name not in self._schemas or not isinstance(arguments, dict):
            raise MalformedCallError
        self._publish_buffer()
        return ToolCall(self._id, self.name, arguments)

    def _publish_buffer(self) -> None:
        if not self._published_fragments:
            self._publish(ReplyDelta("tool_call", self.name, self._id))
        self._publish(ReplyDelta("arguments", self._buffer, self._id))
        self._published_fragments.append(self._buffer)
        self._buffer = ""
