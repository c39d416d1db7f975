"""Refuses, at import, a PyTorch that gpudio does not support, and finds its unhooked functions."""

from typing import Any

import torch

from .._versions import KNOWN, release

_MIN_VERSION = KNOWN["torch"][0]

if release(torch.__version__) < _MIN_VERSION:
    raise ImportError(
        f"gpudio.torch needs PyTorch {_MIN_VERSION[0]}.{_MIN_VERSION[1]} or later, but this is "
        f"{torch.__version__}: upgrade it, or use gpudio.File, which takes any version's tensors"
    )


def unhooked(function: object) -> Any:
    """Returns the function that a hook of the switch has replaced, or else `function` itself."""
    return getattr(function, "_gpudio_original", function)
