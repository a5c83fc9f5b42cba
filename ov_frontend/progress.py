"""Progress bars for long work, on standard error."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from tqdm import tqdm

# None shows bars only on a terminal. The command sets True or False.
progress_enabled: ContextVar[bool | None] = ContextVar("progress_enabled", default=None)


def configure_progress_bars(show: bool | None) -> None:
    progress_enabled.set(show)
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed process would leak


def create_progress_bar(description: str, total: int | None = None, **options: Any) -> tqdm[NoReturn]:
    """Return a bar that appears after half a second, and is erased when it is closed."""
    show = progress_enabled.get()
    options = {"delay": 0.5, "leave": False, "disable": None if show is None else not show} | options
    return tqdm(desc=description, total=total, **options)


@contextmanager
def show_elapsed_time(description: str) -> Iterator[None]:
    """Show the elapsed time during one long call that reports no progress."""
    done = threading.Event()
    with create_progress_bar(description, bar_format="{desc}: {elapsed}") as bar:

        def refresh_bar() -> None:
            while not done.wait(0.25):
                bar.update()

        thread = threading.Thread(target=refresh_bar, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
