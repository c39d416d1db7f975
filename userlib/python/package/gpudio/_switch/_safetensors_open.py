"""The hook of `safetensors.safe_open`, through which `load_file` and `load_model` read too."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ._calls import PassBy, count, require_engine, served_device
from ._patching import replace_everywhere

# `replace_everywhere` must not find the original under a name of this module.
originals: dict[str, Any] = {}
_is_suspended = ContextVar("is_suspended", default=False)


class _Kind(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(getattr(value, "_original", value), originals["safe_open"])


class safe_open(metaclass=_Kind):
    """Opens a file as safetensors does. It is a class, since programs use it as a type too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        original = originals["safe_open"](*args, **kwargs)
        try:
            return _serve(original, *args, **kwargs)
        except PassBy as refusal:
            if str(refusal):
                count("safetensors.safe_open", passed_by=str(refusal))
        return original


def install() -> None:
    originals["safe_open"] = sys.modules["safetensors"].safe_open
    replace_everywhere(originals["safe_open"], safe_open)


@contextlib.contextmanager
def for_safetensors_alone() -> Iterator[None]:
    """Leaves the files that this thread opens meanwhile to safetensors."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _serve(
    original: object,
    /,
    filename: object,
    framework: str,
    device: Any = "cpu",
    *more: object,
    backend: object = None,
    **unknown: object,
) -> object:
    if framework not in ("pt", "torch", "pytorch") or _is_suspended.get():
        raise PassBy
    require_engine()
    if more or unknown:
        raise PassBy("it has arguments that gpudio does not know")
    import torch

    from ._slices import Handle

    served = served_device("cpu" if device is None else device)
    if backend not in (None, "mmap"):
        # Its slices follow other rules than PyTorch's, and refuse an end beyond the tensor's.
        raise PassBy(f"it has the backend {backend}")
    if served.type == "cuda" and served.index is None:
        # To safetensors, "cuda" is the first GPU, and not the current one.
        served = torch.device("cuda", 0)
    return Handle(original, filename, served)
