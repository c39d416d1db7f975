"""A file that safetensors has opened, whose tensors gpudio can read too.

safetensors has checked the file and the arguments, and answers whatever gpudio does not.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from .. import _native
from .._interruptions import reraise_interruption
from ..torch._format import FormatError
from ..torch._load import view_of
from ..torch._reader import Stored
from ..torch._safe_open import safe_open
from ._calls import PassBy, count, require_unobserved, served_path
from ._reads import Read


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
            reraise_interruption(error)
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
        try:
            require_unobserved()
        except PassBy as refusal:
            count("safetensors.safe_open", passed_by=str(refusal))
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
    ) -> Read:
        """Describes a read of some parts, joined along `dim`, or raises `PassBy`."""
        parts = [replace(self.stored, layout=self._view(index)) for index in indexes]
        return Read.of(parts, device, dtype, dim)

    def _view(self, index: Any) -> torch.Tensor:
        with contextlib.suppress(IndexError, TypeError, ValueError):
            if (view := view_of(self.stored.layout, index)) is not None:
                return view
        raise PassBy("the index is not one of integers and slices that fit")
