"""Files, and the reads and writes between them and buffers."""

import io
import json
import os
import stat
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self, SupportsIndex, TypeVar

from . import _futures, _native
from ._buffer import Memory, increment_version, memory_of, writable_memory
from ._numbers import checked_int, packed_ranges
from ._paths import StrPath, absolute, local_path

T = TypeVar("T")
_Extent = tuple[int, int, int | None]
"""An extent is an offset in the file, an offset in the buffer and a size.

A size of None stands for the rest of the buffer.
"""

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
    """Returns this process's I/O counters.

    Under "read" and "write", the dictionary has the bytes and operations of each route. It also has
    the reasons for which requests fell back to slower routes.
    """
    counters: dict[str, Any] = json.loads(_native.stats())
    return counters


class File:
    """An open file that reads into, and writes from, buffers in GPU or host memory.

    A buffer is any C-contiguous object with DLPack, ``__cuda_array_interface__`` or the buffer
    protocol. Offsets and sizes count bytes and need no alignment. I/O starts once the GPU work that
    is queued for the buffer has finished. When a read has completed, every stream sees its data.

    A `File` has no position, so any number of threads may share it. For the same reason it cannot
    stand in for a Python file object. A pickled copy opens the same path again, and never empties
    it.

    A `File` is open until `close`, which one thread may call while others do I/O. A request that
    races with `close` either runs to its end or raises ValueError. Requests in flight have no order
    among themselves.

    Args:
        path: a regular file or a block device.
        mode: "r" (read), "r+" (read and write), "w" (create or empty) or "x" (create a new file).

    Raises:
        OSError: the path cannot be opened, or is another kind of file.
        ValueError: the path is a URL, or the mode is unknown.
        gpudio.Error: a setting is invalid.
    """

    def __init__(self, path: StrPath, mode: Literal["r", "r+", "w", "x"] = "r") -> None:
        if mode not in _FLAGS:
            raise ValueError(f"invalid mode {mode!r}: use one of {', '.join(_FLAGS)}")
        self.path = local_path(path)
        self.mode = mode
        self._handle: _native.File | None = open_native(self.path, _FLAGS[mode])
        self._absolute_path = absolute(os.fsdecode(self.path))
        # This set holds the futures in flight, and failed writes that the program has not seen.
        self._outstanding: set[_futures.BatchFuture[Any]] = set()
        # This lock serves as an atomic flag. The one write that may omit its offset takes it, and
        # releases it only if that call raises.
        self._default_offset = threading.Lock()

    def read(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> int:
        """Reads from the file into `buffer`, and waits until the data is there.

        Args:
            buffer: a writable buffer.
            offset: where to start in the file.
            size: how many bytes to read. By default the read fills the rest of the buffer.
            buffer_offset: where to start in the buffer.

        Returns:
            The number of bytes read, which is short only at the end of the file.

        Raises:
            OSError: the read failed.
            TypeError: the object is not a buffer.
            ValueError: the file is closed, the range does not fit in the buffer, or the buffer is
                read-only or not contiguous.
            gpudio.Error: CUDA failed.
        """
        return self._run(False, buffer, (offset, buffer_offset, size))

    def write(
        self,
        buffer: object,
        offset: int | None = None,
        *,
        size: int | None = None,
        buffer_offset: int = 0,
    ) -> int:
        """Writes `buffer` to the file, waits for that, and returns the number of bytes written.

        The arguments and errors are those of `read`, except that the buffer may be read-only. One
        write to a `File` may omit `offset`, and then starts at 0.

        Raises:
            io.UnsupportedOperation: the file has mode "r", or a second write omits `offset`.
        """
        if offset is None:
            return self._without_offset(File.write, buffer, size, buffer_offset)
        return self._run(True, buffer, (offset, buffer_offset, size))

    def read_async(
        self, buffer: object, offset: int = 0, *, size: int | None = None, buffer_offset: int = 0
    ) -> Future[int]:
        """Starts a `read`, and returns a future of its byte count.

        Leave the buffer alone until the future is done. The future keeps the buffer alive and
        cannot be cancelled. Bad arguments raise at once, and the future raises I/O errors.
        """
        return self._start(False, buffer, [(offset, buffer_offset, size)], sum)

    def write_async(
        self,
        buffer: object,
        offset: int | None = None,
        *,
        size: int | None = None,
        buffer_offset: int = 0,
    ) -> Future[int]:
        """Starts a `write`, and returns a future of its byte count, as `read_async` does.

        Do not change the buffer until the future is done. If the write fails and the program never
        asks the future, `sync` or `close` raises the error, or else it is logged at exit.
        """
        if offset is None:
            return self._without_offset(File.write_async, buffer, size, buffer_offset)
        return self._start(True, buffer, [(offset, buffer_offset, size)], sum)

    def read_batch(
        self, buffer: object, offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
    ) -> Future[list[int]]:
        """Starts reading several ranges of the file, which land back to back in `buffer`.

        Args:
            buffer: a writable buffer with room for all the ranges.
            offsets: where each range starts in the file. An array or a tensor is the fastest.
            sizes: one size for all ranges, or one for each.

        Returns:
            A future, as from `read_async`, of each range's byte count. If any ranges fail, it
                raises the error of one of them.
        """
        ranges, handle = packed_ranges(offsets, sizes), self._require_open()
        memory = writable_memory(buffer)
        place = (memory.address, memory.size)
        submit = partial(_native.Batch.gather, handle, ranges, place, memory, memory.fence)
        future = _futures.start(False, submit, lambda counts: counts, self._outstanding)
        increment_version(buffer)
        return future

    def write_batch(
        self, buffer: object, offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
    ) -> Future[list[int]]:
        """Starts writing ranges that lie back to back in `buffer`: the reverse of `read_batch`."""
        return self._start(True, buffer, _packed_extents(offsets, sizes), list)

    def sync(self) -> None:
        """Waits for this file's futures, then makes what was written durable with `fsync`.

        Raises:
            OSError: `fsync` failed, or a write failed whose future the program has not asked.
            gpudio.Error: CUDA failed in such a write.
        """
        self._wait_outstanding()
        os.fsync(self.fileno())

    def stats(self) -> dict[str, Any]:
        """Returns the counters of `gpudio.stats` for this file alone."""
        counters: dict[str, Any] = json.loads(self._require_open().stats())
        return counters

    def explain(self, size: int, *, gpu: int = 0, write: bool = False) -> dict[str, Any]:
        """Returns the routes that a transfer would take, and why it could take no faster ones.

        Args:
            size: the transfer's size in bytes. Its buffer is taken to be registered.
            gpu: the index of the GPU that holds the buffer.
            write: whether to explain a write instead of a read.
        """
        text = self._require_open().explain(
            checked_int("gpu", gpu), write, checked_int("size", size)
        )
        plan: dict[str, Any] = json.loads(text)
        return plan

    def fileno(self) -> int:
        """Returns the file's descriptor, which stays valid until `close`."""
        return self._require_open().fileno()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._handle is None

    def close(self) -> None:
        """Waits for this file's futures, and closes the file. It is closed even if this raises.

        Raises:
            OSError: the file system reported an error at close, or a write failed whose future the
                program has not asked.
            gpudio.Error: CUDA failed in such a write.
        """
        handle, self._handle = self._handle, None
        try:
            self._wait_outstanding()
        finally:
            if handle is not None:
                handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"gpudio.File({self.path!r}, {self.mode!r})"

    def __getstate__(self) -> dict[str, Any]:
        self._require_open()
        local = ("_handle", "_outstanding", "_default_offset")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state | {"_default_offset_used": self._default_offset.locked()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        File.__init__(self, state["_absolute_path"], "r" if state["mode"] == "r" else "r+")
        if state.pop("_default_offset_used"):
            self._default_offset.acquire()
        vars(self).update(state)

    def _require_open(self) -> _native.File:
        handle = self._handle
        if handle is None:
            raise ValueError(f"{self.path} is closed")
        return handle

    def _wait_outstanding(self) -> None:
        """Waits for the futures in flight, and raises one unseen failure of a write, if any."""
        futures = self._outstanding.copy()
        failures = [failure for future in futures if (failure := future.take_unseen_failure())]
        self._outstanding.difference_update(futures)
        if failures:
            raise failures[0]

    def _without_offset(
        self, write: Callable[..., T], buffer: object, size: int | None, buffer_offset: int
    ) -> T:
        """Calls `write` with offset 0 the first time, and refuses after that.

        Code that expects a file object, such as `pickle.dump`, writes piece after piece without
        offsets. Each piece would silently overwrite the one before.
        """
        self._require_open()
        if not self._default_offset.acquire(blocking=False):
            raise io.UnsupportedOperation(
                f"a second write without an offset would overwrite the first in {self.path}, "
                "because a gpudio.File has no position: pass offset=, or use open() for code "
                "that needs a file object"
            )
        try:
            return write(self, buffer, 0, size=size, buffer_offset=buffer_offset)
        except Exception:
            self._default_offset.release()
            raise

    def _prepare(
        self, write: bool, buffer: object, extents: list[_Extent]
    ) -> tuple[Memory, list[tuple[_native.File, int, int, int, int]]]:
        """Checks the arguments. Returns the buffer's memory, and a request for each extent."""
        handle = self._require_open()
        if write and self.mode == "r":
            raise io.UnsupportedOperation(f"{self.path} is open for reading: use mode 'r+' or 'w'")
        memory = memory_of(buffer) if write else writable_memory(buffer)
        requests = []
        for offset, start, size in extents:
            offset, start = checked_int("offset", offset), checked_int("buffer_offset", start)
            size = max(memory.size - start, 0) if size is None else checked_int("size", size)
            if start + size > memory.size:
                raise ValueError(
                    f"{size} bytes at {start} do not fit in the buffer, which has {memory.size}"
                )
            requests.append((handle, offset, memory.address, start, size))
        if not write:
            increment_version(buffer)
        return memory, requests

    def _run(self, write: bool, buffer: object, extent: _Extent) -> int:
        memory, requests = self._prepare(write, buffer, [extent])
        return _native.run(write, requests[0], memory.fence)

    def _start(
        self,
        write: bool,
        buffer: object,
        extents: list[_Extent],
        make_result: Callable[[list[int]], T],
    ) -> Future[T]:
        memory, requests = self._prepare(write, buffer, extents)
        submit = partial(_native.Batch, write, requests, memory, memory.fence)
        return _futures.start(write, submit, make_result, self._outstanding)


def _packed_extents(
    offsets: Iterable[SupportsIndex], sizes: int | Iterable[SupportsIndex]
) -> list[_Extent]:
    """Returns the extents of file ranges that lie back to back in the buffer."""
    file_offsets, lengths = (memoryview(one).cast("q") for one in packed_ranges(offsets, sizes))
    if len(lengths) != len(file_offsets):
        raise ValueError(f"there are {len(file_offsets)} offsets but {len(lengths)} sizes")
    extents: list[_Extent] = []
    start = 0
    for offset, length in zip(file_offsets, lengths, strict=True):
        extents.append((offset, start, length))
        start += checked_int("size", length)
    return extents
