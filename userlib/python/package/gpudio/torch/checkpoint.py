"""A storage writer, a reader and a stager for `torch.distributed.checkpoint`.

The first two take the arguments of PyTorch's classes of the same names, and use the same format, so
each side reads what the other wrote:

    dcp.save(state, storage_writer=FileSystemWriter("step-100"))
    dcp.load(state, storage_reader=FileSystemReader("step-100"))
"""

import torch

# The writer needs these internals of PyTorch. Importing them first gives a clear error.
try:
    from torch.distributed.checkpoint.filesystem import (  # noqa: F401
        CURRENT_DCP_VERSION,
        _StorageInfo,
        _StoragePrefix,
    )
    from torch.distributed.checkpoint.utils import _DistWrapper  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gpudio cannot extend the distributed checkpoints of PyTorch {torch.__version__} "
        f"({error}): install a PyTorch that is built with torch.distributed, or a newer gpudio"
    ) from error

from ._checkpoint_reader import FileSystemReader
from ._checkpoint_writer import FileSystemWriter
from ._stager import Stager

__all__ = ["FileSystemReader", "FileSystemWriter", "Stager"]
