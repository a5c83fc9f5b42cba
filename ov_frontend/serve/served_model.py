"""A served model with its threads, and its lookup by name."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request

from ov_frontend import progress
from ov_frontend.serve.errors import HTTPError
from ov_frontend.serve.metrics import MeteredWorker, Metrics
from ov_frontend.serve.worker import GenerationWorker


class ServedModel:
    def __init__(self, name: str, model: Any) -> None:
        self.name = name
        self.model = model
        self.created = int(time.time())
        self.metrics = Metrics()
        self._executor = ThreadPoolExecutor(1, name, progress.progress_enabled.set, (False,))
        self._worker: GenerationWorker | None = None

    @property
    def n_generations(self) -> int:
        return len(self._worker or ())

    async def get_worker(self) -> GenerationWorker:
        """Return the worker. It is created on first use, so that serving only embeddings compiles nothing else."""
        loop = asyncio.get_running_loop()

        def ensure_worker() -> GenerationWorker:
            if self._worker is None:
                self._worker = MeteredWorker(self.model, loop, self.metrics)
            return self._worker

        return await self.run_in_executor(ensure_worker) if self._worker is None else self._worker

    async def run_in_executor[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the model's single-thread executor. It never starts if the request is canceled first."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        if self._worker is not None:
            self._worker.close()


def find_served_model(request: Request, name: str | None, *model_classes: type) -> ServedModel:
    """Return the model called `name`, which is only a dictionary key and never a path.

    If exactly one model is an instance of `model_classes`, an omitted or unknown `name` selects it.
    """
    models: Mapping[str, ServedModel] = request.app.state.models
    candidates = [
        served_model for served_model in models.values() if isinstance(served_model.model, model_classes or object)
    ]
    if name not in models and len(candidates) == 1 and model_classes:
        return candidates[0]
    if name is None or name not in models:
        message = f"unknown model {name!r}; the available models are {', '.join(models)}"
        raise HTTPError(404, message, "model_not_found", "model")
    if models[name] not in candidates:
        raise HTTPError(400, f"model {name} does not support {request.url.path}", param="model")
    return models[name]
