"""Parses the `torch.save` archive in which a checkpoint keeps each tensor.

The archive is a zip file without compression, so the tensor's bytes lie in one range of it, which
the engine can move. This module finds that range, and `_frame` makes the bytes around it.
"""

import collections
import functools
import io
import os
import pickle
import struct
import sys
import zipfile
from typing import Any

import torch

from .._interruptions import reraise_interruption
from ._reader import span

# These fields of a zip entry's local header are its signature, and the lengths of its name and its
# extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# At most this many bytes of an archive's pickle are read. A plain tensor's pickle is far smaller.
_MAX_RECORD = 1 << 16
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "UntypedStorage": torch.uint8,
}


class FileRange(io.RawIOBase):
    """A read-only file object over one range of a file, so that `zipfile` sees one archive."""

    def __init__(self, fd: int, offset: int, length: int) -> None:
        self._fd, self._offset, self._length, self._position = fd, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, distance: int, whence: int = os.SEEK_SET) -> int:
        self._position = max((0, self._position, self._length)[whence] + distance, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        size = left if size < 0 else min(size, left)
        data = os.pread(self._fd, size, self._offset + self._position)
        self._position += len(data)
        return data


def locate(fd: int, offset: int, length: int) -> tuple[int, torch.Tensor] | None:
    """Finds the tensor in the archive that takes `length` bytes at `offset` of a file.

    Returns the file offset of the tensor's storage, and a meta tensor with its dtype, shape and
    strides. Returns None for anything but a plain tensor, which the caller leaves to `torch.load`.
    Raises `zipfile.BadZipFile` for a damaged archive.
    """
    file_range = FileRange(fd, offset, length)
    with zipfile.ZipFile(file_range) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def start_of(record: zipfile.ZipInfo) -> int:
        file_range.seek(record.header_offset)
        header = file_range.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        signature, name, extra = _LOCAL_HEADER.unpack(header)
        start: int = record.header_offset + _LOCAL_HEADER.size + name + extra
        if signature != b"PK\x03\x04" or start + record.file_size > length:
            raise zipfile.BadZipFile(f"the header of {record.filename} is damaged")
        return start

    def content(name: str) -> bytes:
        # ZipFile.read would check the CRC, which PyTorch may leave out and never checks.
        file_range.seek(start_of(records[name]))
        return file_range.read(min(records[name].file_size, _MAX_RECORD))

    if (
        not {"data.pkl", "data/0", "byteorder"} <= records.keys()
        or any(record.compress_type != zipfile.ZIP_STORED for record in records.values())
        or content("byteorder") != sys.byteorder.encode()
    ):
        return None
    layout = _layout(content("data.pkl"))
    if layout is None:
        return None
    storage = records["data/0"]
    if layout.storage_offset() * layout.itemsize + span(layout) > storage.file_size:
        raise zipfile.BadZipFile("the tensor is larger than its storage")
    return offset + start_of(storage), layout


class _LayoutUnpickler(pickle.Unpickler):
    """Unpickles a plain tensor as a meta tensor, and runs no code that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return functools.partial(_rebuild, name == "_rebuild_tensor_v3")
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in ("torch", "torch.storage"):
            dtype = _STORAGE_DTYPES.get(name) or vars(torch).get(name)
            if isinstance(dtype, torch.dtype):
                return dtype
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        _, dtype, key, *_ = storage
        if key != "0":
            raise pickle.UnpicklingError("more than one storage")
        return dtype


def _rebuild(has_dtype: bool, dtype: Any, offset: int, *arguments: Any) -> torch.Tensor:
    """Stands in for PyTorch's `_rebuild_tensor_v2`, or with `has_dtype` for `_v3`."""
    shape, strides, _requires_grad, _hooks, *rest = arguments
    if has_dtype:
        dtype = rest.pop(0)
    if any(rest):
        raise pickle.UnpicklingError("a conjugated or negated view")
    return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)


@functools.lru_cache(maxsize=4096)
def _layout(pickled: bytes) -> torch.Tensor | None:
    """Returns the meta tensor that a pickle describes, or None if it is no plain tensor."""
    try:
        layout = _LayoutUnpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        reraise_interruption(error)
        # The caller falls back on torch.load, which reads the item or says what is wrong with it.
        return None
    return layout if isinstance(layout, torch.Tensor) else None
