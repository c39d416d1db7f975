"""Copies a state for `async_save`, so that training may change it while it is being saved."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.tensor import DTensor

from ._checkpoint_ranks import StagedState, is_called_by_async_save, started_save
from ._memory import addressable_copy, synchronize_streams
from ._staging_memory import copy_to_host, pool

_copies_by_save: dict[Future[Any], list[torch.Tensor]] = {}


class Stager(AsyncStager):
    """The `async_stager` of an `async_save`. gpudio's writer stages like this without being asked.

    The copy is complete when `stage` returns, so no later change reaches the checkpoint. Its host
    memory is reused by later saves of any stager in the process, but never while a save needs it.

    Args:
        on_gpu: whether to keep the copies of GPU tensors on their GPU, until the save ends. If they
            do not fit there, they go to host memory with a warning.
    """

    def __init__(self, *, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the state as it is after the work on the current CUDA stream.

        Raises:
            MemoryError: the host has no room for the copy.
        """
        return stage(state_dict, None, on_gpu=self.on_gpu, is_private=is_called_by_async_save())

    def synchronize_staging(self) -> None:
        """Notes which save uses the copy. `async_save` calls this once it has started that."""
        state, save = started_save()
        if state is not None and save is not None:
            _copies_by_save[save] = state.private
            save.add_done_callback(_empty_copies)

    def close(self) -> None:
        """Frees the host memory that no save is using. Later saves allocate it again."""
        _empty_finished()
        pool.release()


def stage(
    state: dict[str, Any], path: Path | None, *, on_gpu: bool, is_private: bool
) -> StagedState:
    """Copies a state. `is_private` says that only `async_save` will see the copy."""
    _empty_finished()
    tensors = {id(tensor): tensor for tensor in _tensors_in(state)}
    plain = {key: data for key, one in tensors.items() if _is_plain(data := _local_part(one))}
    # Another thread could not empty copies that were made in inference mode, and in that mode an
    # ordinary DTensor cannot be detached.
    with torch.inference_mode(False):
        staged = _copy_within_gpus(plain) if on_gpu else {}
        if rest := {key: data for key, data in plain.items() if key not in staged}:
            staged |= zip(rest, copy_to_host(list(rest.values())), strict=True)
        # deepcopy takes what its memo holds for an object as that object's copy.
        memo: dict[int, Any] = {key: _with_data(tensors[key], data) for key, data in staged.items()}
    memo |= {key: _copy_by_pytorch(one) for key, one in tensors.items() if key not in staged}
    copied = copy.deepcopy(dict(state), memo)
    # The save's thread does not know this thread's stream. It carries the snapshots, and the
    # clones that deepcopy makes of GPU tensors within other objects.
    clones = [one for one in memo.values() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    synchronize_streams([*staged.values(), *clones])
    return StagedState(copied, path, list(staged.values()) if is_private else [])


@torch.inference_mode(False)
def _empty_copies(save: Future[Any]) -> None:
    """Takes the memory from a finished save's tensors. Two threads may do so at once.

    PyTorch's planner leaves them in reference cycles, so they would pile up until the garbage
    collector runs.
    """
    for tensor in _copies_by_save.get(save, ()):
        tensor.data = tensor.new_empty(0)
    _copies_by_save.pop(save, None)


def _empty_finished() -> None:
    """A future wakes its waiters before its callbacks run, so the next save may come first."""
    for save in list(_copies_by_save):
        if save.done():
            _empty_copies(save)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and tensor.numel() > 0
    )


def _copy_within_gpus(tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns copies of the GPU tensors, or none if they do not all fit."""
    try:
        return {key: addressable_copy(one) for key, one in tensors.items() if one.is_cuda}
    except torch.OutOfMemoryError:
        warnings.warn("the GPU has no room for a snapshot, so it goes to the host", stacklevel=2)
        return {}


def _with_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns the staged form of `tensor`, given the copy of its local part."""
    if type(tensor) is not DTensor:
        return data.requires_grad_(tensor.requires_grad)
    staged: Any = tensor.detach()
    staged._local_tensor = data
    return staged  # type: ignore[no-any-return]


def _copy_by_pytorch(tensor: torch.Tensor) -> Any:
    """Copies an empty or a sparse tensor, or one of another class, such as a `ShardedTensor`."""
    if type(tensor) is torch.Tensor:
        return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
    return BlockingAsyncStager().stage({"": tensor})[""]
