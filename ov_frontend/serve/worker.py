"""The thread that runs a language model's scheduler, which batches all of the model's requests."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from queue import SimpleQueue
from typing import NamedTuple

from ov_frontend.api import Reply, TextModel
from ov_frontend.runtime.generation.request import GenerationRequest
from ov_frontend.runtime.generation.sampling import TokenLogprob
from ov_frontend.text.chat.replies.calls import ReplyDelta

# With a small model, publishing each token separately would take 10% of the CPU time from inference.
_PUBLISH_INTERVAL_SECONDS = 0.05


class TokenOutput(NamedTuple):
    text: str
    logprob: TokenLogprob | None


class OutputDelta(NamedTuple):
    """The output of one choice of an HTTP request since its previous delta."""

    choice_index: int
    tokens: list[TokenOutput]
    parts: list[ReplyDelta]
    reply: Reply | None  # set in the last delta


OutputQueue = asyncio.Queue[OutputDelta | Exception]


@dataclass(eq=False)
class _GenerationJob:
    request: GenerationRequest
    choice_index: int
    output_queue: OutputQueue
    n_published: int = 0
    n_published_parts: int = 0
    is_canceled: bool = False

    def should_publish(self, has_interval_elapsed: bool) -> bool:
        """Return whether to publish a delta now. The first and last tokens do not wait for the publish interval."""
        has_new_tokens = len(self.request.pieces) > self.n_published
        return bool(self.request.finish_reason) or (has_new_tokens and (has_interval_elapsed or not self.n_published))

    def take_delta(self) -> OutputDelta:
        request = self.request
        outputs = [
            TokenOutput(text, request.logprobs[index] if index < len(request.logprobs) else None)
            for index, text in enumerate(request.pieces[self.n_published :], self.n_published)
        ]
        parts = request.deltas[self.n_published_parts :]
        self.n_published += len(outputs)
        self.n_published_parts += len(parts)
        reply = request.create_reply() if request.finish_reason else None
        return OutputDelta(self.choice_index, outputs, _merge_parts(parts), reply)


def _merge_parts(parts: list[ReplyDelta]) -> list[ReplyDelta]:
    """Concatenate adjacent parts of one type."""
    return [
        ReplyDelta(part_type, "".join(part.text for part in group), call_id)
        for (part_type, call_id), group in groupby(parts, attrgetter("type", "call_id"))
    ]


class GenerationWorker:
    def __init__(self, model: TextModel, loop: asyncio.AbstractEventLoop) -> None:
        self._scheduler = model.create_scheduler()
        self._loop = loop
        self._input_queue: SimpleQueue[list[_GenerationJob] | None] = SimpleQueue()
        self._jobs: list[_GenerationJob] = []
        self._last_publish_time = 0.0
        self._thread = threading.Thread(target=self._run_loop, name=model.path.name, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        """Return the number of running and queued generation requests."""
        return len(self._jobs)

    def submit_requests(self, requests: Sequence[GenerationRequest], output_queue: OutputQueue) -> Callable[[], None]:
        """Queue `requests`, whose deltas go to `output_queue`, and return a function that cancels them."""
        jobs = [_GenerationJob(request, choice_index, output_queue) for choice_index, request in enumerate(requests)]
        self._input_queue.put(jobs)

        def cancel_requests() -> None:
            for job in jobs:
                job.is_canceled = True

        return cancel_requests

    def close(self) -> None:
        self._input_queue.put(None)
        self._thread.join()

    def _run_loop(self) -> None:
        while self._update_jobs():
            try:
                if self._scheduler:
                    self._scheduler.run_step()
                failures = {}
            except Exception:
                failures = self._isolate_failures()
            self._publish_outputs(failures)

    def _update_jobs(self) -> bool:
        """Remove canceled jobs and add submitted ones, blocking while there are none. Return False after `close`."""
        for job in [job for job in self._jobs if job.is_canceled]:
            self._scheduler.remove_request(job.request)
            self._jobs.remove(job)
        while not (self._jobs and self._input_queue.empty()):
            if (jobs := self._input_queue.get()) is None:
                return False
            self._jobs += jobs
            for job in jobs:
                self._scheduler.add_request(job.request)
        return True

    def _isolate_failures(self) -> dict[_GenerationJob, Exception]:
        """Rerun each request alone after a failed, possibly partial, step, and return the exceptions by job.

        The requests that succeed are added to the scheduler again.
        """
        failures = {}
        for job in self._jobs:
            self._scheduler.remove_request(job.request)
        for job in self._jobs:
            request = job.request
            n_pieces = len(job.request.pieces)
            # The tokens generated so far are prefilled again, like a prompt.
            request.settings = replace(request.settings, speculate=False)
            if not request.finish_reason:
                try:
                    self._scheduler.add_request(request)
                    while len(request.pieces) == n_pieces:
                        self._scheduler.run_step()
                except Exception as error:
                    failures[job] = error
                self._scheduler.remove_request(request)
        for job in self._jobs:
            if job not in failures:
                self._scheduler.add_request(job.request)
        return failures

    def _publish_outputs(self, failures: dict[_GenerationJob, Exception]) -> None:
        if has_interval_elapsed := time.monotonic() - self._last_publish_time >= _PUBLISH_INTERVAL_SECONDS:
            self._last_publish_time = time.monotonic()
        ready_jobs = [job for job in self._jobs if job in failures or job.should_publish(has_interval_elapsed)]
        if not (outputs := [(job.output_queue, failures.get(job) or job.take_delta()) for job in ready_jobs]):
            return
        self._jobs = [job for job in self._jobs if job not in failures and not job.request.finish_reason]
        with suppress(RuntimeError):  # the event loop is closed
            self._loop.call_soon_threadsafe(_enqueue_outputs, outputs)  # one wakeup per step


def _enqueue_outputs(outputs: list[tuple[OutputQueue, OutputDelta | Exception]]) -> None:
    for output_queue, output in outputs:
        output_queue.put_nowait(output)
