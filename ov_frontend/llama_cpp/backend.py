"""A ggml backend in Python. It supports every op, allocates in host memory, and passes each graph to a callback."""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import addressof, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from op_table.errors import UnsupportedError
from op_table.ggml.tensor import Bytes
from ov_frontend.llama_cpp import structs
from ov_frontend.llama_cpp.library import SharedLibraries, open_llama

log = logging.getLogger("ov_frontend.native.backend")  # the name in docs/llama-cpp.md, which users configure

type ComputeCallback = Callable[[int], None]  # its argument is the address of a ggml_cgraph

_ALIGNMENT = 64
_STATUS_FAILED = -1
_LOG_LEVEL_ERROR = 4
_POINTER = c_void_p


class _LlamaCppCallState(threading.local):
    """The state that the callbacks share with this thread's current call into llama.cpp."""

    compute: ComputeCallback | None = None
    exception: BaseException | None = None
    logged_errors: tuple[str, ...] = ()
    allocated_buffers: tuple[int, ...] = ()


@cache
def get_backend(directory: Path) -> OpenVINOBackend:
    """Return the backend for the libraries in `directory`. It is never freed, since they keep pointers to it."""
    return OpenVINOBackend(open_llama(directory))


class OpenVINOBackend:
    def __init__(self, llama: SharedLibraries) -> None:
        self.llama = llama
        self._call_state = _LlamaCppCallState()
        self._callbacks: list[Any] = []
        self._memory: dict[int, Bytes] = {}
        self._uncleared_buffers: set[int] = set()
        self._name = ctypes.create_string_buffer(b"ov-frontend", 16)  # its 16 bytes are also the backend's GUID
        get_name = self._create_callback(lambda _: addressof(self._name), _POINTER, _POINTER)
        self.cpu_device = llama.ggml_backend_dev_by_type(structs.CPU_DEVICE)
        host_buffer_type = structs.GgmlBufferType.from_address(llama.ggml_backend_dev_buffer_type(self.cpu_device))

        device = structs.GgmlDevice(get_name=get_name, get_description=get_name)
        self.device = device
        self._registry = structs.GgmlRegistry(structs.BACKEND_API_VERSION, get_name)
        self._registry.get_device_count = self._create_callback(lambda _: 1, c_size_t, _POINTER)
        self._registry.get_device = self._create_callback(lambda *_: addressof(device), _POINTER, _POINTER, c_size_t)
        self._buffer_type = structs.GgmlBufferType(
            get_name, self._create_callback(self._allocate_buffer, _POINTER, _POINTER, c_size_t)
        )
        self._buffer_type.get_alignment = host_buffer_type.get_alignment
        self._buffer_type.is_host = host_buffer_type.is_host
        self._backend = structs.GgmlBackend(
            addressof(self._name), get_name, self._create_callback(lambda _: None, None, _POINTER)
        )
        self._backend.graph_compute = self._create_callback(
            self._compute_graph, c_int, _POINTER, _POINTER, on_failure=_STATUS_FAILED
        )
        self._backend.device = self._buffer_type.device = addressof(device)

        device.reg = addressof(self._registry)
        device.get_memory = self._create_callback(self._report_memory, None, _POINTER, _POINTER, _POINTER)
        device.get_type = self._create_callback(lambda _: structs.GPU_DEVICE, c_int, _POINTER)
        device.get_props = self._create_callback(self._report_properties, None, _POINTER, _POINTER)
        device.init_backend = self._create_callback(lambda *_: addressof(self._backend), _POINTER, _POINTER, _POINTER)
        device.get_buffer_type = self._create_callback(lambda _: addressof(self._buffer_type), _POINTER, _POINTER)
        device.buffer_from_host_ptr = self._create_callback(
            self._wrap_host_memory, _POINTER, _POINTER, _POINTER, c_size_t, c_size_t
        )
        # These two run thousands of times per graph, so they use `is_host`, a C function that always returns true.
        device.supports_op = device.supports_buft = host_buffer_type.is_host

        self._on_free = self._create_callback(self._free_buffer, None, _POINTER)
        self._on_clear = self._create_callback(self._clear_buffer, None, _POINTER, c_uint8)
        self.on_cpu_node = self._create_callback(_reject_cpu_node, c_bool, _POINTER, on_failure=True)
        llama.llama_log_set(self._create_callback(self._log_message, None, c_int, c_char_p, _POINTER), None)

    @contextmanager
    def guard_call(self, compute: ComputeCallback | None = None) -> Iterator[None]:
        """Wrap a call into llama.cpp, and re-raise a callback's exception, which cannot propagate through C."""
        call_state = self._call_state
        call_state.compute = compute
        call_state.exception = None
        call_state.logged_errors = ()
        call_state.allocated_buffers = ()
        try:
            yield
        finally:
            exception = call_state.exception
            call_state.compute = None
            call_state.exception = None
        if exception:
            raise exception

    @property
    def last_error(self) -> str:
        """The first error that llama.cpp logged in this thread's last call."""
        return next(iter(self._call_state.logged_errors), "no error was logged")

    @property
    def new_buffers(self) -> tuple[int, ...]:
        """The addresses of the buffers that this thread's last call allocated."""
        return self._call_state.allocated_buffers

    def _create_callback(
        self, function: Callable[..., Any], result_type: Any, *argument_types: Any, on_failure: int = 0
    ) -> int | None:
        """Return the address of a C wrapper of `function`, which saves an exception and returns `on_failure`."""

        def call_guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                self._call_state.exception = self._call_state.exception or error
                return on_failure

        self._callbacks.append(ctypes.CFUNCTYPE(result_type, *argument_types)(call_guarded))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _compute_graph(self, _: int, graph_address: int) -> int:
        if self._call_state.compute is None:
            raise UnsupportedError("llama.cpp computed a graph outside a decode call")
        self._call_state.compute(graph_address)
        return 0

    def _log_message(self, level: int, text: bytes, _: int) -> None:
        line = text.decode(errors="replace").strip()
        log.debug("%s", line)
        if level == _LOG_LEVEL_ERROR:
            self._call_state.logged_errors += (line,)

    def _report_memory(self, _: int, free: int, total: int) -> None:
        """Report a placeholder size: llama.cpp uses it only to split layers among devices, and there is one device."""
        c_size_t.from_address(free).value = c_size_t.from_address(total).value = 1

    def _report_properties(self, _: int, address: int) -> None:
        properties = structs.GgmlDeviceProperties.from_address(address)
        properties.name = properties.description = addressof(self._name)
        properties.type = structs.GPU_DEVICE
        properties.buffer_from_host_ptr = True
        properties.mmap_support = True

    def _wrap_host_memory(self, _: int, address: int, size: int, __: int) -> int:
        return self.llama.ggml_backend_cpu_buffer_from_ptr(address, size)

    def _allocate_buffer(self, buffer_type: int, size: int) -> int:
        """Allocate lazily committed zero pages, so that a cache uses memory only for the tokens that it holds."""
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        aligned_address = memory[-memory.ctypes.data % _ALIGNMENT :].ctypes.data
        buffer = self.llama.ggml_backend_cpu_buffer_from_ptr(aligned_address, size)
        struct = structs.GgmlBuffer.from_address(buffer)
        struct.buft = buffer_type
        struct.free_buffer = self._on_free
        struct.clear = self._on_clear
        self._memory[buffer] = memory
        self._uncleared_buffers.add(buffer)
        self._call_state.allocated_buffers += (buffer,)
        return buffer

    def _clear_buffer(self, buffer: int, value: int) -> None:
        """Fill `buffer` with `value`. Skip llama.cpp's zeroing of a new cache, so that no page is committed."""
        if value or buffer not in self._uncleared_buffers:
            self._memory[buffer].fill(value)
        self._uncleared_buffers.discard(buffer)

    def _free_buffer(self, buffer: int) -> None:
        self._uncleared_buffers.discard(buffer)
        del self._memory[buffer]


def _reject_cpu_node(_: int) -> bool:
    """Raise UnsupportedError. This is the abort callback, which ggml's CPU backend calls after each node."""
    raise UnsupportedError("llama.cpp scheduled a node of this model on ggml's CPU backend")
