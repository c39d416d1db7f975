"""Writes tensors and the bytes between them to files, in large batches."""

import torch

from .. import _native
from ._memory import MIB, await_streams, is_addressable, nearest_device

_MAX_COPIES = 128 * MIB


class Writer:
    """Collects writes. They are complete after `flush`, and none is in flight before it."""

    def __init__(self) -> None:
        self._requests: list[tuple[_native.File, int, int, int, int]] = []
        self._tensors: list[torch.Tensor] = []
        self._views: list[memoryview] = []
        self._copied = 0

    def write_bytes(self, file: _native.File, offset: int, data: bytes) -> None:
        """Queues `data`."""
        if data:
            view = memoryview(data)
            self._views.append(view)
            self._requests.append((file, offset, _native.host_address(view), 0, len(data)))
            self._count_copy(len(data))

    def write_tensor(
        self, file: _native.File, offset: int, tensor: torch.Tensor, *, is_copy: bool = False
    ) -> None:
        """Queues the tensor's values in row-major order.

        `is_copy` says that the tensor was made for this write, so that few are held at once.
        """
        if tensor.numel() == 0:
            return
        if not is_addressable(tensor):
            plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=nearest_device(tensor))
            tensor, is_copy = plain.copy_(tensor.detach()), True
        self._tensors.append(tensor)
        self._requests.append((file, offset, tensor.data_ptr(), 0, tensor.nbytes))
        if is_copy:
            self._count_copy(tensor.nbytes)

    def flush(self) -> None:
        """Writes all that is queued, after the work on the current CUDA stream."""
        requests, tensors, views = self._requests, self._tensors, self._views
        self._requests, self._tensors, self._views, self._copied = [], [], [], 0
        await_streams(tensors)
        _native.Batch(True, requests, (tensors, views)).wait()

    def _count_copy(self, size: int) -> None:
        self._copied += size
        if self._copied >= _MAX_COPIES:
            self.flush()
