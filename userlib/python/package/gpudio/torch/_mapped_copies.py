"""Turns copies out of mapped files into reads.

The program keeps its ordinary mapped tensors, so whatever else it does with them works as before.
"""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from ._mappings import Mappings, NotMappedError, is_only_bytes, may_be_mapped
from ._memory import converts_alike, synchronize_streams
from ._reader import Reader, Stored

_COPY, _TO, _CUDA = _METHODS = [vars(torch._C.TensorBase)[name] for name in ("copy_", "to", "cuda")]


class MappedCopies(TorchFunctionMode):
    """Within its `with` block, `copy_`, `to` and `cuda` read a mapped tensor from its file.

    Args:
        min_bytes: the size below which PyTorch copies a tensor.
        takes_cpu: whether to serve copies to CPU tensors too.
    """

    def __init__(self, *, min_bytes: int = 0, takes_cpu: bool = True) -> None:
        super().__init__()
        self.served_bytes = 0
        self.reasons: set[str] = set()
        """Why PyTorch has copied some tensors that looked like mapped ones."""
        self._min_bytes, self._takes_cpu = min_bytes, takes_cpu
        self._mappings = Mappings()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if not torch.compiler.is_compiling() and func in _METHODS and not is_observed():
            if func is _COPY and len(args) > 1:
                result = self._copy(args[0], args[1])
            elif func is _TO and len(args) in (3, 4) and not kwargs:
                # `Module.to` passes a device, a dtype and `non_blocking`. None means no change.
                result = self._move(args[0], args[1], args[2])
            elif func is _CUDA and len(args) == 2 and not kwargs and (gpu := _gpu(args[1])):
                result = self._move(args[0], gpu, None)
        return func(*args, **kwargs) if result is None else result

    def locate(self, source: Any) -> Stored | None:
        """Returns the place of a tensor that is worth a read."""
        if not may_be_mapped(source) or source.nbytes < self._min_bytes:
            return None
        try:
            return self._mappings.locate(source)
        except NotMappedError as refusal:
            self.reasons.add(str(refusal))
            return None

    def _copy(self, target: torch.Tensor, source: Any) -> torch.Tensor | None:
        if not _takes_reads(target) or not may_be_mapped(source) or target.shape != source.shape:
            return None
        # PyTorch skips a copy onto itself, and refuses one that overlaps.
        if target.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
            return None
        if (stored := self._source(source, target.device, target.dtype)) is None:
            return None
        torch.autograd.graph.increment_version(target)
        return self._read(stored, target)

    def _move(self, source: torch.Tensor, device: object, dtype: object) -> torch.Tensor | None:
        if not may_be_mapped(source) or not source.is_contiguous():
            return None
        device = source.device if device is None else device
        dtype = source.dtype if dtype is None else dtype
        if not isinstance(device, torch.device) or not isinstance(dtype, torch.dtype):
            return None
        is_copy = device.type != "cpu" or dtype != source.dtype
        if not is_copy or (stored := self._source(source, device, dtype)) is None:
            return None
        return self._read(stored, torch.empty_like(source, dtype=dtype, device=device))

    def _source(
        self, source: torch.Tensor, device: torch.device, dtype: torch.dtype
    ) -> Stored | None:
        """Returns the source's place if a read from there gives what the copy would."""
        is_gpu = device.type == "cuda" and torch.version.cuda
        if not (is_gpu or (device.type == "cpu" and self._takes_cpu)) or _needs_gradient(source):
            return None
        stored = self.locate(source)
        if stored is not None and not converts_alike(source.dtype, dtype):
            self.reasons.add(f"it converts {source.dtype} to {dtype}")
            return None
        return stored

    def _read(self, stored: Stored, target: torch.Tensor) -> torch.Tensor:
        with Reader() as reader:
            # `data` has a version counter of its own, so a conversion counts as no second change.
            reader.read(stored, target.data)
        # The copy that this replaces blocks, so the program may use the values on any stream.
        synchronize_streams([target])
        self.served_bytes += stored.layout.nbytes
        return target


def is_observed() -> bool:
    """Whether a tracer, a transform, another mode or a wrapper must see each copy happen."""
    modes = torch.overrides._get_current_function_mode_stack()
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(type(mode) not in (DeviceContext, MappedCopies) for mode in modes)
        or [torch.Tensor.copy_, torch.Tensor.to, torch.Tensor.cuda] != _METHODS
    )


def _gpu(device: Any) -> torch.device | None:
    """Returns the GPU that an argument of `cuda` names, if it names one."""
    with contextlib.suppress(RuntimeError, TypeError):
        named = torch.device("cuda" if device is None else device)
        return named if named.type == "cuda" else None
    return None


def _needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _takes_reads(target: torch.Tensor) -> bool:
    """Whether a read into a tensor's memory does all that a copy to the tensor would."""
    return (
        is_only_bytes(target)
        and not _needs_gradient(target)
        and (torch.is_inference_mode_enabled() or not target.is_inference())
    )
