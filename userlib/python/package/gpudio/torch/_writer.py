"""Writes tensors, and the bytes between them, to files in large batches."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _native
from ._memory import MIB, addressable_copy, as_bytes, is_addressable, synchronize_streams
from ._output import Output
from ._pieces import crc32s

# The writer flushes once its own copies of data reach this size, which bounds their memory.
_MAX_COPIED_BYTES = 128 * MIB
# A borrowed tensor of this size is written at once. A smaller one is copied, and joins a batch.
_MIN_UNCOPIED_BYTES = 32 * MIB
# Tensors reach an append-only file through a host buffer of at most this size.
_APPEND_BYTES = 16 * MIB


class Trailer(NamedTuple):
    """The bytes that follow a tensor, which `make` returns for its CRC, or else for 0."""

    needs_crc: bool
    make: Callable[[int], bytes]


class Writer:
    """Collects writes, and submits them as one batch. All are complete after `flush`.

    No write is in flight between calls, so an error leaves nothing to wait for. The writes to each
    file must come in the order of their offsets and leave no gap, because an append-only file takes
    them as they come.
    """

    def __init__(self) -> None:
        self._requests: list[tuple[_native.File, int, int, int, int]] = []
        self._tensors: list[torch.Tensor] = []
        self._views: list[memoryview] = []
        self._trailers: list[tuple[Output, int, torch.Tensor, Trailer]] = []
        self._copied = 0

    def write_bytes(self, output: Output, offset: int, data: bytes | bytearray) -> None:
        """Queues a write of `data` at `offset`."""
        self._queue_bytes(output, offset, data)
        self._count_copy(len(data))

    def write_tensor(
        self,
        output: Output,
        offset: int,
        tensor: torch.Tensor,
        *,
        borrowed: bool = False,
        trailer: Trailer | None = None,
    ) -> None:
        """Queues the tensor's values in row-major order, and then the trailer.

        `borrowed` says that the tensor may change once this call has returned. An empty tensor
        takes no trailer.
        """
        if tensor.numel() == 0:
            return
        copy = not is_addressable(tensor) or (borrowed and tensor.nbytes < _MIN_UNCOPIED_BYTES)
        if copy:
            tensor = addressable_copy(tensor)
        if output.append_only:
            _append(output, tensor, trailer)
            return
        self._tensors.append(tensor)
        self._requests.append((output.file, offset, tensor.data_ptr(), 0, tensor.nbytes))
        if trailer is not None and trailer.needs_crc:
            self._trailers.append((output, offset + tensor.nbytes, tensor, trailer))
        elif trailer is not None:
            self._queue_bytes(output, offset + tensor.nbytes, trailer.make(0))
        if copy:
            self._count_copy(tensor.nbytes)
        elif borrowed:
            self.flush()

    def flush(self) -> None:
        """Writes all that is queued, after the work on the current CUDA stream."""
        trailers, self._trailers = self._trailers, []
        batch = self._submit()
        try:
            crcs = crc32s([tensor for _, _, tensor, _ in trailers])
        finally:
            batch.wait()
        for (output, offset, _, trailer), crc in zip(trailers, crcs, strict=True):
            self._queue_bytes(output, offset, trailer.make(crc))
        if trailers:
            self._submit().wait()

    def _submit(self) -> _native.Batch:
        requests, tensors, views = self._requests, self._tensors, self._views
        self._requests, self._tensors, self._views, self._copied = [], [], [], 0
        synchronize_streams(tensors)
        return _native.Batch(True, requests, (tensors, views))

    def _queue_bytes(self, output: Output, offset: int, data: bytes | bytearray) -> None:
        view = memoryview(data)
        if output.append_only:
            output.append(view)
        elif data:
            self._views.append(view)
            self._requests.append((output.file, offset, _native.host_address(view), 0, len(data)))

    def _count_copy(self, size: int) -> None:
        self._copied += size
        if self._copied >= _MAX_COPIED_BYTES:
            self.flush()


def _append(output: Output, tensor: torch.Tensor, trailer: Trailer | None) -> None:
    """Appends a contiguous tensor from this thread, since the engine's threads keep no order."""
    buffer = bytearray(min(tensor.nbytes, _APPEND_BYTES))
    staging, crc = torch.frombuffer(buffer, dtype=torch.uint8), 0
    for piece in as_bytes(tensor).split(len(buffer)):
        staging[: len(piece)].copy_(piece)
        data = memoryview(buffer)[: len(piece)]
        output.append(data)
        if trailer is not None and trailer.needs_crc:
            crc = zlib.crc32(data, crc)
    if trailer is not None:
        output.append(trailer.make(crc))
