"""Reads tensors, and strided parts of them, from files in large batches.

`Reader.read` plans each tensor's requests in one of three ways:

- Contiguous values that the target can take as they are go straight into it, in one request.
- Values that span little and have only small gaps are read, gaps included, into scratch memory.
  PyTorch then copies them to the target, and converts their dtype and strides.
- Anything else is halved along the dimension with the largest stride, and each half is planned in
  the same way.

Requests collect in a batch, which is submitted once it is full. Several batches are in flight while
the caller goes on allocating tensors.
"""

import contextlib
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch

from .. import _native
from ._format import FormatError
from ._memory import MIB, is_addressable, nearest_device, synchronize_streams

# Batches start small and double, so that reading overlaps the allocation of later tensors.
_FIRST_BATCH_BYTES = 64 * MIB
_MAX_BATCH_BYTES = 1024 * MIB
_MAX_BATCH_REQUESTS = 4096
# Each batch keeps its files open and has at most one scratch buffer. These limits therefore bound
# the open files and the scratch memory.
_MAX_BATCH_FILES = 16
_MAX_BATCHES = 3
_SCRATCH_BYTES = 32 * MIB
# A gap of at least this size between a slice's rows is skipped. A smaller gap is read and dropped,
# which is faster than a request for each row.
_MIN_SKIPPED_GAP = 256 << 10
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
    """The reads that are submitted together, and the copies out of scratch that follow them.

    Each read is a source and the memory that it fills. Each copy is a target and its values.
    """

    reads: list[tuple[Stored, torch.Tensor]] = field(default_factory=list)
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    files: set[_native.File] = field(default_factory=set)
    size: int = 0
    scratch: torch.Tensor | None = None
    scratch_used: int = 0


class Reader:
    """Fills tensors from files. They are complete after `flush`, or after the `with` block.

    A batch is first collecting, then in flight, and then finished: its byte counts are checked and
    its copies are queued. Reads in flight have no order, so the caller must flush between reads to
    the same memory. A `Reader` serves one thread.
    """

    def __init__(self) -> None:
        self._next = _ReadBatch()
        self._batch_bytes = _FIRST_BATCH_BYTES
        self._in_flight: deque[tuple[_ReadBatch, _native.Batch]] = deque()

    def read(self, source: Stored, target: torch.Tensor) -> None:
        """Queues a read of `source` into `target`.

        The target has the same shape, but may have any dtype, strides and device.
        """
        layout = source.layout
        if layout.numel() == 0 or target.is_meta:
            return
        if layout.dtype == target.dtype and layout.is_contiguous() and is_addressable(target):
            self._queue(source, target)
            return
        dims = [dim for dim, length in enumerate(layout.shape) if length > 1]
        outer = max(dims, key=layout.stride, default=None)
        if outer is None or (
            span(layout) <= _SCRATCH_BYTES and _gap(layout, outer) < _MIN_SKIPPED_GAP
        ):
            self._through_scratch(source, target)
            return
        half = layout.shape[outer] // 2
        for start, length in ((0, half), (half, layout.shape[outer] - half)):
            part = replace(source, layout=layout.narrow(outer, start, length))
            self.read(part, target.narrow(outer, start, length))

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

    def _through_scratch(self, source: Stored, target: torch.Tensor) -> None:
        """Queues a read of the source's whole span into scratch, and a copy from there."""
        layout, size, device = source.layout, span(source.layout), nearest_device(target)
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
        self._queue(source, area)

    def _queue(self, source: Stored, memory: torch.Tensor) -> None:
        """Adds a read that fills `memory` to the collecting batch, and submits that if full."""
        current = self._next
        current.reads.append((source, memory))
        current.files.add(source.file)
        current.size += memory.nbytes
        if (
            current.size >= self._batch_bytes
            or len(current.reads) >= _MAX_BATCH_REQUESTS
            or len(current.files) >= _MAX_BATCH_FILES
        ):
            self._submit()

    def _submit(self) -> None:
        """Submits the collecting batch. If too many are then in flight, waits for the oldest."""
        current, self._next = self._next, _ReadBatch()
        if not current.reads:
            return
        synchronize_streams(memory for _, memory in current.reads)
        requests = [
            (source.file, _start(source), memory.data_ptr(), 0, memory.nbytes)
            for source, memory in current.reads
        ]
        self._in_flight.append((current, _native.Batch(False, requests, current.reads)))
        self._batch_bytes = min(2 * self._batch_bytes, _MAX_BATCH_BYTES)
        if len(self._in_flight) >= _MAX_BATCHES:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        done, batch = self._in_flight.popleft()
        for (source, memory), count in zip(done.reads, batch.wait(), strict=True):
            if count != memory.nbytes:
                raise FormatError(f"{source.path} was truncated while it was being read")
        for target, values in done.copies:
            target.copy_(values)


def _start(source: Stored) -> int:
    """Returns the offset in the file of the source's first element."""
    return source.offset + int(source.layout.storage_offset()) * source.layout.itemsize


def _gap(layout: torch.Tensor, dim: int) -> int:
    """Returns the number of unwanted bytes between two neighbouring slices along `dim`."""
    return layout.stride(dim) * layout.itemsize - span(layout.narrow(dim, 0, 1))
