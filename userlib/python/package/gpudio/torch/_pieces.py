"""Lets several threads work on the bytes of tensors in host memory, wherever the tensors are.

The tensors are cut into pieces, and the pieces are grouped into chunks. A thread takes one chunk at
a time. If that lies on a GPU, the thread first copies it to a pinned buffer of its own.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._interruptions import suppress_failure, try_start
from ._memory import MIB, as_bytes, sparing_captures

_CHUNK_BYTES = 8 * MIB
_MAX_THREADS = 12


class Piece(NamedTuple):
    """A range of bytes in one of the tensors."""

    tensor: int
    start: int
    size: int


Visit = Callable[[list[Piece], list[int]], None]
"""Takes some pieces and the host address of each. It should release the GIL."""


def visit_pieces(tensors: Sequence[torch.Tensor], visit: Visit) -> None:
    """Shows each byte of tensors that are `is_addressable` to `visit` once, in no order.

    The GPU work on the tensors must have finished. No call of `visit` outlasts this function.
    """
    chunks, failures = _chunks(tensors), list[BaseException]()

    def work(*, own_thread: bool) -> None:
        window = _Window(own_thread)
        try:
            while (chunk := _take(chunks)) is not None:
                visit(chunk, window.addresses(tensors, chunk))
        except BaseException as failure:
            chunks.clear()
            failures.append(failure)

    count = min(len(chunks), len(os.sched_getaffinity(0)), _MAX_THREADS)
    threads = [
        threading.Thread(None, work, "gpudio-pieces", kwargs={"own_thread": True})
        for _ in range(count if count > 1 else 0)
    ]
    try:
        started = list(filter(try_start, threads))
        if not started:
            work(own_thread=False)
        for thread in started:
            thread.join()
    finally:
        # After Ctrl-C the threads end with their present chunks. One that is yet to run finds none.
        chunks.clear()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if failures:
        raise failures.pop()


def crc32s(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the CRC-32 of each tensor's bytes, under the terms of `visit_pieces`."""
    found: dict[Piece, int] = {}

    def visit(pieces: list[Piece], addresses: list[int]) -> None:
        ranges = [(address, piece.size) for piece, address in zip(pieces, addresses, strict=True)]
        found.update(dict(zip(pieces, _native.crc32_of_each(ranges), strict=True)))

    visit_pieces(tensors, visit)
    parts: list[list[tuple[int, int]]] = [[] for _ in tensors]
    for piece, crc in sorted(found.items()):
        parts[piece.tensor].append((crc, piece.size))
    return list(map(_native.crc32_joined, parts))


def _chunks(tensors: Sequence[torch.Tensor]) -> deque[list[Piece]]:
    """Cuts the tensors into chunks of at most `_CHUNK_BYTES`, each on one device."""
    chunks: deque[list[Piece]] = deque()
    room, device = 0, None
    for number, tensor in enumerate(tensors):
        if tensor.device != device:
            room, device = 0, tensor.device
        start, end = 0, tensor.nbytes
        while start < end:
            if room == 0:
                chunks.append([])
                room = _CHUNK_BYTES
            size = min(room, end - start)
            chunks[-1].append(Piece(number, start, size))
            start, room = start + size, room - size
    return chunks


def _take(chunks: deque[list[Piece]]) -> list[Piece] | None:
    try:
        return chunks.popleft()
    except IndexError:
        return None


class _Window:
    """One thread's view of chunks in host memory."""

    def __init__(self, own_thread: bool) -> None:
        self._own_thread = own_thread
        self._gpu: torch.device | None = None
        self._buffer: torch.Tensor | None = None

    def addresses(self, tensors: Sequence[torch.Tensor], chunk: list[Piece]) -> list[int]:
        """Returns the host address of each piece. They are valid until the next call."""
        device = tensors[chunk[0].tensor].device
        if device.type == "cpu":
            return [tensors[piece.tensor].data_ptr() + piece.start for piece in chunk]
        if self._own_thread and device != self._gpu:
            # On the default stream, the copies would take turns with the program's kernels. PyTorch
            # deals out 32 streams of each priority in turn, so one of the default priority could be
            # the very stream that the program captures, or that NCCL waits on.
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
            self._gpu = device
        with sparing_captures():
            addresses = self.copy(tensors, chunk)
            copied = torch.cuda.Event(blocking=True)
            copied.record(torch.cuda.current_stream(device))
            copied.synchronize()
        return addresses

    def copy(self, tensors: Sequence[torch.Tensor], chunk: list[Piece]) -> list[int]:
        """Queues the copies of the pieces to the buffer, and returns their addresses there."""
        if self._buffer is None:
            with suppress_failure(RuntimeError):
                self._buffer = _host_buffer(pinned=True)
        if self._buffer is None:
            self._buffer = _host_buffer(pinned=False)
        addresses, used = [], 0
        for number, start, size in chunk:
            place = self._buffer[used : used + size]
            place.copy_(as_bytes(tensors[number])[start : start + size], non_blocking=True)
            addresses.append(place.data_ptr())
            used += size
        return addresses


def _host_buffer(*, pinned: bool) -> torch.Tensor:
    return torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
