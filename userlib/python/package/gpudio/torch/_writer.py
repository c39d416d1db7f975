"""Writes tensors, and the bytes between them, to files in large batches."""

import torch

from .. import _native
from ._atomic_file import AtomicFile
from ._memory import MIB, is_addressable, nearest_device, synchronize_streams

# The writer flushes once its own copies of data reach this size, which bounds their memory.
_MAX_COPIED_BYTES = 128 * MIB
# A borrowed tensor of this size is written at once. A smaller one is copied, and joins a batch.
_MIN_UNCOPIED_BYTES = 32 * MIB
# Tensors reach an append-only file through a host buffer of at most this size.
_APPEND_BYTES = 16 * MIB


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
        self._copied = 0

    def write_bytes(self, output: AtomicFile, offset: int, data: bytes) -> None:
        """Queues a write of `data` at `offset`."""
        if output.append_only:
            output.append(data)
        elif data:
            view = memoryview(data)
            self._views.append(view)
            self._requests.append((output.file, offset, _native.host_address(view), 0, len(data)))
            self._count_copy(len(data))

    def write_tensor(
        self, output: AtomicFile, offset: int, tensor: torch.Tensor, *, borrowed: bool = False
    ) -> None:
        """Queues the tensor's values in row-major order.

        `borrowed` says that the tensor may change once this call has returned.
        """
        if tensor.numel() == 0:
            return
        copy = not is_addressable(tensor) or (borrowed and tensor.nbytes < _MIN_UNCOPIED_BYTES)
        if copy:
            plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=nearest_device(tensor))
            tensor = plain.copy_(tensor.detach())
        if output.append_only:
            _append(output, tensor)
            return
        self._tensors.append(tensor)
        self._requests.append((output.file, offset, tensor.data_ptr(), 0, tensor.nbytes))
        if copy:
            self._count_copy(tensor.nbytes)
        elif borrowed:
            self.flush()

    def flush(self) -> None:
        """Writes all that is queued, after the work on the current CUDA stream."""
        requests, tensors, views = self._requests, self._tensors, self._views
        self._requests, self._tensors, self._views, self._copied = [], [], [], 0
        synchronize_streams(tensors)
        _native.Batch(True, requests, (tensors, views)).wait()

    def _count_copy(self, size: int) -> None:
        self._copied += size
        if self._copied >= _MAX_COPIED_BYTES:
            self.flush()


def _append(output: AtomicFile, tensor: torch.Tensor) -> None:
    """Appends a contiguous tensor from this thread, since the engine's threads keep no order."""
    buffer = bytearray(min(tensor.nbytes, _APPEND_BYTES))
    staging = torch.frombuffer(buffer, dtype=torch.uint8)
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for piece in data.split(len(buffer)):
        staging[: len(piece)].copy_(piece)
        output.append(memoryview(buffer)[: len(piece)])
