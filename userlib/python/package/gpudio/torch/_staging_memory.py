"""The host memory into which `async_save` copies a state. It is reused from save to save.

The pool belongs to the process, because many programs make a new writer for each save.
"""

import ctypes
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .._interruptions import try_start
from ._memory import (
    MIB,
    addressable_copy,
    as_bytes,
    is_addressable,
    sparing_captures,
    synchronize_streams,
)
from ._pieces import Piece, visit_pieces

# A block is pinned in steps, because the program's own CUDA calls may have to wait for each.
_PIN_STEP = 64 * MIB
_PORTABLE = 1
# Each tensor starts at a multiple of this, which suits every dtype.
_ALIGNMENT = 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Block:
    """A mapping for one staged state. It is unmapped once the pool and all tensors have let go.

    Pinning is far slower than copying, so it happens after the first copy, on a thread of its own.
    That may race with later copies: `pinned` only grows, and a plain copy suits any memory.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if self.address == -1:
            raise MemoryError(
                f"there are no {size} bytes of host memory to stage the state in: wait for earlier "
                "saves, or use dcp.save, which needs none"
            )
        _libc.madvise(self.address, size, mmap.MADV_HUGEPAGE)
        self._steps: list[tuple[int, int]] = []
        """The address of each pinned step, with the GPU whose context has pinned it."""
        self._pinning: threading.Thread | None = None
        weakref.finalize(self, _unmap, self.address, size, self._steps, os.getpid()).atexit = False

    @property
    def pinned(self) -> int:
        """The number of bytes at the block's start that are pinned."""
        return min(len(self._steps) * _PIN_STEP, self.size)

    def start_pinning(self, gpu: int) -> None:
        """Pins the block in the background. Only the first call does anything."""
        if self._pinning is None:
            self._pinning = threading.Thread(None, _pin, "gpudio-pin", (weakref.ref(self), gpu))
            if not try_start(self._pinning):
                self._pinning = None

    def pin_step(self, gpu: int) -> bool:
        """Pins the next step, and returns whether to go on."""
        address, size = self.address + self.pinned, min(_PIN_STEP, self.size - self.pinned)
        # A fork would copy pinned pages at once, for each worker of a DataLoader.
        _libc.madvise(address, size, mmap.MADV_DONTFORK)
        with sparing_captures():
            status = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
        if status:
            _libc.madvise(address, size, mmap.MADV_DOFORK)
            logging.getLogger("gpudio").warning(
                "async_save will stall for longer: CUDA error %d while pinning its memory", status
            )
            return False
        self._steps.append((address, gpu))
        return self.pinned < self.size


def _pin(block: "weakref.ref[_Block]", gpu: int) -> None:
    # Without a current GPU, the thread would make a context on the first one.
    torch.cuda.set_device(gpu)
    while threading.main_thread().is_alive() and (alive := block()) and alive.pin_step(gpu):
        del alive


def _unmap(address: int, size: int, steps: list[tuple[int, int]], pid: int) -> None:
    # A forked child lacks the pinned pages, and may have mapped something else in their place.
    if os.getpid() != pid:
        return
    for step, gpu in steps:
        with torch.cuda.device(gpu), sparing_captures():
            if int(torch.cuda.cudart().cudaHostUnregister(step)):
                # Copies to a later mapping at this address would go to the old pages, so it stays.
                return
    _libc.munmap(address, size)


class _Lease:
    """The use of a block for one staged state. It ends when the last of its tensors has gone."""

    def __init__(self, block: _Block, buffer: object) -> None:
        self.block, self._buffer = block, weakref.ref(buffer)

    @property
    def has_ended(self) -> bool:
        return self._buffer() is None


class _Pool:
    """Each block's latest lease."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._leases = threading.Lock(), list[_Lease]()

    def take(self, size: int) -> tuple[_Block, Any]:
        """Returns a block of at least `size` bytes, and the buffer that its tensors must hold.

        Spare blocks that overlapping saves have left are dropped, and so are those that the state
        has outgrown. A far larger block stays, for the state that it was made for.
        """
        with self._lock:
            idle = [one for one in self._leases if one.block.size <= 2 * size and one.has_ended]
            fitting = [one for one in idle if one.block.size >= size]
            self._leases = [one for one in self._leases if one not in (fitting or idle)]
            block = max((one.block for one in fitting), key=lambda b: b.pinned, default=None)
            block = block or _Block(size)
            buffer: Any = (ctypes.c_char * block.size).from_address(block.address)
            buffer.block = block
            self._leases.append(_Lease(block, buffer))
            return block, buffer

    def release(self) -> None:
        """Drops the blocks that are not in use."""
        with self._lock:
            self._leases = [one for one in self._leases if not one.has_ended]


pool = _Pool()
os.register_at_fork(after_in_child=pool.reset)


def copy_to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns copies of dense CPU or GPU tensors, none empty, after the current streams' work."""
    starts, end = [], 0
    for tensor in tensors:
        starts.append(end)
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    block, buffer = pool.take(end)
    # Each copy has a storage of its own, since torch.save writes a tensor's whole storage.
    copies = [
        torch.frombuffer(buffer, dtype=torch.uint8, count=tensor.nbytes, offset=start)
        for tensor, start in zip(tensors, starts, strict=True)
    ]
    moves = list(zip(tensors, copies, strict=True))
    _copy([move for move in moves if is_addressable(move[0])], block)
    for tensor, copy in moves:
        # These go one at a time, which bounds the memory of their contiguous copies.
        if not is_addressable(tensor):
            _copy([(addressable_copy(tensor), copy)], block)
    if gpus := [tensor.get_device() for tensor in tensors if tensor.is_cuda]:
        block.start_pinning(gpus[0])
    # Without `data`, each view would hold its base.
    return [copy.view(tensor.dtype).view(tensor.shape).data for tensor, copy in moves]


def _copy(moves: list[tuple[torch.Tensor, torch.Tensor]], block: _Block) -> None:
    """Copies the bytes of each tensor to its place in the block, and waits for that."""
    all_sources = [source for source, _ in moves]
    sources: list[torch.Tensor] = []
    # A thread can outlast a Ctrl-C. Through these it holds the block, which no save then takes.
    targets: list[torch.Tensor] = []

    def visit(pieces: list[Piece], addresses: list[int]) -> None:
        for piece, address in zip(pieces, addresses, strict=True):
            ctypes.memmove(targets[piece.tensor].data_ptr() + piece.start, address, piece.size)

    synchronize_streams(all_sources)
    try:
        for source, target in moves:
            if _takes_dma(source, target, block):
                _queue_dma(as_bytes(source), target, target.data_ptr() - block.address)
            else:
                sources.append(source)
                targets.append(target)
        visit_pieces(sources, visit)
    finally:
        synchronize_streams(all_sources)


def _takes_dma(source: torch.Tensor, target: torch.Tensor, block: _Block) -> bool:
    return source.is_cuda and target.data_ptr() + target.nbytes <= block.address + block.pinned


def _queue_dma(source: torch.Tensor, target: torch.Tensor, offset: int) -> None:
    """Queues a copy to `offset` of a block. One CUDA copy must not span two pinned steps."""
    start = 0
    while start < len(source):
        end = start + _PIN_STEP - (offset + start) % _PIN_STEP
        target[start:end].copy_(source[start:end], non_blocking=True)
        start = end
