"""Scoped assignment of a context variable."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar


@contextmanager
def set_context_variable[T](variable: ContextVar[T], value: T) -> Generator[T]:
    """Set `variable` to `value` for the duration of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
