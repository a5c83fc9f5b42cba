"""Prepares the interpreter for a call to OpenVINO that calls back into a kernel's Python operation."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_SWITCH_INTERVAL_SECONDS = 1e-5

_switch_interval_lock = threading.Lock()
_saved_switch_intervals: list[float] = []  # one for each running call; the first is the program's setting


@contextmanager
def prepare_for_callbacks() -> Iterator[None]:
    with _defer_signal_handlers(), _shorten_switch_interval():
        yield


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    """A step takes the GIL hundreds of times. By default, a busy Python thread would delay each of those by 5 ms."""
    with _switch_interval_lock:
        _saved_switch_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        with _switch_interval_lock:
            sys.setswitchinterval(_saved_switch_intervals.pop())


@contextmanager
def _defer_signal_handlers() -> Iterator[None]:
    """Run the handlers after the block, as for any native call.

    OpenVINO turns an exception in a Python operation, such as KeyboardInterrupt, into a RuntimeError.
    """
    if threading.current_thread() is not threading.main_thread():  # no other thread runs handlers
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    pending: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, pending.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)
