"""Queries OpenCL for a GPU's driver version, which OpenVINO does not report."""

import ctypes
import sys
from collections.abc import Callable

_CL_DEVICE_TYPE_ALL = 0xFFFFFFFF
_CL_DEVICE_NAME = 0x102B
_CL_DRIVER_VERSION = 0x102D
_MAX_HANDLES = 32
_MAX_STRING_BYTES = 256


def query_driver_version(full_name: str) -> str | None:
    """Return the driver version of the GPU whose FULL_DEVICE_NAME is `full_name`, or None if it is not found."""
    try:
        opencl = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    except OSError:
        return None

    def query_string(device: ctypes.c_void_p, key: int) -> str:
        value = ctypes.create_string_buffer(_MAX_STRING_BYTES)
        opencl.clGetDeviceInfo(device, key, ctypes.c_size_t(_MAX_STRING_BYTES), value, None)
        return value.value.decode(errors="replace").strip()

    for platform in _query_handles(opencl.clGetPlatformIDs):
        for device in _query_handles(opencl.clGetDeviceIDs, platform, ctypes.c_uint64(_CL_DEVICE_TYPE_ALL)):
            if (name := query_string(device, _CL_DEVICE_NAME)) and name in full_name:
                return query_string(device, _CL_DRIVER_VERSION)
    return None


def _query_handles(function: Callable[..., int], *arguments: object) -> list[ctypes.c_void_p]:
    handles = (ctypes.c_void_p * _MAX_HANDLES)()
    count = ctypes.c_uint()
    error_code = function(*arguments, _MAX_HANDLES, handles, ctypes.byref(count))
    return [] if error_code else [ctypes.c_void_p(handle) for handle in handles[: count.value]]
