"""The frame of a `torch.save` archive: all of its bytes but those of the storages.

PyTorch writes the frame itself, as under `skip_data`, and leaves the storages' CRCs at zero. Each
CRC stands twice in a zip file: in a descriptor right after the data, and in the directory.
"""

import contextlib
import functools
import pickle
import struct
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import serialization

from ._rebinding import is_replaced, rebound

_DESCRIPTOR = b"PK\x07\x08"
_CRC = struct.Struct("<I")
# These fields of a directory entry are its signature, its data's size, and the lengths of its name,
# its extra field and its comment.
_ENTRY = struct.Struct("<4s20xI3H12x")
_CRC_IN_ENTRY = 16
# PyTorch ends every archive with the three zip64 records. These fields are the first one's
# signature and the size of the directory.
_END = struct.Struct("<4s36xQ50x")


class UnknownFrameError(RuntimeError):
    """PyTorch has written an archive of a form that gpudio does not know."""

    def __init__(self) -> None:
        super().__init__(f"gpudio does not know the archives of PyTorch {torch.__version__}")


class Sink:
    """A file object for `save_without_data`, which seeks over each storage's bytes.

    `parts` collects what is written between the seeks, and `holes` their distances.
    """

    def __init__(self) -> None:
        self.parts = [bytearray()]
        self.holes: list[int] = []

    def write(self, data: bytes) -> int:
        self.parts[-1] += data
        return len(data)

    def seek(self, distance: int, _whence: int) -> None:
        if distance:
            self.parts.append(bytearray())
            self.holes.append(distance)

    def flush(self) -> None:
        pass


class Frame:
    """An archive is `head`, then each storage with its `gap`, and then `end`.

    Empty storages do not count: they are a part of the frame.
    """

    def __init__(self, sink: Sink, sizes: Sequence[int]) -> None:
        """Takes over the sink's bytes. `sizes` are those of the storages, in their order."""
        last = sink.parts[-1]
        signature, length = _END.unpack(last[-_END.size :].rjust(_END.size))
        if sink.holes != list(sizes) or signature != b"PK\x06\x06":
            raise UnknownFrameError
        self.size = sum(map(len, sink.parts)) + sum(sizes)
        self.has_crcs = serialization.get_crc32_options()
        self._end = bytes(last[-_END.size - length :])
        del last[-_END.size - length :]
        self.head, *self._gaps = sink.parts
        self._crc_fields = _crc_fields(self._end[:length])
        has_descriptors = all(gap.startswith(_DESCRIPTOR) for gap in self._gaps)
        if len(self._crc_fields) != len(sizes) or not has_descriptors:
            raise UnknownFrameError

    def gap_size(self, number: int) -> int:
        return len(self._gaps[number])

    def gap(self, number: int, crc: int) -> bytes:
        """Returns the bytes that follow a storage with this CRC."""
        return _DESCRIPTOR + _CRC.pack(crc) + self._gaps[number][len(_DESCRIPTOR) + _CRC.size :]

    def end(self, crcs: Sequence[int]) -> bytes:
        """Returns the directory, without which no reader takes the file for an archive."""
        end = bytearray(self._end)
        for field, crc in zip(self._crc_fields, crcs, strict=True):
            _CRC.pack_into(end, field, crc)
        return bytes(end)


def _crc_fields(directory: bytes) -> list[int]:
    """Returns where the directory holds the CRC of each storage."""
    fields, start = [], 0
    while start < len(directory):
        signature, size, name_length, extra, comment = _ENTRY.unpack_from(directory, start)
        if signature != b"PK\x01\x02":
            raise UnknownFrameError
        name = start + _ENTRY.size
        if size and directory[name : name + name_length].partition(b"/")[2].startswith(b"data/"):
            fields.append(start + _CRC_IN_ENTRY)
        start = name + name_length + extra + comment
    return fields


def save_without_data(
    obj: object, sink: Sink, pickle_module: object = pickle, protocol: int = 2
) -> None:
    """Runs the code of `torch.save`, which skips the storages' bytes in this call alone.

    `skip_data` would hold for the whole thread, so a signal handler that saved a checkpoint
    meanwhile would write it without data.
    """
    skipping = types.SimpleNamespace(skip_data=True)
    save = rebound(serialization._save, _serialization_tls=skipping)
    writer: Any = serialization._open_zipfile_writer(sink)  # type: ignore[arg-type]
    try:
        save(obj, writer.__enter__(), pickle_module, protocol, False)
    except BaseException:
        # After Ctrl-C within a call of the sink, the writer fails to close, which would hide that.
        with contextlib.suppress(RuntimeError):
            writer.__exit__()
        raise
    writer.__exit__()


def can_make_frames() -> bool:
    """Whether `save_without_data` and `Frame` work with this PyTorch."""
    return frame_of_tensor(torch.uint8, torch.Size([1])) is not None


def frame_of_tensor(dtype: torch.dtype, shape: torch.Size) -> Frame | None:
    """Returns the frame for one contiguous tensor that is not empty, if gpudio can make it."""
    if is_replaced(serialization._save):
        return None
    return _frame_of_tensor(dtype, shape, serialization.get_crc32_options())


@functools.lru_cache(maxsize=4096)
def _frame_of_tensor(dtype: torch.dtype, shape: torch.Size, _has_crcs: bool) -> Frame | None:
    size = shape.numel() * dtype.itemsize
    # The storage is never touched, so it takes address space but no memory.
    storage = torch.UntypedStorage(size, device="cpu")
    blank = torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)
    sink = Sink()
    try:
        save_without_data(blank, sink)
        return Frame(sink, [size])
    except (AttributeError, TypeError, UnknownFrameError):
        # A later PyTorch may have changed its private functions, or its archives.
        return None
