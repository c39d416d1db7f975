"""Moves file data to and from GPU memory by the fastest route that the machine allows.

Any contiguous buffer will do: DLPack, ``__cuda_array_interface__`` or the buffer protocol.
`gpudio.torch` loads and saves models and checkpoints.
"""

from ._buffer import Registration
from ._file import File, stats
from ._native import Error, __version__

__all__ = ["Error", "File", "Registration", "__version__", "stats"]
