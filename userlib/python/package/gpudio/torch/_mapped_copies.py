"""Turns copies out of mapped files into reads.

The program keeps its ordinary mapped tensors, so whatever else it does with them works as before.
"""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._mappings import NOT_MAPPED, Mappings, may_be_mapped
from ._memory import converts_alike, synchronize_streams
from ._reader import Reader, Stored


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
        if func is torch.Tensor.copy_ and len(args) > 1 and self.wants(args[1]):
            result = self._copy(args[0], args[1])
        elif func is torch.Tensor.to and not kwargs and self.wants(args[0]):
            result = self._move(*args)
        elif func is torch.Tensor.cuda and not kwargs and len(args) == 2 and self.wants(args[0]):
            result = self._move(args[0], _gpu(args[1]))
        return func(*args, **kwargs) if result is None else result

    def wants(self, source: Any) -> bool:
        """Whether a copy of this value may be worth a read."""
        return may_be_mapped(source) and source.nbytes >= self._min_bytes and not _is_traced(source)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor | None:
        if not _takes_reads(target) or target.shape != source.shape:
            return None
        if (stored := self._locate(source, target.device, target.dtype)) is None:
            return None
        torch.autograd.graph.increment_version(target)
        return self._read(stored, target)

    def _move(self, source: torch.Tensor, *arguments: Any) -> torch.Tensor | None:
        """Serves the form of `to` that `Module.to` uses: a device, a dtype and `non_blocking`."""
        if not 0 < len(arguments) <= 3 or not isinstance(arguments[0], torch.device | None):
            return None
        device, dtype, *_ = *arguments, None
        device, dtype = device or source.device, dtype or source.dtype
        is_copy = device.type != "cpu" or dtype != source.dtype
        if not is_copy or not isinstance(dtype, torch.dtype) or not source.is_contiguous():
            return None
        if (stored := self._locate(source, device, dtype)) is None:
            return None
        target = torch.empty_like(source, dtype=dtype, device=device)
        return self._read(stored, target) if _takes_reads(target) else None

    def _locate(
        self, source: torch.Tensor, device: torch.device, dtype: torch.dtype
    ) -> Stored | None:
        """Returns the source's place if a read from there gives what the copy would."""
        is_gpu = device.type == "cuda" and torch.version.cuda
        if not is_gpu and not (device.type == "cpu" and self._takes_cpu):
            return None
        if not converts_alike(source.dtype, dtype):
            self.reasons.add(f"it converts {source.dtype} to {dtype}")
            return None
        if (stored := self._mappings.locate(source)) is None:
            self.reasons.add(NOT_MAPPED)
        return stored

    def _read(self, stored: Stored, target: torch.Tensor) -> torch.Tensor:
        with Reader() as reader:
            reader.read(stored, target.detach())
        # The copy that this replaces blocks, so the program may use the values on any stream.
        synchronize_streams([target])
        self.served_bytes += stored.layout.nbytes
        return target


def _gpu(device: object) -> object:
    """Returns the device that an argument of `cuda` names, or else no device."""
    if device is None:
        return torch.device("cuda")
    with contextlib.suppress(RuntimeError, TypeError):
        if (named := torch.device(device)).type == "cuda":  # type: ignore[call-overload]
            return named
    return False


def _is_traced(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _takes_reads(target: torch.Tensor) -> bool:
    """Whether a read into a tensor's memory does all that a copy to the tensor would."""
    return (
        type(target) in (torch.Tensor, torch.nn.Parameter)
        and target.layout == torch.strided
        and not (target.is_nested or _is_traced(target))
        and torch._C._has_storage(target)
        and (torch.is_inference_mode_enabled() or not target.is_inference())
    )
