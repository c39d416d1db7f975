"""Reads tensors, and strided parts of them, from files in large batches.

Each tensor is one request, which names the strides of its values, and the engine plans how to read
them. They go straight into a target that can take them as they are. Otherwise they go into scratch
memory, and PyTorch copies them from there, converting their dtype and their order.

Requests collect until there are many, and are then submitted in batches. So most models are
allocated whole before their reads start, which is faster: each allocation holds the copies up.
"""

import bisect
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch

from .. import _native
from ._format import FormatError
from ._memory import MIB, is_addressable, nearest_device, synchronize_streams

# Ctrl-C waits for the batches in flight, so each ends with the request that passes this size.
_MAX_BATCH_BYTES = 1024 * MIB
_MAX_BATCH_REQUESTS = 1024
# Each batch keeps its files open and has at most one scratch buffer. These limits therefore bound
# the open files and the scratch memory.
_MAX_BATCH_FILES = 16
_MAX_BATCHES = 3
_SCRATCH_BYTES = 32 * MIB
# Values that are at most this far apart in the file are read with their gaps, and PyTorch picks
# them out. As ranges of their own, they would each cost the engine more than the gap does.
_MAX_CLOSE_STRIDE = 64
# That distance is far greater where the settings make each range a request of its own.
_MAX_CLOSE_STRIDE_APART = 256 << 10
# This is an integer dtype for each element size, for copies that only move bytes.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True)
class Stored:
    """The location of a tensor's values in a file."""

    file: _native.File
    path: Path
    offset: int
    """This is the offset in the file at which the tensor's storage begins."""
    layout: torch.Tensor
    """This meta tensor gives the dtype, the shape, the strides and the offset in the storage."""


def span(layout: torch.Tensor) -> int:
    """Returns the number of bytes from a tensor's first element to the end of its last."""
    if layout.numel() == 0:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(layout.shape, layout.stride(), strict=True))
    return (last + 1) * layout.itemsize


