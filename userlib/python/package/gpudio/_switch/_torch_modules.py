"""The hooks of `Module.to`, `cuda` and `load_state_dict`.

Most programs load a model for the CPU, which only maps its files. These calls then move the bytes.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _calls
from ._calls import PassBy, count, require_engine, require_unobserved

# PyTorch copies a smaller tensor out of the page cache as fast as a read of its own would.
_MIN_BYTES = 4 << 20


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
        # No mode of the program's sees these looks at its tensors.
        with torch._C.DisableTorchFunction():
            tensors = [one for one in sources(*args, **kwargs) if _may_be_worth_a_read(one)]
    except (AttributeError, TypeError):
        # The original says what is wrong with the arguments.
        return None
    if not tensors:
        return None
    try:
        require_engine()
        require_unobserved()
        if sources is _given_tensors:
            _require_no_post_hooks(args[0])
    except PassBy as refusal:
        count(call, passed_by=str(refusal))
        return None
    from ..torch._mapped_copies import MappedCopies

    copies = MappedCopies(min_bytes=_MIN_BYTES, takes_cpu=_calls.tensors == "all")
    if any(map(copies.locate, tensors)):
        copies.reasons.clear()
        return copies
    for reason in copies.reasons:
        count(call, passed_by=reason)
    return None


def _require_no_post_hooks(module: object) -> None:
    """Such a hook may run the model, and under any mode PyTorch leaves out its fused kernels."""
    parts = torch.nn.Module.modules(module) if isinstance(module, torch.nn.Module) else ()
    if any(part._load_state_dict_post_hooks for part in parts):
        raise PassBy("the module has a hook that runs after the load")


def _may_be_worth_a_read(value: Any) -> bool:
    """A test that needs no engine, since most calls have no mapped tensor."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.numel() * value.itemsize >= _MIN_BYTES
        and torch._C._has_storage(value)
        and not value.untyped_storage().resizable()
    )
