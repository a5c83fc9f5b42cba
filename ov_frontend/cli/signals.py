"""Exits promptly on SIGINT or SIGTERM, with no traceback and no temporary files left behind."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import NoReturn

from ov_frontend.formats.atomic import delete_temporary_paths

_UNWIND_TIMEOUT_SECONDS = 0.5  # unwinding closes files, kills a child process and restores the terminal
_CLEANUP_TIMEOUT_SECONDS = 5


@contextmanager
def exit_on_signals() -> Generator[None]:
    """Exit the process if SIGINT or SIGTERM arrives in the block.

    Python runs signal handlers only between native calls, which can take minutes, so a watchdog thread also receives
    the signal through the wakeup file descriptor.
    """
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, _: object) -> None:
        if not received_signals:
            received_signals.append(signal_number)
            _suppress_stderr()
            raise KeyboardInterrupt

    def run_watchdog() -> None:
        while (
            signal.getsignal(signal_number := reader.recv(1)[0]) is not raise_interrupt
        ):  # the server installs other handlers
            pass
        time.sleep(_UNWIND_TIMEOUT_SECONDS)
        exit_immediately(signal_number)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    threading.Thread(target=run_watchdog, daemon=True).start()
    try:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # a shell sets SIG_IGN for a background job
                signal.signal(signal_number, raise_interrupt)
        yield
    finally:
        if received_signals:
            exit_immediately(received_signals[0])


def exit_immediately(signal_number: int) -> NoReturn:
    """Delete temporary paths and exit without joining threads, with the shell's status of 128 + `signal_number`."""
    _suppress_stderr()
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while not delete_temporary_paths() and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(128 + signal_number)


def _suppress_stderr() -> None:
    """Redirect stderr to the null device, to hide errors that the exit causes, such as an interrupted import."""
    if os.isatty(stderr_fd := sys.stderr.fileno()):
        os.write(stderr_fd, b"\n")  # ends the line of a reply or a progress bar
    with open(os.devnull, "wb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), stderr_fd)
