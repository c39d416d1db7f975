"""The hooks of `from_pretrained` in transformers.

It opens each file for the CPU, and gives a pool of threads one job for each tensor. Whole tensors
are read in groups instead. Any other job reads by `slice[index].to(device, dtype)`, so the indexing
must wait for the `to`. `save_pretrained` needs no hook of its own.
"""

import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ._calls import PassBy, count, install_hook, require_engine, served_device
from ._safetensors_open import originals

_CALL = "transformers.from_pretrained"
# Each load has a pool of its own, so under that key its mapped files close when the load ends.
_mappings = WeakKeyDictionary[ThreadPoolExecutor, Any]()


def install() -> None:
    spawn = sys.modules["transformers.core_model_loading"].spawn_materialize
    install_hook(_CALL, spawn, _spawn_materialize)
    vars(sys.modules["transformers.modeling_utils"])["safe_open"] = _safe_open


def _safe_open(filename: object, *args: Any, **kwargs: Any) -> Any:
    """Returns a file that reads as safetensors does, but whose slices know where they lie."""
    original = originals["safe_open"](filename, *args, **kwargs)
    with contextlib.suppress(PassBy):
        require_engine()
        from ._slices import Handle

        return Handle(original, filename, None)
    return original


def _spawn_materialize(
    original: Callable[..., Any],
    /,
    thread_pool: object,
    tensor: object,
    device: Any = None,
    dtype: torch.dtype | None = None,
    sharding_op: object = None,
    tensor_idx: int | None = None,
) -> Any:
    from ..torch._mappings import Mappings
    from ._read_groups import submit
    from ._reads import read_of_mapped
    from ._slices import Slice

    target = served_device("cpu" if device is None else device)
    if device is None:
        raise PassBy("it names no device")
    if isinstance(thread_pool, ThreadPoolExecutor) and sharding_op is None:
        if isinstance(tensor, Slice):
            return submit(thread_pool, _CALL, tensor.plan([...], target, dtype))
        # The tensors of a `.bin` file are mapped. For the CPU, transformers leaves them so.
        if isinstance(tensor, torch.Tensor) and (
            target.type != "cpu" or dtype not in (None, tensor.dtype)
        ):
            mappings = _mappings.setdefault(thread_pool, Mappings())
            return submit(thread_pool, _CALL, read_of_mapped(mappings, tensor, target, dtype))
    if not isinstance(tensor, Slice):
        raise PassBy("the tensor is not in a safetensors file that gpudio has opened")
    return original(thread_pool, _Source(tensor), device, dtype, sharding_op, tensor_idx)


class _Source:
    """A slice whose indexing reads nothing yet."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole
        self.get_shape, self.get_dtype = whole.get_shape, whole.get_dtype

    def __getitem__(self, index: object) -> "_Parts":
        return _Parts(self._whole, [index], 0)


class _Parts:
    """Unread parts of one tensor. Tensor parallelism joins several with `torch.cat`."""

    def __init__(self, whole: Any, indexes: list[object], dim: int) -> None:
        self._whole, self._indexes, self._dim = whole, indexes, dim

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        if func is not torch.cat:
            return NotImplemented
        (parts,) = args
        indexes = [index for part in parts for index in part._indexes]
        return cls(parts[0]._whole, indexes, kwargs["dim"])

    def to(self, device: Any, dtype: torch.dtype | None) -> Any:
        try:
            read = self._whole.plan(self._indexes, served_device(device), dtype, self._dim)
            return read.run(_CALL)
        except PassBy as refusal:
            count(_CALL, passed_by=str(refusal))
        first, *rest = (self._whole.original[index] for index in self._indexes)
        return (torch.cat([first, *rest], self._dim) if rest else first).to(device, dtype)
