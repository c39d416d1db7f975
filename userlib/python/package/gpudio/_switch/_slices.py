"""A file that safetensors has opened, whose tensors gpudio can read too.

safetensors has checked the file and the arguments, and answers whatever gpudio does not.
"""

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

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
                return self.read("safetensors.safe_open", [index], self._device)
            except PassBy as refusal:
                count("safetensors.safe_open", passed_by=str(refusal))
        return self.original[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def read(
        self,
        call: str,
        indexes: Sequence[Any],
        device: torch.device,
        dtype: torch.dtype | None = None,
        dim: int = 0,
    ) -> torch.Tensor:
        """Reads some parts, joined along `dim`, and counts them for `call`. May raise `PassBy`."""
        layout = self.stored.layout
        dtype = dtype or layout.dtype
        if not converts_alike(layout.dtype, dtype):
            raise PassBy(f"it converts {layout.dtype} to {dtype}")
        views = [self._view(index) for index in indexes]
        shape = list(views[0].shape)
        if len(views) > 1:
            shape[dim] = sum(view.size(dim) for view in views)
        values = torch.empty(shape, dtype=dtype, device=device)
        targets = values.split([view.size(dim) for view in views], dim) if views[1:] else [values]
        is_direct = dtype == layout.dtype and len(views) == 1
        with contextlib.nullcontext() if is_direct else _conversions, Reader() as reader:
            for view, target in zip(views, targets, strict=True):
                reader.read(replace(self.stored, layout=view), target)
        # The copy that this replaces blocks, so the program may use the values on any stream.
        synchronize_streams([values])
        count(call, sum(view.nbytes for view in views))
        return values

    def _view(self, index: Any) -> torch.Tensor:
        with contextlib.suppress(IndexError, TypeError, ValueError):
            if (view := view_of(self.stored.layout, index)) is not None:
                return view
        raise PassBy("the index is not one of integers and slices that fit")
