"""Runs an HTTP request's generations on its model's worker."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from starlette.requests import Request

from ov_frontend.api import TextModel
from ov_frontend.serve.admission import CLEANUP_SCOPE_KEY
from ov_frontend.serve.served_model import ServedModel
from ov_frontend.serve.worker import OutputDelta, OutputQueue


async def start_generation(
    request: Request, served_model: ServedModel, choices: Sequence[tuple[Any, Mapping[str, Any]]]
) -> AsyncIterator[OutputDelta]:
    """Validate and queue each (prompt, options) of `choices`, and return an iterator of their deltas."""
    model: TextModel = served_model.model
    # Run outside the worker thread, where a long prompt or a large schema would stall every other request.
    generation_requests = await asyncio.to_thread(
        lambda: [model.create_request(prompt, **options) for prompt, options in choices]
    )
    output_queue = OutputQueue()
    worker = await served_model.get_worker()
    request.scope[CLEANUP_SCOPE_KEY].callback(worker.submit_requests(generation_requests, output_queue))
    return _receive_deltas(output_queue, len(choices))


async def _receive_deltas(output_queue: OutputQueue, running_count: int) -> AsyncIterator[OutputDelta]:
    while running_count:
        if isinstance(delta := await output_queue.get(), Exception):
            raise delta
        running_count -= bool(delta.reply)
        yield delta
