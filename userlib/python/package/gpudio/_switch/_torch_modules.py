"""The hooks of `Module.to`, `cuda` and `load_state_dict`.

Most programs load a model for the CPU, which only maps its files. These calls then move the bytes.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _calls
from ._calls import PassBy, count, require_engine

# PyTorch copies a smaller tensor in less time than a read takes to start.
_MIN_BYTES = 1 << 20


def install() -> None:
    _hook("to", _own_tensors)
    _hook("cuda", _own_tensors)
    _hook("load_state_dict", _given_tensors)


def _own_tensors(module: torch.nn.Module, /, *_: object, **__: object) -> Iterable[object]:
    for part in torch.nn.Module.modules(module):
        yield from itertools.chain(part._parameters.values(), part._buffers.values())


def _given_tensors(
    _module: object, /, state_dict: object = None, *_: object, **__: object
) -> Iterable[object]:
    # Another kind of mapping may load a value whenever it is asked for one.
    return dict.values(state_dict) if isinstance(state_dict, dict) else ()


def _hook(name: str, sources: Callable[..., Iterable[object]]) -> None:
    original, call = getattr(torch.nn.Module, name), f"Module.{name}"

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        # The compiler traces this function, and must find nothing in it but the original.
        if torch.compiler.is_compiling() or not (copies := _copies(call, sources, args, kwargs)):
            return original(*args, **kwargs)
        try:
            with copies:
                return original(*args, **kwargs)
        finally:
            if copies.served_bytes:
                count(call, copies.served_bytes)
            for reason in copies.reasons:
                count(call, passed_by=reason)

    setattr(torch.nn.Module, name, hook)


def _copies(call: str, sources: Callable[..., Iterable[object]], args: Any, kwargs: Any) -> Any:
    """Returns a `MappedCopies` if the call has tensors for it, and else None."""
    try:
        tensors = [one for one in sources(*args, **kwargs) if _is_large(one)]
    except (AttributeError, TypeError):
        # The original says what is wrong with the arguments.
        return None
    if not tensors:
        return None
    try:
        require_engine()
    except PassBy as refusal:
        count(call, passed_by=str(refusal))
        return None
    from ..torch._mapped_copies import MappedCopies
    from ..torch._mappings import may_be_mapped

    if not any(map(may_be_mapped, tensors)):
        return None
    return MappedCopies(min_bytes=_MIN_BYTES, takes_cpu=_calls.tensors == "all")


def _is_large(value: object) -> bool:
    is_plain = type(value) is torch.Tensor or type(value) is torch.nn.Parameter
    tensor: Any = value
    return is_plain and tensor.is_cpu and tensor.numel() * tensor.itemsize >= _MIN_BYTES
