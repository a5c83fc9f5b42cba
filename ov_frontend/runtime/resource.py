"""A part of a model that is created on first use and released when the model is closed."""

import threading
from collections.abc import Callable

from op_table.errors import InputError


class Resource[T]:
    """Sequences, streams and schedulers refer to a resource and never to its value, so `close` frees the value."""

    def __init__(self, create_value: Callable[[], T]) -> None:
        self.lock = threading.RLock()  # hold it while using a value that is not thread-safe
        self._create_value: Callable[[], T] | None = create_value
        self._value: T | None = None

    def get_value(self) -> T:
        """Return the value, creating it if necessary. Raise InputError if the resource is closed."""
        if (value := self._value) is not None:
            return value
        with self.lock:
            if self._create_value is None:
                raise InputError("the model has been closed")
            if self._value is None:
                self._value = self._create_value()
            return self._value

    def close(self) -> None:
        """Release the value, after the current holder of `lock` has finished."""
        with self.lock:
            self._create_value = None
            self._value = None
