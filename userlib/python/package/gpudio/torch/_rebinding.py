"""Runs the code of `torch.serialization` with other values for some of its global names.

PyTorch's module stays as it is, so other threads and signal handlers notice nothing.
"""

import types
from collections.abc import Callable
from typing import Any

from torch import serialization


def is_replaced(*functions: object) -> str | None:
    """Returns a sentence that says so if one of the functions is not PyTorch's own."""
    if all(getattr(one, "__globals__", None) is vars(serialization) for one in functions):
        return None
    return "another library has replaced a part of torch.serialization"


def rebound(function: Any, **names: object) -> Callable[..., Any]:
    """Returns a copy of a function, in which some global names have other values."""
    copy = types.FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
