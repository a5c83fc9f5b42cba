"""Counts a model's tokens and requests, under the names of llama-server's Prometheus metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence

from ov_frontend.api import TextModel
from ov_frontend.runtime.generation.request import GenerationRequest, Timings
from ov_frontend.serve.worker import GenerationWorker, OutputDelta, OutputQueue

METRICS = {  # the type and description of each
    "prompt_tokens_total": ("counter", "Prompt tokens that were computed."),
    "prompt_seconds_total": ("counter", "Seconds spent on prompts."),
    "tokens_predicted_total": ("counter", "Generated tokens."),
    "tokens_predicted_seconds_total": ("counter", "Seconds spent on generation."),
    "n_tokens_max": ("counter", "The maximum length of a prompt with its reply."),
    "prompt_tokens_seconds": ("gauge", "Mean prompt tokens per second."),
    "predicted_tokens_seconds": ("gauge", "Mean generated tokens per second."),
    "requests_processing": ("gauge", "Generations that have their first token."),
    "requests_deferred": ("gauge", "Generations that wait for their first token."),
}


class Metrics:
    """The totals cover finished replies. Only the event loop's thread uses an instance."""

    def __init__(self) -> None:
        self.requests: set[GenerationRequest] = set()  # of the open HTTP requests
        self._totals: dict[str, float] = defaultdict(int)

    def record_reply(self, timings: Timings) -> None:
        totals = self._totals
        totals["prompt_tokens_total"] += max(0, timings.prompt_tokens - timings.cached_tokens)
        totals["prompt_seconds_total"] += timings.prompt_seconds
        totals["tokens_predicted_total"] += timings.generated_tokens
        totals["tokens_predicted_seconds_total"] += timings.generation_seconds
        totals["n_tokens_max"] = max(totals["n_tokens_max"], timings.prompt_tokens + timings.generated_tokens)

    def compute_values(self) -> dict[str, float]:
        """Return a value for each name in `METRICS`."""
        values = {name: self._totals[name] for name in METRICS}
        for rate, token_count, seconds in (
            ("prompt_tokens_seconds", "prompt_tokens_total", "prompt_seconds_total"),
            ("predicted_tokens_seconds", "tokens_predicted_total", "tokens_predicted_seconds_total"),
        ):
            values[rate] = values[token_count] / values[seconds] if values[seconds] else 0
        has_started = [bool(request.pieces) for request in self.requests if not request.finish_reason]
        return values | {"requests_processing": has_started.count(True), "requests_deferred": has_started.count(False)}


class MeteredWorker(GenerationWorker):
    """Records its requests and their replies in `metrics`."""

    def __init__(self, model: TextModel, loop: asyncio.AbstractEventLoop, metrics: Metrics) -> None:
        super().__init__(model, loop)
        self._metrics = metrics

    def submit_requests(self, requests: Sequence[GenerationRequest], output_queue: OutputQueue) -> Callable[[], None]:
        cancel_requests = super().submit_requests(requests, _MeteredQueue(output_queue, self._metrics))
        self._metrics.requests.update(requests)

        def release_requests() -> None:
            cancel_requests()
            self._metrics.requests.difference_update(requests)

        return release_requests


class _MeteredQueue(OutputQueue):
    """Forwards each item to `target`."""

    def __init__(self, target: OutputQueue, metrics: Metrics) -> None:
        super().__init__()
        self._target = target
        self._metrics = metrics

    def put_nowait(self, item: OutputDelta | Exception) -> None:
        if isinstance(item, OutputDelta) and item.reply:
            self._metrics.record_reply(item.reply.timings)
        self._target.put_nowait(item)
