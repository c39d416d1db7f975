"""Tells whether and when the engine may access a tensor's memory directly."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import torch

MIB = 1 << 20
META = torch.device("meta")
_CAPTURE_MODE_RELAXED = 2


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are exactly the `nbytes` bytes at its `data_ptr`."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the memory of a tensor that `is_addressable`, as one row of bytes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """Returns a storage's memory as one row of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def addressable_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that `is_addressable`, on the tensor's GPU if it has one."""
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=nearest_device(tensor))
    return plain.copy_(tensor.detach())


def converts_alike(stored: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a GPU converts between two dtypes with the same rounding as the CPU."""
    return stored == wanted or {stored, wanted} <= {torch.float32, torch.float16, torch.bfloat16}


def nearest_device(tensor: torch.Tensor) -> torch.device:
    """Returns the device for a staging copy of `tensor`: its GPU if it has one, or else the CPU."""
    return tensor.device if tensor.is_cuda else torch.device("cpu")


def synchronize_streams(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the current stream of each GPU that holds one of the tensors.

    Even a newly allocated tensor needs this, because PyTorch's allocator hands out memory that
    queued kernels are still using.
    """
    for gpu in {tensor.get_device() for tensor in tensors if tensor.is_cuda}:
        with sparing_captures():
            torch.cuda.current_stream(gpu).synchronize()


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """Lets this thread wait and pin memory while another stream is captured into a CUDA graph.

    In a thread's default mode, such a call fails and cancels the capture.
    """
    exchange, mode = _capture_mode_exchange(), ctypes.pointer(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    status = exchange(mode)
    try:
        yield
    finally:
        if status == 0:
            exchange(mode)


@functools.cache
def _capture_mode_exchange() -> Callable[[object], int]:
    """Returns the call from the driver that PyTorch has loaded, since PyTorch has no binding."""
    try:
        return ctypes.PyDLL("libcuda.so.1", os.RTLD_NOLOAD).cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return lambda _mode: 1
