"""Finds the memory behind a caller's buffer, and the GPU work that I/O on it must follow."""

import contextlib
import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from . import _native
from ._current_gpu import current_gpu

# These are the values of DLPack's DLDeviceType that the engine can reach.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
# CUDA's legacy default stream has this handle.
_LEGACY_STREAM = 1


@dataclass(frozen=True, slots=True)
class Memory:
    """A contiguous range of host or GPU memory."""

    address: int
    size: int
    readonly: bool
    owner: object
    """The owner keeps the range allocated for as long as it is referenced."""
    fence: _native.Fence | None = None
    """The fence marks the buffer's queued GPU work. It is None if there is none to wait for."""


def memory_of(buffer: Any) -> Memory:
    """Describes `buffer` by the first protocol that it supports."""
    torch = sys.modules.get("torch")
    if torch is not None and type(buffer) is torch.Tensor and _is_plain_on_gpu(torch, buffer):
        return _from_gpu_tensor(torch, buffer)
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError, BufferError):
        pass
    else:
        return _from_view(view)
    if hasattr(buffer, "__dlpack__"):
        return _from_dlpack(buffer)
    interface = getattr(buffer, "__cuda_array_interface__", None)
    if interface is not None:
        return _from_cuda_array(buffer, interface)
    raise TypeError(
        f"a {type(buffer).__name__} is not a buffer: pass an object with __dlpack__, "
        "__cuda_array_interface__ or the buffer protocol"
    )


def writable_memory(buffer: Any) -> Memory:
    """Describes a buffer that a read is to fill."""
    memory = memory_of(buffer)
    if memory.readonly:
        raise ValueError("the buffer is read-only: a read needs a writable one")
    return memory


def increment_version(buffer: object) -> None:
    """Bumps a tensor's version, so that autograd notices that a read overwrites it."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        torch.autograd.graph.increment_version(buffer)


def _is_plain_on_gpu(torch: Any, tensor: Any) -> bool:
    """Whether a tensor's values are its bytes on a GPU, and autograd has no claim on them."""
    return bool(
        tensor.is_cuda
        and torch.version.hip is None
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )


def _from_gpu_tensor(torch: Any, tensor: Any) -> Memory:
    """Goes round DLPack, whose export takes longer than a small read does."""
    address, stream = tensor.data_ptr(), torch.cuda.current_stream(tensor.get_device())
    fence = _native.fence(stream.cuda_stream, address)
    return Memory(address, tensor.nbytes, False, tensor.untyped_storage(), fence)


def _from_view(view: memoryview) -> Memory:
    if view.nbytes == 0:
        return Memory(0, 0, view.readonly, view)
    _require_contiguous(view.shape or (), view.strides, view.itemsize)
    # In a struct's format, field names stand between colons, and may contain an "O" too.
    if "O" in "".join(view.format.split(":")[::2]):
        raise TypeError("the buffer holds Python objects: pass one of plain numbers")
    return Memory(_native.host_address(view), view.nbytes, view.readonly, view)


def _from_dlpack(buffer: Any) -> Memory:
    # PyTorch negates lazily, and would export a negated view's values with the wrong sign.
    if hasattr(buffer, "is_neg") and buffer.is_neg():
        raise ValueError("the tensor is a negated view: pass its .resolve_neg()")
    kind, gpu = buffer.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"DLPack device type {int(kind)} is neither host nor CUDA memory")
    # The producer, the library that made the buffer, makes the stream that we pass wait for its own
    # work on the buffer. A fence on our stream therefore covers that work.
    stream = _native.consumer_stream(gpu) if kind in (_CUDA, _CUDA_MANAGED) else None
    with contextlib.nullcontext() if stream is None else current_gpu(buffer, gpu):
        try:
            capsule = buffer.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:  # The producer predates DLPack 1.0.
            capsule = buffer.__dlpack__(stream=stream)
    address, size, shape, strides, readonly = _native.dlpack_layout(capsule)
    _require_contiguous(shape, strides, 1)
    fence = None if stream is None else _native.fence(stream, address)
    return Memory(address, size, readonly, (buffer, capsule), fence)


def _from_cuda_array(buffer: Any, interface: dict[str, Any]) -> Memory:
    if interface.get("mask") is not None:
        raise ValueError("masked arrays are not supported: pass the underlying array")
    itemsize = int(interface["typestr"][2:].partition("[")[0])
    _require_contiguous(interface["shape"], interface.get("strides"), itemsize)
    address, readonly = interface["data"]
    size = math.prod(interface["shape"]) * itemsize
    # Before version 3 the interface names no stream, and by convention the default stream is meant.
    stream = interface.get("stream") if interface.get("version", 0) >= 3 else _LEGACY_STREAM
    fence = None if stream is None else _native.fence(stream, address)
    return Memory(address, size, bool(readonly), buffer, fence)


def _require_contiguous(shape: Sequence[int], strides: Sequence[int] | None, unit: int) -> None:
    """Raises ValueError unless the layout is C-contiguous. `unit` is one element's stride."""
    if strides is None or 0 in shape:
        return
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != unit:
            raise ValueError(
                f"the buffer is not C-contiguous (shape {tuple(shape)}, strides "
                f"{tuple(strides)}): pass a contiguous one"
            )
        unit *= length


class Registration:
    """Keeps a GPU buffer registered, which opens the `direct` route to it.

    Registering is optional. It pays for a buffer that is used many times, on a machine with the
    kernel module. The buffer stays allocated until the registration is closed, by `close`, by the
    end of a `with` block or by garbage collection.

    Args:
        buffer: any buffer that `File` takes. If peer-to-peer DMA cannot reach it, registering still
            succeeds, and I/O takes another route.

    Raises:
        TypeError: the object is not a buffer.
        ValueError: the buffer is not contiguous.
        gpudio.Error: the buffer is empty, or its address is already registered.
    """

    def __init__(self, buffer: object) -> None:
        memory = memory_of(buffer)
        _native.register(memory.address, memory.size)
        self._release = weakref.finalize(self, _deregister, memory)
        self._release.atexit = False

    def close(self) -> None:
        """Deregisters the buffer. A second call does nothing."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _deregister(memory: Memory) -> None:
    """Takes the whole `Memory`, so that the finalizer keeps the buffer alive until it has run."""
    _native.deregister(memory.address)
