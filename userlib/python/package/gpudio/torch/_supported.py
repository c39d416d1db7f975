"""Refuses, at import, a PyTorch that gpudio does not support."""

import re

import torch

_MIN_VERSION = (2, 10)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _MIN_VERSION:
    raise ImportError(
        f"gpudio.torch needs PyTorch {_MIN_VERSION[0]}.{_MIN_VERSION[1]} or later, but this is "
        f"{torch.__version__}: upgrade it, or use gpudio.File, which takes any version's tensors"
    )
