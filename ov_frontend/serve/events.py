"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any

from starlette.responses import StreamingResponse

from ov_frontend.serve.errors import HTTPError


def create_event_stream_response(events: AsyncIterator[Any]) -> StreamingResponse:
    async def encode_events() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except Exception as error:  # the status code is already sent, so report the error as an event
            yield f"data: {json.dumps(HTTPError.from_exception(error).body)}\n\n"
        yield "data: [DONE]\n\n"

    return _create_response(encode_events())


def create_named_event_response(
    events: AsyncIterator[dict[str, Any]],
    format_error: Callable[[dict[str, Any]], dict[str, Any]],
    is_numbered: bool = False,
) -> StreamingResponse:
    """Name each event after its `type`. `format_error` converts an error's body to the fields of its event."""

    async def append_error() -> AsyncIterator[dict[str, Any]]:
        try:
            async for event in events:
                yield event
        except Exception as error:
            yield format_error(HTTPError.from_exception(error).body) | {"type": "error"}

    async def encode_events() -> AsyncIterator[str]:
        numbers = count()
        async for event in append_error():
            data = event | {"sequence_number": next(numbers)} if is_numbered else event
            yield f"event: {event['type']}\ndata: {json.dumps(data)}\n\n"

    return _create_response(encode_events())


def _create_response(lines: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
