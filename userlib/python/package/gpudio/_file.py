"""Files, and the reads and writes between them and buffers."""

import contextlib
import io
import json
import operator
import os
import stat
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Literal, Self, SupportsIndex, TypeVar

from . import _futures, _native
from ._buffer import Memory, memory_of

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_Extent = tuple[int, int, int | None]
"""Offset in the file, offset in the buffer, and size (None for the rest of the buffer)."""

_MAX_OFFSET = 2**63 - 1
_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}


def open_native(path: StrPath, flags: int) -> _native.File:
    """Opens a regular file or a block device, and hands it to the engine."""
    # O_NONBLOCK keeps a named pipe from blocking the call before it can be refused.
    fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    mode = os.fstat(fd).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
        os.close(fd)
        kind = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise kind(f"{os.fspath(path)} is neither a regular file nor a block device")
    os.set_blocking(fd, True)
    return _native.File(fd, path)


def stats() -> dict[str, Any]:
    """This process's bytes and operations by direction and route, and the fallbacks' reasons."""
    counters: dict[str, Any] = json.loads(_native.stats())
    return counters


class File:
    """An open file. It has no position, so any number of threads may share it.

    `mode` is "r" (read), "r+" (read and write), "w" (create or empty) or "x" (create a new one).

    Offsets and sizes count bytes and need no alignment. I/O starts once the GPU work that
    is queued for the buffer has finished. When a read has completed, every stream sees its data.
    """

    def __init__(self, path: StrPath, mode: Literal["r", "r+", "w", "x"] = "r") -> None:
        if mode not in _FLAGS:
            raise ValueError(f"invalid mode {mode!r}: use one of {', '.join(_FLAGS)}")
        self.path = os.fspath(path)
        self.mode = mode
        self._handle: _native.File | None = open_native(self.path, _FLAGS[mode])
        self._in_flight: dict[Future[Any], _native.Batch] = {}

    def read(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> int:
        """Fills `buffer` from `offset`. The count returned is short only at the end of the file."""
        return self._run(False, buffer, (offset, buffer_offset, size))

    def write(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> int:
        """Writes `buffer` at `offset`, and returns the number of bytes."""
        return self._run(True, buffer, (offset, buffer_offset, size))

    def read_async(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> Future[int]:
        """Starts a `read`. Leave the buffer alone until the future is done."""
        return self._start(False, buffer, [(offset, buffer_offset, size)], sum)

    def write_async(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> Future[int]:
        """Starts a `write`. Do not change the buffer until the future is done."""
        return self._start(True, buffer, [(offset, buffer_offset, size)], sum)

    def read_batch(
        self, buffer: object, offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
    ) -> Future[list[int]]:
        """Gathers one range of the file for each offset, back to back in `buffer`.

        `sizes` is one size for all ranges, or one for each. The future gives each range's count.
        """
        return self._start(False, buffer, _packed(offsets, sizes), list)

    def write_batch(
        self, buffer: object, offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
    ) -> Future[list[int]]:
        """Scatters `buffer` over the file: the reverse of `read_batch`."""
        return self._start(True, buffer, _packed(offsets, sizes), list)

    def sync(self) -> None:
        """Waits for the I/O in flight, then makes what was written durable."""
        self._settle()
        os.fsync(self.fileno())

    def stats(self) -> dict[str, Any]:
        """Like `gpudio.stats`, for this file alone."""
        counters: dict[str, Any] = json.loads(self._open().stats())
        return counters

    def explain(self, size: int, *, gpu: int = 0, write: bool = False) -> dict[str, Any]:
        """The routes that `size` bytes of a registered buffer would take, and why no faster."""
        text = self._open().explain(_count("gpu", gpu), write, _count("size", size))
        plan: dict[str, Any] = json.loads(text)
        return plan

    def fileno(self) -> int:
        """The file's descriptor."""
        return self._open().fileno()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._handle is None

    def close(self) -> None:
        """Waits for the I/O in flight, and closes the file."""
        self._handle = None
        self._settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"gpudio.File({self.path!r}, {self.mode!r})"

    def _open(self) -> _native.File:
        handle = self._handle
        if handle is None:
            raise ValueError(f"{self.path} is closed")
        return handle

    def _settle(self) -> None:
        for batch in self._in_flight.copy().values():
            with contextlib.suppress(OSError, _native.Error):  # Its future reports the failure.
                batch.wait()

    def _prepare(
        self, write: bool, buffer: object, extents: list[_Extent]
    ) -> tuple[Memory, list[tuple[_native.File, int, int, int, int]]]:
        """Checks the arguments, and makes the engine's requests of them."""
        handle = self._open()
        if write and self.mode == "r":
            raise io.UnsupportedOperation(f"{self.path} is open for reading: use mode 'r+' or 'w'")
        memory = memory_of(buffer)
        if memory.readonly and not write:
            raise ValueError("the buffer is read-only: a read needs a writable one")
        requests = []
        for offset, start, size in extents:
            offset, start = _count("offset", offset), _count("buffer_offset", start)
            size = max(memory.size - start, 0) if size is None else _count("size", size)
            if start + size > memory.size:
                raise ValueError(
                    f"{size} bytes at {start} do not fit in the buffer, which has {memory.size}"
                )
            requests.append((handle, offset, memory.address, start, size))
        return memory, requests

    def _run(self, write: bool, buffer: object, extent: _Extent) -> int:
        memory, requests = self._prepare(write, buffer, [extent])
        return _native.run(write, requests[0], memory.ready)

    def _start(
        self, write: bool, buffer: object, extents: list[_Extent], finish: Callable[[list[int]], T]
    ) -> Future[T]:
        memory, requests = self._prepare(write, buffer, extents)
        batch, future = _futures.track(
            lambda ticket: _native.Batch(write, requests, memory, memory.ready, ticket), finish
        )
        self._in_flight[future] = batch
        future.add_done_callback(self._in_flight.pop)
        return future


def _count(name: str, value: SupportsIndex) -> int:
    number = operator.index(value)
    if not 0 <= number <= _MAX_OFFSET:
        raise ValueError(f"{name} is {number}: it must be between 0 and 2**63 - 1")
    return number


def _numbers(values: Any) -> Any:
    # Iterating over an array makes an array of each element, and waits for a GPU each time.
    return values.tolist() if hasattr(values, "tolist") else values


def _packed(
    offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
) -> list[_Extent]:
    places, lengths = list(_numbers(offsets)), _numbers(sizes)
    lengths = list(lengths) if isinstance(lengths, Iterable) else [lengths] * len(places)
    if len(lengths) != len(places):
        raise ValueError(f"there are {len(places)} offsets but {len(lengths)} sizes")
    extents: list[_Extent] = []
    start = 0
    for place, length in zip(places, lengths, strict=True):
        extents.append((place, start, length))
        start += _count("size", length)
    return extents
