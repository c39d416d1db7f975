"""Moves file data to and from GPU memory by the fastest route that the machine allows.

`File` reads and writes any contiguous buffer that has DLPack, ``__cuda_array_interface__`` or the
buffer protocol. `Registration` prepares a GPU buffer for peer-to-peer DMA, and `stats` shows which
routes the bytes took. `gpudio.torch` loads and saves models and checkpoints.

A request passes through the private modules in this order:

- `_file` checks the arguments. It refuses URLs with `_paths`.
- `_buffer` finds the buffer's address, and the GPU work that the I/O must wait for. It uses
  `_current_gpu` to export a buffer of any GPU.
- `_native`, which is written in Rust, hands the request to the engine, which chooses the route.
- `_futures` completes the future of a request that does not block, and `_callbacks` runs that
  future's callbacks.
"""

from ._buffer import Registration
from ._file import File, stats
from ._native import Error, __version__

__all__ = ["Error", "File", "Registration", "__version__", "stats"]
