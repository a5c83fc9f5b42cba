"""The compiled models of one runner, each compiled on first use."""

import itertools
import math
from collections.abc import Callable, Hashable

import openvino as ov

from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.memory_budget import can_copy_constants


class ModelCache[Key: Hashable, Request: InferRequest = InferRequest]:
    """Evicts the least recently used models to stay within `max_count`, and to fit another copy of the weights.

    `copied_bytes` is the size of the constants that each model copies. If it is 0, memory causes no eviction.
    """

    def __init__(self, copied_bytes: int = 0, max_count: float = math.inf) -> None:
        self._copied_bytes = copied_bytes
        self._max_count = max_count
        self._requests: dict[Key, Request] = {}
        self._last_uses: dict[Key, int] = {}
        self._clock = itertools.count()
        self.compilation_count = 0

    @property
    def compiled_models(self) -> list[ov.CompiledModel]:
        """In the order of compilation."""
        return [request.compiled_model for request in self._requests.values()]

    def get_request(self, key: Key, compile_request: Callable[[Key], Request]) -> Request:
        self._last_uses[key] = next(self._clock)
        if key not in self._requests:
            while self._requests and self._is_full():
                del self._requests[min(self._requests, key=self._last_uses.__getitem__)]
            self._requests[key] = compile_request(key)
            self.compilation_count += 1
        return self._requests[key]

    def clear_models(self) -> None:
        self._requests.clear()

    def _is_full(self) -> bool:
        lacks_memory = self._copied_bytes > 0 and not can_copy_constants(self._copied_bytes)
        return lacks_memory or len(self._requests) >= self._max_count
