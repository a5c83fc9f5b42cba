"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ov_frontend.api import Reply, TextModel
from ov_frontend.serve.bodies import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody, to_batch
from ov_frontend.serve.choices import ChatChoiceFormatter, ChoiceFormatter, JSONObject, TextChoiceFormatter
from ov_frontend.serve.errors import HTTPError, create_json_response
from ov_frontend.serve.events import create_event_stream_response
from ov_frontend.serve.generation import start_generation
from ov_frontend.serve.served_model import find_served_model
from ov_frontend.serve.worker import OutputDelta, TokenOutput
from ov_frontend.text.chat.messages import normalize_messages


async def handle_chat_completions(request: Request) -> Response:
    body = ChatBody.model_validate_json(await request.body())
    options = body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"})
    options |= {"template_args": body.chat_template_kwargs, "logprobs": body.top_logprobs if body.logprobs else None}
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    normalize_messages(body.messages)  # an empty list would be taken for token ids
    return await _run_completion(request, body, [body.messages], options, ChatChoiceFormatter)


async def handle_completions(request: Request) -> Response:
    body = CompletionBody.model_validate_json(await request.body())
    options = {"logprobs": body.logprobs}
    return await _run_completion(request, body, to_batch(body.prompt), options, TextChoiceFormatter)


async def _run_completion(
    request: Request,
    body: GenerationBody,
    prompts: list[Any],
    options: JSONObject,
    formatter_class: type[ChoiceFormatter],
) -> Response:
    served_model = find_served_model(request, body.model, TextModel)
    if len(prompts) * body.n > MAX_CHOICES:
        raise HTTPError(400, f"prompts times n is {len(prompts) * body.n}; the maximum is {MAX_CHOICES}", param="n")
    choices = [(prompt, body.get_generation_options(index) | options) for prompt in prompts for index in range(body.n)]
    deltas = await start_generation(request, served_model, choices)
    formatters = [formatter_class(served_model.model.tokenizer, options["logprobs"] is not None) for _ in choices]
    common_fields = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": served_model.name}
    replies: dict[int, Reply] = {}

    async def receive_deltas() -> AsyncIterator[OutputDelta]:
        async for delta in deltas:
            if delta.reply:
                replies[delta.choice_index] = delta.reply
            yield delta

    def get_usage() -> JSONObject:
        return _compute_usage([replies[index] for index in range(len(formatters))], body.n)

    async def stream_chunks() -> AsyncIterator[JSONObject]:
        chunk = common_fields | {"object": formatters[0].chunk_object_type}
        async for delta in receive_deltas():
            for choice in formatters[delta.choice_index].format_chunks(delta):
                yield chunk | {"choices": [choice]}
        if body.stream_options.include_usage:
            yield chunk | {"choices": [], "usage": get_usage()}

    if body.stream:
        return create_event_stream_response(stream_chunks())
    outputs: list[list[TokenOutput]] = [[] for _ in formatters]
    async for delta in receive_deltas():
        outputs[delta.choice_index] += delta.tokens
    complete_choices = [
        formatter.format_complete_choice(OutputDelta(index, outputs[index], [], replies[index]))
        for index, formatter in enumerate(formatters)
    ]
    return create_json_response(
        common_fields | {"object": formatters[0].object_type, "choices": complete_choices, "usage": get_usage()}
    )


def _compute_usage(replies: Sequence[Reply], n_choices: int) -> JSONObject:
    """Return the `usage` object. Each prompt is counted once, although it has `n_choices` replies."""
    prompt_timings = [reply.timings for reply in replies[::n_choices]]
    n_prompt = sum(timings.prompt_tokens for timings in prompt_timings)
    n_generated = sum(len(reply.tokens) for reply in replies)
    n_cached = sum(min(timings.cached_tokens, timings.prompt_tokens) for timings in prompt_timings)
    counts = {"prompt_tokens": n_prompt, "completion_tokens": n_generated, "total_tokens": n_prompt + n_generated}
    return counts | {"prompt_tokens_details": {"cached_tokens": n_cached}}
