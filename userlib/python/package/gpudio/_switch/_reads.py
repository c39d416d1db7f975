"""Reads of stored tensors into new ones, which stand in for a library's `to(device, dtype)`."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..torch._mappings import Mappings, NotMappedError
from ..torch._memory import MIB, converts_alike, synchronize_streams
from ..torch._reader import Reader, Stored
from ._calls import PassBy, count, require_unobserved

# Reads are run together up to these limits. Ctrl-C waits for them, and so does a progress bar.
MAX_GROUP_BYTES = 256 * MIB
MAX_GROUP_READS = 256


def _limit_conversions() -> None:
    """Lets two conversions run at once, as each takes up to 96 MiB of scratch memory.

    A forked child starts anew, since it lacks the threads that held the semaphore.
    """
    global _conversions
    _conversions = threading.Semaphore(2)


_conversions: threading.Semaphore
_limit_conversions()
os.register_at_fork(after_in_child=_limit_conversions)


class Read(NamedTuple):
    """Parts of a stored tensor, which become one new tensor when they are joined along `dim`."""

    parts: list[Stored]
    dim: int
    device: torch.device
    dtype: torch.dtype

    @staticmethod
    def of(
        parts: list[Stored], device: torch.device, dtype: torch.dtype | None, dim: int = 0
    ) -> "Read":
        """Raises `PassBy` if the read could differ from the copy and the conversion on the CPU."""
        require_unobserved()
        stored = parts[0].layout.dtype
        if not converts_alike(stored, dtype or stored):
            raise PassBy(f"it converts {stored} to {dtype}")
        return Read(parts, dim, device, dtype or stored)

    @property
    def size(self) -> int:
        """The bytes to read."""
        return sum(part.layout.nbytes for part in self.parts)

    @property
    def converts(self) -> bool:
        return len(self.parts) > 1 or self.dtype != self.parts[0].layout.dtype

    def start(self, reader: Reader) -> torch.Tensor:
        """Returns the tensor that `reader` is to fill."""
        shape = list(self.parts[0].layout.shape)
        lengths = [part.layout.size(self.dim) for part in self.parts] if self.parts[1:] else []
        if lengths:
            shape[self.dim] = sum(lengths)
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        targets = values.split(lengths, self.dim) if lengths else [values]
        for part, target in zip(self.parts, targets, strict=True):
            reader.read(part, target)
        return values

    def run(self, call: str) -> torch.Tensor:
        return read_together(call, [self])[0]


def read_together(call: str, reads: Sequence[Read]) -> list[torch.Tensor]:
    """Runs some reads as one batch, and counts each of them for `call`."""
    converts = any(read.converts for read in reads)
    with _conversions if converts else contextlib.nullcontext(), Reader() as reader:
        tensors = [read.start(reader) for read in reads]
    # The copy that this replaces blocks, so the program may use the values on any stream.
    synchronize_streams(tensors)
    if reads:
        count(call, sum(read.size for read in reads), times=len(reads))
    return tensors


def read_of_mapped(
    mappings: Mappings, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None
) -> Read:
    """Describes the read that gives what `tensor.to(device, dtype)` would, or raises `PassBy`."""
    try:
        stored = mappings.locate(tensor)
    except NotMappedError as refusal:
        raise PassBy(str(refusal)) from None
    usual = torch.empty(tensor.shape, device="meta").stride()
    if tensor.stride() != usual or tensor.requires_grad or type(tensor) is not torch.Tensor:
        raise PassBy("a tensor is not plain and contiguous")
    return Read.of([stored], device, dtype)
