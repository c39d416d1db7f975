"""Moves file data to and from GPU memory by the fastest route that the machine allows.

`File` reads and writes any contiguous buffer that has DLPack, ``__cuda_array_interface__`` or the
buffer protocol, and `read_files` fills one from many files. `Registration` prepares a GPU buffer
for peer-to-peer DMA, and `stats` shows which routes the bytes took. `gpudio.torch` loads and saves
models and checkpoints, and feeds training.

A request passes through the private modules in this order:

- `_file` or `_many_files` checks the arguments, with `_numbers` and `_paths`.
- `_buffer` finds the buffer's address, and the GPU work that the I/O must wait for. It uses
  `_current_gpu` to export a buffer of any GPU.
- `_native`, which is written in Rust, hands the request to the engine, which chooses the route.
- `_futures` completes the future of a request that does not block, and `_callbacks` runs that
  future's callbacks.

`_switch` and `_vllm` hook other libraries, in the releases that `_versions` lists.
"""

import importlib
from types import ModuleType

from ._buffer import Registration
from ._file import File, stats
from ._many_files import file_sizes, read_files
from ._native import Error, __version__

__all__ = ["Error", "File", "Registration", "__version__", "file_sizes", "read_files", "stats"]


def __getattr__(name: str) -> ModuleType:
    """Imports `gpudio.torch` at its first use, since the rest works without PyTorch."""
    if name == "torch":
        return importlib.import_module("gpudio.torch")
    raise AttributeError(f"module 'gpudio' has no attribute {name!r}")
