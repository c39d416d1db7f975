"""A file that safetensors has opened, whose tensors gpudio can read too.

safetensors has checked the file and the arguments, and answers whatever gpudio does not.
"""

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from .. import _native
from ..torch._format import FormatError
from ..torch._load import view_of
from ..torch._memory import converts_alike, synchronize_streams
from ..torch._reader import Reader, Stored
from ..torch._safe_open import safe_open
from ._calls import PassBy, count, served_path


def _limit_conversions() -> None:
    """A conversion takes up to 96 MiB of scratch memory, so only two run at once."""
    global _conversions
    _conversions = threading.Semaphore(2)


_conversions: threading.Semaphore
_limit_conversions()
os.register_at_fork(after_in_child=_limit_conversions)


class Handle:
    """Stands in for an open file of safetensors'. With a `device`, gpudio serves its reads.

    Raises:
        PassBy: gpudio cannot open the file.
    """

    def __init__(self, original: Any, filename: object, device: torch.device | None) -> None:
        self._original, self._device = original, device
        try:
            self._own = safe_open(served_path(filename), device=device)
        except (OSError, FormatError, _native.Error) as error:
            raise PassBy(f"gpudio cannot open the file: {error}") from None

    def get_slice(self, name: str) -> Any:
        original = self._original.get_slice(name)
        # A 4-bit tensor has two values in an element, so its indexes may mean either.
        if original.get_dtype() != "F4":
            with contextlib.suppress(FormatError, KeyError):
                return Slice(original, self._own.get_slice(name)._stored, self._device)
        return original

    def get_tensor(self, name: str) -> Any:
        is_served = self._device is not None and isinstance(part := self.get_slice(name), Slice)
        return part[...] if is_served else self._original.get_tensor(name)

    def get_tensors(self) -> Any:
        names = self._original.offset_keys()
        parts = [] if self._device is None else list(map(self.get_slice, names))
        if not parts or not all(isinstance(part, Slice) for part in parts):
            return self._original.get_tensors()
        tensors = self._own.get_tensors()
        count("safetensors.safe_open", sum(tensor.nbytes for tensor in tensors.values()))
        return {name: tensors[name] for name in names}

    def __enter__(self) -> Self:
        self._original.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self._own.__exit__()
        self._original.__exit__(*failure)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


class Slice:
    """Stands in for the result of safetensors' `get_slice`."""

    def __init__(self, original: Any, stored: Stored, device: torch.device | None) -> None:
        self.original, self.stored, self._device = original, stored, device

    def __getitem__(self, index: Any) -> Any:
        if self._device is not None:
            try:
                return self.plan([index], self._device).run("safetensors.safe_open")
            except PassBy as refusal:
                count("safetensors.safe_open", passed_by=str(refusal))
        return self.original[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def plan(
        self,
        indexes: Sequence[Any],
        device: torch.device,
        dtype: torch.dtype | None = None,
        dim: int = 0,
    ) -> "Read":
        """Describes a read of some parts, joined along `dim`, or raises `PassBy`."""
        stored = self.stored.layout.dtype
        if not converts_alike(stored, dtype or stored):
            raise PassBy(f"it converts {stored} to {dtype}")
        parts = [replace(self.stored, layout=self._view(index)) for index in indexes]
        return Read(parts, dim, device, dtype or stored)

    def _view(self, index: Any) -> torch.Tensor:
        with contextlib.suppress(IndexError, TypeError, ValueError):
            if (view := view_of(self.stored.layout, index)) is not None:
                return view
        raise PassBy("the index is not one of integers and slices that fit")


class Read(NamedTuple):
    """Parts of a stored tensor, which become one new tensor when they are joined along `dim`."""

    parts: list[Stored]
    dim: int
    device: torch.device
    dtype: torch.dtype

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
    count(call, sum(read.size for read in reads), times=len(reads))
    return tensors
