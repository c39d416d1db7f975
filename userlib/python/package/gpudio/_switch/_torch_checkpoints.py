"""The hooks of `torch.distributed.checkpoint`, which give it gpudio's writer and reader."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem

from . import _calls
from ._calls import PassBy, count, install_hook

_COMMON = {"planner", "process_group", "no_dist"}
_KNOWN_ARGUMENTS = {
    "load": _COMMON,
    "save": _COMMON | {"use_collectives"},
    "async_save": _COMMON | {"use_collectives", "async_stager", "async_checkpointer_type"},
}


def install() -> None:
    for name in _KNOWN_ARGUMENTS:
        install_hook(f"dcp.{name}", getattr(dcp, name), partial(_serve, name))


def _serve(
    name: str,
    original: Callable[..., Any],
    /,
    state_dict: Any,
    *,
    checkpoint_id: Any = None,
    **options: Any,
) -> Any:
    from ..torch import checkpoint

    key = "storage_reader" if name == "load" else "storage_writer"
    kinds = (dcp.FileSystemReader, checkpoint.FileSystemReader)
    theirs, ours = kinds if name == "load" else (dcp.FileSystemWriter, checkpoint.FileSystemWriter)
    given = options.pop(key, None)
    if isinstance(given, ours):
        raise PassBy
    if options.keys() - _KNOWN_ARGUMENTS[name]:
        raise PassBy("it has arguments that gpudio does not know")
    # The state's tensors are hidden behind `state_dict` methods, which may be collective. All ranks
    # must also decide alike. So any process that has a GPU is served.
    if _calls.tensors != "all" and not (torch.version.cuda and torch.cuda.device_count()):
        raise PassBy("the process has no GPU")
    try:
        storage = ours(_folder(theirs, given, checkpoint_id))
    except ValueError:
        raise PassBy("the checkpoint is not in a local folder") from None
    if given is not None:
        if checkpoint_id is not None:
            given.reset(checkpoint_id)
        vars(storage).update(vars(given))
    count(f"dcp.{name}")
    return original(state_dict, checkpoint_id=checkpoint_id, **{key: storage}, **options)


def _folder(kind: Any, given: Any, checkpoint_id: Any) -> Any:
    """Returns the folder, if PyTorch would reach it through an unchanged `kind` of storage."""
    if given is None:
        if not checkpoint_id or not kind.validate_checkpoint_id(checkpoint_id):
            raise PassBy("the checkpoint is not in a local folder")
    elif (
        type(given) is not kind
        or type(given.fs) is not filesystem.FileSystem
        or any(map(callable, vars(given).values()))
    ):
        raise PassBy(f"it has its own storage, of the class {type(given).__name__}")
    return checkpoint_id or given.path
