"""Keeps the main thread's alternate signal stack valid, on Linux.

The CPU plugin of each `ov.Core` installs such a stack, and restores the previous one when it is freed. If a program
frees two cores in the order of their creation, the restored stack is already unmapped. Python's handlers use that
stack, so a signal such as Ctrl-C then overwrites whatever was mapped there next: often a model's weights.
"""

import ctypes
import sys
import threading

_STACK_BYTES = 1 << 18  # a signal frame with AMX's registers takes about 12 KiB, and faulthandler also runs on it


class _StackDescription(ctypes.Structure):
    _fields_ = (("ss_sp", ctypes.c_void_p), ("ss_flags", ctypes.c_int), ("ss_size", ctypes.c_size_t))


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
    _libc.malloc.restype = ctypes.c_void_p
    _stack = _StackDescription(_libc.malloc(_STACK_BYTES), 0, _STACK_BYTES)  # never freed: a signal may arrive at exit


def install_signal_stack() -> None:
    """Call it before mapping or allocating memory whose contents must last."""
    if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
        _libc.sigaltstack(ctypes.byref(_stack), None)
