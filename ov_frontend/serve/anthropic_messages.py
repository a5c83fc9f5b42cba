"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from ov_frontend.api import Reply, TextModel
from ov_frontend.serve.blocks import Block, BlockReader
from ov_frontend.serve.bodies import RequestBody, StopString, TokenLimit
from ov_frontend.serve.choices import JSONObject
from ov_frontend.serve.errors import create_json_response
from ov_frontend.serve.events import create_named_event_response
from ov_frontend.serve.generation import start_generation
from ov_frontend.serve.served_model import find_served_model


def _to_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Text(BaseModel):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[_Text], BeforeValidator(_to_blocks)]


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JSONObject


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_to_blocks)]


class _Tool(BaseModel):
    name: str
    description: str = ""
    input_schema: JSONObject


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class _OutputOptions(BaseModel):
    effort: str | None = None
    format: JSONObject | None = None


class _MessagesBody(RequestBody):
    messages: list[_Message] = Field(min_length=1)
    system: _Texts = Field([])
    tools: list[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    max_tokens: TokenLimit = None
    stop_sequences: list[StopString] = Field([], max_length=64)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, le=1 << 31)
    stream: bool = False

    def get_chat_options(self) -> JSONObject:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema} for tool in self.tools
        ]
        choices = {"any": "required", "tool": {"type": "function", "function": {"name": self.tool_choice.name}}}
        effort = self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        return {
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choices.get(self.tool_choice.type, self.tool_choice.type),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
        }

    def get_generation_options(self) -> JSONObject:
        options = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}) | self.get_chat_options()
        return options | {"stop": self.stop_sequences, "response_format": self.output_config.format}


async def handle_messages(request: Request) -> Response:
    body = _MessagesBody.model_validate_json(await request.body())
    served_model = find_served_model(request, body.model, TextModel)
    deltas = await start_generation(request, served_model, [(_convert_messages(body), body.get_generation_options())])
    reader = BlockReader(deltas)
    message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": served_model.name}
    if body.stream:
        return create_named_event_response(_generate_events(message, reader), lambda error: error)
    blocks = [block async for event_type, block, _ in reader.iterate_events() if event_type == "end" and block.is_valid]
    result = {"content": [_format_block(block, block.text) for block in blocks], "usage": _compute_usage(reader.reply)}
    return create_json_response(message | result | _format_stop(reader.reply))


async def handle_count_tokens(request: Request) -> Response:
    body = _MessagesBody.model_validate_json(await request.body())
    model: TextModel = find_served_model(request, body.model, TextModel).model
    token_ids = await asyncio.to_thread(model.tokenize_chat, _convert_messages(body), **body.get_chat_options())
    return create_json_response({"input_tokens": len(token_ids)})


def _convert_messages(body: _MessagesBody) -> list[JSONObject]:
    messages: list[JSONObject] = [{"role": "system", "content": _join_texts(body.system)}] if body.system else []
    for message in body.messages:
        blocks = message.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        messages += [
            {"role": "tool", "tool_call_id": result.tool_use_id, "content": _join_texts(result.content)}
            for result in results
        ]
        calls = [
            {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, _ToolUse)
        ]
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
        if len(results) < len(blocks) or not results:
            text = _join_texts([block for block in blocks if isinstance(block, _Text)])
            optional_fields = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
            messages.append({"role": message.role, "content": text} | optional_fields)
    return messages


def _join_texts(blocks: list[_Text]) -> str:
    return "\n".join(block.text for block in blocks)


async def _generate_events(message: JSONObject, reader: BlockReader) -> AsyncIterator[JSONObject]:
    usage = {"input_tokens": 0, "output_tokens": 0}
    initial_fields: JSONObject = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": message | initial_fields}
    index = 0
    async for event_type, block, text in reader.iterate_events():
        # A client would complete the JSON of a malformed call and make it, so a call is sent once it is valid.
        is_call = block.type == "tool_call"
        if is_call and not (event_type == "end" and block.is_valid):
            continue
        if is_call or event_type == "start":
            yield {"type": "content_block_start", "index": index, "content_block": _format_block(block, "")}
        if is_call or event_type == "delta":
            delta = _format_delta(block, block.text if is_call else text)
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if event_type == "end":
            yield {"type": "content_block_stop", "index": index}
            index += 1
    yield {"type": "message_delta", "delta": _format_stop(reader.reply), "usage": _compute_usage(reader.reply)}
    yield {"type": "message_stop"}


def _format_block(block: Block, text: str) -> JSONObject:
    if block.type == "tool_call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(text or "{}")}
    if block.type == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _format_delta(block: Block, text: str) -> JSONObject:
    if block.type == "tool_call":
        return {"type": "input_json_delta", "partial_json": text}
    if block.type == "reasoning":
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "text_delta", "text": text}


def _format_stop(reply: Reply) -> JSONObject:
    if reply.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if reply.tool_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if reply.stop_string else "end_turn", "stop_sequence": reply.stop_string}


def _compute_usage(reply: Reply) -> JSONObject:
    """Unlike OpenAI's, this `input_tokens` excludes the cached tokens."""
    n_cached = min(reply.timings.cached_tokens, reply.timings.prompt_tokens)
    n_input = reply.timings.prompt_tokens - n_cached
    return {"input_tokens": n_input, "cache_read_input_tokens": n_cached, "output_tokens": len(reply.tokens)}
