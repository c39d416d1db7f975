"""What the engine must know about a tensor's memory before it may touch it."""

from collections.abc import Iterable

import torch

MIB = 1 << 20


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are exactly the `nbytes` bytes at its `data_ptr`."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def nearest_device(tensor: torch.Tensor) -> torch.device:
    """The tensor's own device if the engine can reach it, and otherwise the CPU."""
    return tensor.device if tensor.is_cuda else torch.device("cpu")


def await_streams(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the current stream of each GPU that holds one of the tensors.

    A new tensor needs it too: PyTorch's allocator reuses memory that queued kernels still use.
    """
    for gpu in {tensor.get_device() for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
