"""Turns copies out of mapped safetensors files into reads.

The program keeps its ordinary mapped tensors, so whatever else it does with them works as before.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ._format import FormatError
from ._memory import converts_alike, synchronize_streams
from ._reader import Reader, Stored
from ._safe_open import safe_open

# These give out a tensor's memory, so that it can be changed without a change of its version.
_ESCAPES = frozenset(
    getattr(torch.Tensor, name)
    for name in ("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage")
) | {vars(torch._C.TensorBase)["data"].__get__}


class MappedCopies(TorchFunctionMode):
    """Within its `with` block, `target.copy_(view)` reads the view's values from their file.

    That needs a view of a tensor that has been noted, and that has not changed since.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary()
        """Each noted storage has its place in a file, and its tensor's version."""

    @staticmethod
    def find_tensors(paths: Iterable[str]) -> dict[str, Stored | None]:
        """Returns where each tensor of some files lies, or None if several have its name."""
        places: dict[str, Stored | None] = {}
        for path in paths:
            with safe_open(path) as file:
                for name in file.offset_keys():
                    is_first, places[name] = name not in places, None
                    with contextlib.suppress(FormatError):
                        places[name] = file.get_slice(name)._stored if is_first else None
        return places

    def note(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Says that a tensor has just been mapped from `stored`."""
        with torch._C.DisableTorchFunction():
            if (
                _is_mapped(tensor)
                and (tensor.dtype, tensor.shape) == (stored.layout.dtype, stored.layout.shape)
                and tensor.is_contiguous()
                and tensor.untyped_storage().nbytes() == tensor.nbytes
            ):
                self._sources[tensor.untyped_storage()] = stored, tensor._version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and self._read(args[0], args[1]):
            return args[0]
        if func in _ESCAPES and _is_mapped(args[0]):
            self._sources.pop(args[0].untyped_storage(), None)
        return func(*args, **(kwargs or {}))

    def _read(self, target: torch.Tensor, view: Any) -> bool:
        """Reads a view into `target` if that gives what a copy would, and returns whether so."""
        if not _is_mapped(view) or (source := self._sources.get(view.untyped_storage())) is None:
            return False
        stored, version = source
        if (
            view._version != version
            or view.is_conj()
            or view.is_neg()
            or type(target) is not torch.Tensor
            or target.requires_grad
            or target.layout != torch.strided
            or not (target.is_cuda or target.is_cpu)
            or target.shape != view.shape
            or not converts_alike(view.dtype, target.dtype)
        ):
            return False
        layout = torch.empty(0, dtype=view.dtype, device="meta")
        layout = layout.as_strided(view.shape, view.stride(), view.storage_offset())
        torch.autograd.graph.increment_version(target)
        with Reader() as reader:
            reader.read(replace(stored, layout=layout), target)
        # The copy that this replaces blocks, so the program may use the values on any stream.
        synchronize_streams([target])
        return True


def _is_mapped(value: Any) -> bool:
    """Whether a value could be a view of a mapped tensor, with a version to go by."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return is_plain and not value.is_inference()
