"""The frame of a `torch.save` archive: all of its bytes but those of the storages.

PyTorch writes the frame itself, under `skip_data`, and leaves the storages' CRCs at zero. Each CRC
stands twice in a zip file: in a descriptor right after the data, and in the directory at the end.
"""

import functools
import struct
from collections.abc import Sequence

import torch

from ._skip_data import skip_data
from ._supported import unhooked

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
    """A file object for `torch.save` under `skip_data`, which seeks over each storage's bytes.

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
        self.has_crcs = torch.serialization.get_crc32_options()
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


def frame_of_tensor(dtype: torch.dtype, shape: torch.Size) -> Frame:
    """Returns the frame for one contiguous tensor that is not empty."""
    return _frame_of_tensor(dtype, shape, torch.serialization.get_crc32_options())


@functools.lru_cache(maxsize=4096)
def _frame_of_tensor(dtype: torch.dtype, shape: torch.Size, _has_crcs: bool) -> Frame:
    size = shape.numel() * dtype.itemsize
    # The storage is never touched, so it takes address space but no memory.
    storage = torch.UntypedStorage(size, device="cpu")
    blank = torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)
    sink = Sink()
    with skip_data():
        unhooked(torch.serialization.save)(blank, sink)
    return Frame(sink, [size])
