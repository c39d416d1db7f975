"""Facts that a save needs, and that PyTorch does not pass to its storage writer.

They are the file names that the coordinator has chosen, the number of ranks, the order in which
`async_save` was called, and the future that it returns.
"""

import inspect
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.utils import _DistWrapper

from ._transaction import FolderSnapshot, next_sequence

T = TypeVar("T")
# `_latest.assignment` is the assignment that this thread has last created or unpickled.
_latest = threading.local()


@dataclass
class Assignment(filesystem._StoragePrefix):
    """What the coordinator tells one rank about one save, as its plan's `storage_data`.

    `tag` goes into the rank's file names. A rank that finds the file `lease_name` shares the
    coordinator's folder. Any other has a disk of its own, which it cleans up by `snapshot`.
    """

    tag: str
    lease_name: str
    snapshot: FolderSnapshot
    replaces_collective: bool
    """Whether the checkpoint that is there now was saved with collectives."""
    used: bool = False

    def __post_init__(self) -> None:
        _latest.assignment = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def forget_assignment() -> None:
    """Drops any assignment that an earlier save has left on this thread."""
    _latest.assignment = None


def take_assignment(storage_data: object) -> Assignment | None:
    """Returns this save's assignment, or None if a subclass has planned without one.

    A planner that caches plans hands the writer an earlier save's plan, and drops the plan that has
    just arrived. So each assignment can be used only once, and records itself on the thread where
    it arrives, where this function finds it.
    """
    for candidate in (storage_data, getattr(_latest, "assignment", None)):
        if isinstance(candidate, Assignment) and not candidate.used:
            candidate.used = True
            return candidate
    return None


def world_size() -> int:
    """Returns the number of ranks in the save that is calling the writer, or 1 outside a save.

    The default process group cannot tell, since a save may use another group, or none.
    """
    ranks = _local_of_caller("state_dict_saver", _DistWrapper)
    return 1 if ranks is None else ranks.get_world_size()


class StagedState(dict[str, Any]):
    """The staged state dict of an `async_save`, with that call's sequence number and path.

    The save's thread may start after a later save or `reset`, so both are fixed at staging. A
    stager that is not the writer knows no path. `private` are the tensors' copies, if nobody but
    `async_save` has been given them.
    """

    def __init__(
        self, state: dict[str, Any], path: Path | None, private: list[torch.Tensor]
    ) -> None:
        super().__init__(state)
        self.sequence, self.path, self.private = next_sequence(), path, private

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        # A sequence number means nothing to another process, so that gets a plain dict.
        return dict, (dict(self),)


def staged() -> StagedState | None:
    """Returns the state of the `async_save` that is calling the writer, if gpudio staged it."""
    return _local_of_caller("_async_thread_executor", StagedState)


def is_called_by_async_save() -> bool:
    """Whether the function that calls this one was itself called by PyTorch's `async_save`."""
    caller = sys._getframe(2).f_globals.get("__name__")
    return caller == "torch.distributed.checkpoint.state_dict_saver"


def started_save() -> tuple[StagedState | None, Future[Any] | None]:
    """Returns the state and the future of the `async_save` that is calling its stager."""
    module = "state_dict_saver"
    return _local_of_caller(module, StagedState), _local_of_caller(module, Future)


def _local_of_caller(module: str, kind: type[T]) -> T | None:
    """Searches the call stack for a local variable of type `kind` in a module of PyTorch's."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == f"torch.distributed.checkpoint.{module}":
            for value in frame.f_locals.values():
                if isinstance(value, kind):
                    return value
        frame = frame.f_back
    return None