@dataclass
class _ReadBatch:
    """Reads, and the copies out of scratch that follow them.

    Each read is a request, the memory that it fills and its size. Each copy is a target and its
    values.
    """

    requests: "list[_native.Entry]" = field(default_factory=list)
    memory: list[torch.Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    paths: dict[_native.File, Path] = field(default_factory=dict)
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    scratch: torch.Tensor | None = None
    scratch_used: int = 0

    def parts(self) -> Iterator["_ReadBatch"]:
        """Cuts the reads into batches of about `_MAX_BATCH_BYTES`. The last one gets the copies."""
        ends, start = [0, *itertools.accumulate(self.sizes)], 0
        while start < len(self.sizes):
            own = slice(start, bisect.bisect_left(ends, ends[start] + _MAX_BATCH_BYTES))
            start = own.stop
            copies = self.copies if start >= len(self.sizes) else []
            yield _ReadBatch(
                self.requests[own], self.memory[own], self.sizes[own], self.paths, copies
            )


class Reader:
    """Fills tensors from files. They are complete after `flush`, or after the `with` block.

    A batch is first collecting, then in flight, and then finished: its byte counts are checked and
    its copies are queued. Reads in flight have no order, so the caller must flush between reads to
    the same memory. A `Reader` serves one thread.
    """

    def __init__(self) -> None:
        self._next = _ReadBatch()
        self._in_flight: deque[tuple[_ReadBatch, _native.Batch]] = deque()

    def read(self, source: Stored, target: torch.Tensor) -> None:
        """Queues a read of `source` into `target`.

        The target has the same shape, but may have any dtype, strides and device.
        """
        layout = source.layout
        if layout.numel() == 0 or target.is_meta:
            return
        if layout.dtype == target.dtype and layout.is_contiguous() and is_addressable(target):
            self.read_bytes(source.file, source.path, _start(source), target)
            return
        run, steps, strides = _ranges(layout)
        size = run * math.prod(count for count, _ in steps)
        packed = torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device="meta")
        if layout.dtype == target.dtype and packed.is_contiguous() and is_addressable(target):
            memory = target
        elif size <= _SCRATCH_BYTES:
            memory = self._scratch_for(target, packed, size)
        else:
            outer = max(range(layout.ndim), key=lambda dim: (layout.shape[dim] > 1, strides[dim]))
            half = layout.size(outer) // 2
            for start, length in ((0, half), (half, layout.size(outer) - half)):
                part = replace(source, layout=layout.narrow(outer, start, length))
                self.read(part, target.narrow(outer, start, length))
            return
        request = (source.file, _start(source), memory.data_ptr(), run, steps)
        self._queue(request, source.path, memory)

    def read_bytes(self, file: _native.File, path: Path, offset: int, target: torch.Tensor) -> None:
        """Queues a read of the bytes at `offset` into a target that `is_addressable`."""
        self._queue((file, offset, target.data_ptr(), 0, target.nbytes), path, target)

    def flush(self) -> None:
        """Waits for all reads. Copies out of scratch memory are queued on the current stream."""
        self._submit()
        while self._in_flight:
            self._finish_oldest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.flush()
        finally:
            # Wait for the remaining reads, so that none writes to a tensor after an error is
            # raised.
            for _reads, batch in self._in_flight:
                with contextlib.suppress(OSError, _native.Error):
                    batch.wait()
            self._in_flight.clear()

    def _scratch_for(self, target: torch.Tensor, layout: torch.Tensor, size: int) -> torch.Tensor:
        """Returns `size` bytes of scratch. Once filled, their `layout` is copied to `target`."""
        device = nearest_device(target)
        scratch = self._next.scratch
        if scratch is not None and (
            scratch.device != device or self._next.scratch_used + size > _SCRATCH_BYTES
        ):
            self._submit()
        current = self._next
        if current.scratch is None:
            current.scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=device)
        area = current.scratch.narrow(0, current.scratch_used, size)
        # Each area starts at a multiple of 256 bytes, so that it can be viewed as any dtype.
        current.scratch_used += size + -size % 256
        dtype = layout.dtype
        if dtype == target.dtype and type(target) is torch.Tensor and not dtype.is_complex:
            # PyTorch has no strided copy for some newer dtypes, so the values move as integers.
            dtype = _INTEGERS[dtype.itemsize]
            target = target.view(dtype)
        current.copies.append((target, area.view(dtype).as_strided(layout.shape, layout.stride())))
        return area

    def _queue(self, request: "_native.Entry", path: Path, memory: torch.Tensor) -> None:
        """Adds a read that fills `memory` to the collecting batch, and submits that if full."""
        current = self._next
        current.requests.append(request)
        current.memory.append(memory)
        current.sizes.append(memory.nbytes)
        current.paths[request[0]] = path
        if len(current.sizes) >= _MAX_BATCH_REQUESTS or len(current.paths) >= _MAX_BATCH_FILES:
            self._submit()

    def _submit(self) -> None:
        """Submits the reads that have collected. While too many are in flight, waits for those."""
        current, self._next = self._next, _ReadBatch()
        synchronize_streams(current.memory)
        for part in current.parts():
            self._in_flight.append((part, _native.Batch(False, part.requests, part.memory)))
            if len(self._in_flight) >= _MAX_BATCHES:
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        done, batch = self._in_flight.popleft()
        for request, size, count in zip(done.requests, done.sizes, batch.wait(), strict=True):
            if count != size:
                raise FormatError(f"{done.paths[request[0]]} was truncated while it was being read")
        for target, values in done.copies:
            target.copy_(values)


def _start(source: Stored) -> int:
    """Returns the offset in the file of the source's first element."""
    return source.offset + int(source.layout.storage_offset()) * source.layout.itemsize


def _ranges(layout: torch.Tensor) -> tuple[int, list[tuple[int, int]], list[int]]:
    """Describes a tensor's values as equal ranges of its file, in the file's order.

    Returns the bytes in a range, the count and the stride in bytes of each dimension that steps
    from range to range, and the strides that the tensor has once the ranges lie back to back.
    """
    shape, strides, width = layout.shape, list(layout.stride()), layout.itemsize
    dims = [dim for dim, length in enumerate(shape) if length > 1 and strides[dim] > 0]
    close = _MAX_CLOSE_STRIDE_APART if _native.reads_ranges_apart() else _MAX_CLOSE_STRIDE
    run = size = 1
    steps: list[tuple[int, int]] = []
    for dim in sorted(dims, key=layout.stride):
        if not steps and strides[dim] <= max(run, close // width):
            run = size = run + (shape[dim] - 1) * strides[dim]
        else:
            steps.insert(0, (shape[dim], strides[dim] * width))
            strides[dim], size = size, size * shape[dim]
    return run * width, steps, strides
