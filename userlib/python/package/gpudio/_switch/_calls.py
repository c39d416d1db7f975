"""Decides whether a call is served or passed by to the original code, and counts both."""

import functools
import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._interruptions import reraise_interruption, suppress_failure
from .._paths import absolute
from .._versions import unknown_release
from ._patching import replace_everywhere

if TYPE_CHECKING:
    import torch

tensors: str | None = None
"""Which tensors are served: "gpu" or "all". It is None while the switch is off."""


class PassBy(Exception):
    """Leaves a call to the original code. Its text is the reason; without one it is not counted."""


def install_hook(call: str, original: Callable[..., Any], serve: Callable[..., Any]) -> None:
    """Replaces `original` by a hook that calls `serve` with `original` and the call's arguments.

    The hook calls `original` itself if `serve` does not take those arguments, or raises `PassBy`.
    """
    signature = inspect.signature(serve)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        try:
            require_engine()
            try:
                signature.bind(original, *args, **kwargs)
            except TypeError:
                raise PassBy("it has arguments that gpudio does not know") from None
            return serve(original, *args, **kwargs)
        except PassBy as refusal:
            if str(refusal):
                count(call, passed_by=str(refusal))
        return original(*args, **kwargs)

    vars(hook)["_gpudio_original"] = original
    replace_everywhere(original, hook)


def require_engine() -> None:
    """Raises `PassBy` unless `gpudio.torch` can work in this process."""
    if "torch" not in sys.modules:
        raise PassBy
    if reason := unknown_release("torch"):
        raise PassBy(reason)
    try:
        _native.reads_ranges_apart()
    except _native.Error as error:
        raise PassBy(f"gpudio cannot start: {error}") from None


def require_unobserved() -> None:
    """Raises `PassBy` if the program must see PyTorch copy each tensor."""
    from ..torch._mapped_copies import is_observed

    if is_observed():
        raise PassBy("a tracer, a mode or a wrapper sees its copies")


def served_device(device: Any) -> "torch.device":
    """Returns the device that a name or a number stands for, or raises `PassBy`."""
    import torch

    try:
        named = torch.device(device)
    except (RuntimeError, TypeError) as error:
        reraise_interruption(error)
        raise PassBy("PyTorch does not know the device") from None
    if (named.type == "cuda" and torch.version.cuda) or (named.type == "cpu" and tensors == "all"):
        return named
    raise PassBy(f"the tensors are on the device {named.type}")


def served_path(path: object) -> str:
    """Returns a path as absolute text, which cannot be taken for a URL, or raises `PassBy`."""
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str):
        with suppress_failure(OSError):
            return absolute(text)
    raise PassBy("the file is not given by its path")


def write_failure(error: Exception) -> str:
    """Returns the reason to count for a save that gpudio has tried in vain.

    An exception from the program's signal handler is raised again instead.
    """
    reraise_interruption(error)
    return f"gpudio could not write: {getattr(error, 'strerror', None) or error}"


class _Counts:
    """This process's counts, by call and reason.

    Under `gpudio run --report` each count is also a file of JSON in the report's folder. That is
    rewritten at each call, and so outlasts a kill. Its text never gets shorter.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # A signal handler that saves a checkpoint may interrupt a count.
        self.lock = threading.RLock()
        self.rows: dict[tuple[str, str | None], tuple[str, dict[str, Any]]] = {}


_counts = _Counts()
os.register_at_fork(after_in_child=_counts.reset)


def count(call: str, size: int = 0, *, times: int = 1, passed_by: str | None = None) -> None:
    """Counts calls that have moved `size` bytes of tensors, or have been passed by for a reason."""
    with _counts.lock:
        if (call, passed_by) not in _counts.rows:
            name = f"gpudio-calls-{os.getpid()}-{time.time_ns()}-{len(_counts.rows)}"
            empty = {"call": call, "passed_by": passed_by, "count": 0, "bytes": 0}
            _counts.rows[call, passed_by] = name, empty
        name, row = _counts.rows[call, passed_by]
        row["count"] += times
        row["bytes"] += size
        if folder := os.environ.get("GPUDIO_REPORT_DIR"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            path = os.path.join(folder, name)
            with suppress_failure(OSError), open(os.open(path, flags, 0o644), "w") as file:
                file.write(json.dumps(row))


def accelerated_calls() -> list[dict[str, Any]]:
    """Returns what the switch has served in this process, and what it has passed by.

    Each row has the `call`, the reason why it was `passed_by` or else None, the `count` of such
    calls, and the `bytes` of tensors that they have moved through gpudio.
    """
    with _counts.lock:
        return [dict(row) for _, row in _counts.rows.values()]
