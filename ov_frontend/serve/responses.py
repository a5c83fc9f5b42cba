"""OpenAI's `/v1/responses`, without stored state."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from ov_frontend.api import Reply, TextModel
from ov_frontend.serve.blocks import Block, BlockReader
from ov_frontend.serve.bodies import RequestBody, TokenLimit
from ov_frontend.serve.choices import JSONObject
from ov_frontend.serve.errors import HTTPError, create_json_response
from ov_frontend.serve.events import create_named_event_response
from ov_frontend.serve.generation import start_generation
from ov_frontend.serve.served_model import find_served_model

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "tool_call": "function_call_arguments"}


class _TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _to_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


_Content = Annotated[list[_TextPart], BeforeValidator(_to_parts)]


class _Message(BaseModel):
    type: Literal["message"]
    role: str
    content: _Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: _Content = []
    summary: _Content = []


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


def _to_items(value: Any) -> Any:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Reasoning | _Call | _CallOutput, Field(discriminator="type")]


class _Function(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JSONObject | None = None

    def to_chat_tool(self) -> JSONObject:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class _ReasoningOptions(BaseModel):
    effort: str | None = None


class _TextOptions(BaseModel):
    format: JSONObject | None = None


class _ResponsesBody(RequestBody):
    input: Annotated[list[_Item], BeforeValidator(_to_items), Field(min_length=1)]
    instructions: str | None = None
    tools: list[_Function] = Field([])
    tool_choice: Literal["none", "auto", "required"] | _Function = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    stream: bool = False

    # These fields refer to stored state.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    def get_generation_options(self) -> JSONObject:
        choice = self.tool_choice
        return self.model_dump(include={"parallel_tool_calls", "temperature", "top_p"}) | {
            "tools": [tool.to_chat_tool() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.to_chat_tool(),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format,
        }


async def handle_responses(request: Request) -> Response:
    body = _ResponsesBody.model_validate_json(await request.body())
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(body, name):
            raise HTTPError(400, f"{name} is not supported; send the entire conversation as input", param=name)
    served_model = find_served_model(request, body.model, TextModel)
    deltas = await start_generation(request, served_model, [(_convert_input(body), body.get_generation_options())])
    response = body.model_dump(exclude={"input", "stream", "background"}) | {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": served_model.name,
        "status": "in_progress",
        "output": [],
        "store": False,
    }
    events = _generate_events(response, BlockReader(deltas), served_model.model)
    if body.stream:
        return create_named_event_response(events, lambda error: error["error"] | error, is_numbered=True)
    *_, last_event = [event async for event in events]
    return create_json_response(last_event["response"])


def _convert_input(body: _ResponsesBody) -> list[JSONObject]:
    """Return the chat messages. Consecutive items of the assistant form one message."""
    messages: list[JSONObject] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in body.input:
        if isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _join_parts(item.output)})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _join_parts(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        message = messages[-1]
        if isinstance(item, _Call):
            function = {"name": item.name, "arguments": item.arguments}
            message.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, _Reasoning):
            message["reasoning_content"] = message.get("reasoning_content", "") + _join_parts(
                item.content or item.summary
            )
        else:
            message["content"] += _join_parts(item.content)
    return messages


def _join_parts(parts: list[_TextPart]) -> str:
    return "\n".join(part.text for part in parts)


async def _generate_events(response: JSONObject, reader: BlockReader, model: TextModel) -> AsyncIterator[JSONObject]:
    for name in ("created", "in_progress"):
        yield {"type": f"response.{name}", "response": response}
    items: list[JSONObject] = []
    async for event_type, block, text in reader.iterate_events():
        if event_type == "start":
            item_id = f"{_ID_PREFIXES[block.type]}_{secrets.token_hex(12)}"
        for event in _format_block_events(event_type, block, text, item_id):
            yield event | {"output_index": len(items)}
        if event_type == "end":
            items.append(event["item"])
    is_truncated = reader.reply.finish_reason == "length"
    status = "incomplete" if is_truncated else "completed"
    result = {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
        "output": [item for item in items if item["status"] == "completed"],
        "usage": _compute_usage(reader.reply, model),
    }
    yield {"type": f"response.{status}", "response": response | result}


def _format_block_events(event_type: str, block: Block, text: str, item_id: str) -> Iterator[JSONObject]:
    is_call = block.type == "tool_call"
    name = f"response.{_EVENT_NAMES[block.type]}"
    fields: JSONObject = {"item_id": item_id} | ({} if is_call else {"content_index": 0})
    text_fields: JSONObject = fields | ({"logprobs": []} if block.type == "text" else {})
    if event_type == "start":
        yield {"type": "response.output_item.added", "item": _format_item(block, item_id, "in_progress")}
        if not is_call:
            yield {"type": "response.content_part.added", "part": _format_part(block)} | fields
    elif event_type == "delta":
        yield {"type": f"{name}.delta", "delta": text} | text_fields
    else:
        yield {"type": f"{name}.done", "arguments" if is_call else "text": block.text} | text_fields
        if not is_call:
            yield {"type": "response.content_part.done", "part": _format_part(block)} | fields
        status = "completed" if block.is_valid else "incomplete"
        yield {"type": "response.output_item.done", "item": _format_item(block, item_id, status)}


def _format_item(block: Block, item_id: str, status: str) -> JSONObject:
    item: JSONObject = {"id": item_id, "status": status}
    if block.type == "tool_call":
        return item | {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    item["content"] = [] if status == "in_progress" else [_format_part(block)]
    if block.type == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _format_part(block: Block) -> JSONObject:
    part: JSONObject = {"type": _EVENT_NAMES[block.type], "text": block.text}
    return part | {"annotations": []} if block.type == "text" else part


def _compute_usage(reply: Reply, model: TextModel) -> JSONObject:
    n_prompt, n_generated = reply.timings.prompt_tokens, len(reply.tokens)
    n_reasoning = len(model.tokenizer.tokenize(reply.reasoning, add_special=False)) if reply.reasoning else 0
    return {
        "input_tokens": n_prompt,
        "input_tokens_details": {"cached_tokens": min(reply.timings.cached_tokens, n_prompt), "cache_write_tokens": 0},
        "output_tokens": n_generated,
        "output_tokens_details": {"reasoning_tokens": min(n_reasoning, n_generated)},
        "total_tokens": n_prompt + n_generated,
    }
