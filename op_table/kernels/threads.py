"""Runs machine code on OpenVINO's TBB threads. A separate pool would compete with them, since they spin while idle.

TBB's templates call a small binary interface, `tbb::detail::r1`, which this module calls in the same way. The layouts
below are those of `_task.h` and `task_group.h`, which are in OpenVINO's wheel.
"""

import ctypes
import sys
from functools import cache
from pathlib import Path

import openvino as ov
from llvmlite import ir

from op_table.kernels.codegen import I8, I32, I64, POINTER, VOID, FunctionBuilder, IRValue
from op_table.kernels.machine_code import define_symbol

_INTERFACE_MAJOR_VERSION = 12
_MAX_THREADS = 256
_CONTEXT_BYTES = 128
_CONTEXT_VERSION_OFFSET = 12  # the traits that follow it are 0, for an isolated context

# The state of one parallel call, in memory that the caller provides, aligned to 64 bytes.
_WAIT_CONTEXT_OFFSET = 0  # a version, and then the number of unfinished tasks
_VTABLE_OFFSET = 64
_VTABLE_SLOTS = 4  # `execute` and `cancel` follow two destructors, or one on Windows; TBB calls no destructor
_TASKS_OFFSET = 128
_TASK_BYTES = 128  # TBB's 64 bytes, and then the address of the state
STATE_BYTES = _TASKS_OFFSET + _MAX_THREADS * _TASK_BYTES

_SYMBOLS = {  # as GCC and as MSVC mangle each name
    "initialize": (
        "_ZN3tbb6detail2r110initializeERNS0_2d118task_group_contextE",
        "?initialize@r1@detail@tbb@@YAXAEAVtask_group_context@d1@23@@Z",
    ),
    "max_concurrency": (
        "_ZN3tbb6detail2r115max_concurrencyEPKNS0_2d115task_arena_baseE",
        "?max_concurrency@r1@detail@tbb@@YAHPEBVtask_arena_base@d1@23@@Z",
    ),
    "spawn": (
        "_ZN3tbb6detail2r15spawnERNS0_2d14taskERNS2_18task_group_contextE",
        "?spawn@r1@detail@tbb@@YAXAEAVtask@d1@23@AEAVtask_group_context@523@@Z",
    ),
    "wait": (
        "_ZN3tbb6detail2r14waitERNS0_2d112wait_contextERNS2_18task_group_contextE",
        "?wait@r1@detail@tbb@@YAXAEAVwait_context@d1@23@AEAVtask_group_context@523@@Z",
    ),
    "notify_waiters": ("_ZN3tbb6detail2r114notify_waitersEm", "?notify_waiters@r1@detail@tbb@@YAX_K@Z"),
}


_CONTEXT_SYMBOL = "tbb_context"
_context = (ctypes.c_uint8 * _CONTEXT_BYTES)()


@cache
def load_thread_library() -> None:
    """Define the symbols that the code from this module uses. Raise OSError unless OpenVINO has a compatible TBB."""
    is_windows = sys.platform == "win32"
    path = Path(ov.__file__).with_name("libs") / ("tbb12.dll" if is_windows else "libtbb.so.12")
    library = ctypes.CDLL(str(path))
    try:
        version = library.TBB_runtime_interface_version()
        functions = {name: library[symbols[is_windows]] for name, symbols in _SYMBOLS.items()}
    except AttributeError as error:
        raise OSError(f"{path} lacks a required function: {error}") from error
    if version // 1000 != _INTERFACE_MAJOR_VERSION:
        raise OSError(f"{path} has the interface version {version}, not {_INTERFACE_MAJOR_VERSION}xxx")
    _context[_CONTEXT_VERSION_OFFSET] = 1
    functions["initialize"](_context)
    define_symbol(_CONTEXT_SYMBOL, ctypes.addressof(_context))
    for name, function in functions.items():
        define_symbol(f"tbb_{name}", ctypes.cast(function, ctypes.c_void_p).value or 0)


def count_threads(builder: FunctionBuilder) -> IRValue:
    """Return the concurrency of the current arena, which is the compiled model's number of threads."""
    concurrency = builder.call_intrinsic("tbb_max_concurrency", I32, POINTER(None))
    return builder.select_min(builder.sext(concurrency, I64), _MAX_THREADS)


def call_in_parallel(builder: FunctionBuilder, worker: ir.Function, state: IRValue, thread_count: IRValue) -> None:
    """Call `worker(state)` `thread_count` times, once on this thread, and wait for all the calls."""
    context = builder.module.globals.get(_CONTEXT_SYMBOL) or ir.GlobalVariable(builder.module, I8, _CONTEXT_SYMBOL)
    task_count = builder.sub(thread_count, I64(1))
    builder.store_value(I64(1), state, _WAIT_CONTEXT_OFFSET)
    builder.store_value(task_count, state, _WAIT_CONTEXT_OFFSET + 8)
    execute_task = _build_task_method(builder.module, worker)
    for slot in range(_VTABLE_SLOTS):
        builder.store_value(execute_task, state, _VTABLE_OFFSET + 8 * slot)
    with builder.emit_loop(0, task_count) as index:
        task = builder.compute_address(state, _TASKS_OFFSET, builder.multiply_sizes(index, _TASK_BYTES))
        builder.store_value(ir.VectorType(I64, 8)(None), task)
        builder.store_value(builder.compute_address(state, _VTABLE_OFFSET), task)
        builder.store_value(state, task, 64)
        builder.call_intrinsic("tbb_spawn", VOID, task, context)
    builder.call(worker, [state])
    with builder.if_then(builder.icmp_signed(">", task_count, I64(0))):
        builder.call_intrinsic("tbb_wait", VOID, builder.compute_address(state, _WAIT_CONTEXT_OFFSET), context)


def _build_task_method(module: ir.Module, worker: ir.Function) -> ir.Function:
    builder = FunctionBuilder(module, f"{worker.name}_task", POINTER, POINTER, return_type=POINTER)
    state = builder.load_value(POINTER, builder.function.args[0], 64)
    builder.call(worker, [state])
    wait_context = builder.compute_address(state, _WAIT_CONTEXT_OFFSET)
    unfinished = builder.atomic_rmw("sub", builder.compute_address(wait_context, 8), I64(1), "seq_cst")
    with builder.if_then(builder.icmp_signed("==", unfinished, I64(1))):
        builder.call_intrinsic("tbb_notify_waiters", VOID, wait_context)
    builder.ret(POINTER(None))  # no task to run next
    return builder.function
