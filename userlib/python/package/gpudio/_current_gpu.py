"""Makes a buffer's GPU the current one while the buffer is exported through DLPack.

The library that made the buffer orders the export with the current GPU's stream, and PyTorch
refuses to export a tensor of any other GPU.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager

from . import _native


def current_gpu(buffer: object, gpu: int) -> AbstractContextManager[object]:
    """Returns a context manager that makes `gpu` current for the library that made `buffer`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        # PyTorch may track a current GPU that it has not told the driver about, so only its own
        # guard switches reliably.
        guard: AbstractContextManager[object] = torch.cuda.device(gpu)
        return guard
    device = ctypes.c_int()
    if _driver().cuCtxGetDevice(ctypes.byref(device)) == 0 and device.value == gpu:
        return contextlib.nullcontext()
    return _pushed(_primary_context(gpu))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    """Calls a function of the CUDA driver, and raises `gpudio.Error` if it fails."""
    if status := getattr(_driver(), name)(*arguments):
        raise _native.Error(f"{name} failed with CUDA error {status}")


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    """Returns the GPU's primary context, which stays retained until the process ends."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextlib.contextmanager
def _pushed(context: ctypes.c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
