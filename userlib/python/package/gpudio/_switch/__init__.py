"""The switch, which sends the loads and saves of an unchanged PyTorch program through gpudio.

It never changes a result: what a hook does not know goes to the original code, and is counted with
its reason. Nothing here imports PyTorch before the program does.

- `startup/sitecustomize.py` turns the switch on in a new process.
- `_patching` waits for a library's import, and replaces its functions.
- `_calls` decides which devices are served, wraps a function as a hook, and counts the calls.
- Each module named in `_HOOKS` has the hooks of one library, and an `install` function. They import
  `gpudio.torch` only when they are called, because it may be what is importing their library.
- `_slices` finds the parts of tensors in a safetensors file, `_reads` reads them, and
  `_read_groups` joins the reads that a library gives to a pool of threads.
"""

import importlib
import os
from functools import partial
from pathlib import Path
from typing import Literal

from .._versions import unknown_release
from . import _calls, _patching

# Each hooked module has the libraries whose releases must be known, and the hooks' modules.
_HOOKS = {
    "torch": (["torch"], ["_torch_archives", "_torch_modules"]),
    "torch.distributed.checkpoint": (["torch"], ["_torch_checkpoints"]),
    "safetensors": (["safetensors"], ["_safetensors_open"]),
    "safetensors.torch": (["safetensors"], ["_safetensors_save"]),
    "transformers.modeling_utils": (["safetensors", "transformers"], ["_transformers"]),
    "diffusers.models.model_loading_utils": (["safetensors", "diffusers"], ["_diffusers"]),
}


def accelerate(tensors: Literal["gpu", "all"] = "gpu") -> None:
    """Sends this process's loads and saves through gpudio, and those of its later children.

    It serves safetensors, transformers, accelerate, diffusers, `torch.save`, `torch.load`,
    `torch.distributed.checkpoint` and the move of a mapped model to its GPU, whether the libraries
    are imported yet or not.

    Args:
        tensors: "gpu" serves only GPU tensors, and "all" serves CPU tensors too.

    Raises:
        ValueError: `tensors` is neither.
    """
    turn_on(tensors)
    startup = os.fspath(Path(__file__).absolute().with_name("startup"))
    folders = [folder] if (folder := os.environ.get("PYTHONPATH")) else []
    if startup not in os.pathsep.join(folders).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([startup, *folders])
    os.environ["GPUDIO_ACCELERATE"] = tensors


def turn_on(tensors: str) -> None:
    """Turns the switch on in this process. A second call only changes which tensors it serves."""
    if tensors not in ("gpu", "all"):
        raise ValueError(f"the tensors to accelerate are {tensors!r}: choose 'gpu' or 'all'")
    was_on, _calls.tensors = _calls.tensors is not None, tensors
    if not was_on:
        _patching.after_imports({module: partial(_install, module) for module in _HOOKS})


def _install(module: str) -> None:
    libraries, hooks = _HOOKS[module]
    reason = next(filter(None, map(unknown_release, libraries)), None)
    if reason is None:
        try:
            for name in hooks:
                importlib.import_module(f"{__name__}.{name}").install()
        except Exception as error:
            # The program's import of the library must not fail for a hook's sake.
            reason = f"its hooks could not be installed: {error!r}"
    if reason is not None:
        _calls.count(f"import {module}", passed_by=reason)
