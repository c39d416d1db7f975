"""Finds the place in a file of a CPU tensor that is mapped from it, and has not been changed.

safetensors and `torch.load(mmap=True)` map their files privately. The kernel copies such a page at
the first write to it, by whatever means, and `/proc/self/pagemap` tells a copy from the file's own
page. So a tensor without a copied page has exactly the file's bytes.
"""

import contextlib
import mmap
import os
import stat
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import _native
from .._file import open_native
from ._reader import Stored, span

# A page has 64 little-endian bits in the pagemap, and these are in their last byte.
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_UNCOPIED = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))
_PAGES_PER_READ = 1 << 16
_MAX_OPEN_FILES = 64

NOT_MAPPED = "a tensor is not as it lies in a mapped file"


class _Region(NamedTuple):
    """A line of `/proc/self/maps`."""

    addresses: range
    is_private: bool
    offset: int
    inode: tuple[bytes, bytes]
    """The device and the number, as that list gives them. `stat` may give others on an overlay."""
    path: Path


class Mappings:
    """Locates mapped tensors for one load. Until it is dropped, it holds their files open."""

    def __init__(self) -> None:
        # Each region comes with a storage in it, so that no other file can take its addresses.
        self._known = deque[tuple[_Region, _native.File | None, object]](maxlen=_MAX_OPEN_FILES)

    def locate(self, tensor: torch.Tensor) -> Stored | None:
        """Returns where a file has the tensor's values, or None if that is not certain."""
        if not may_be_mapped(tensor):
            return None
        layout = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
        start, size = tensor.data_ptr(), span(layout)
        with contextlib.suppress(OSError, LookupError, _native.Error):
            if _is_uncopied(start, size):
                region, file = self._region_of(tensor)
                if file is not None and start + size <= region.addresses.stop:
                    offset = region.offset + start - region.addresses.start
                    return Stored(file, region.path, offset, layout)
        return None

    def _region_of(self, tensor: torch.Tensor) -> tuple[_Region, _native.File | None]:
        address = tensor.data_ptr()
        for region, file, _ in self._known:
            if address in region.addresses:
                return region, file
        region, file = _region_at(address), None
        with contextlib.suppress(OSError, ValueError):
            file = _open(region)
        self._known.appendleft((region, file, tensor.untyped_storage()))
        return region, file


def may_be_mapped(value: Any) -> bool:
    """Whether a value is a plain CPU tensor, not empty, in memory that PyTorch cannot resize."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and value.numel() > 0
        and torch._C._has_storage(value)
        and not value.untyped_storage().resizable()
    )


def _region_at(address: int) -> _Region:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, end = line[: line.index(b" ")].split(b"-")
            if address in (addresses := range(int(start, 16), int(end, 16))):
                _, access, offset, device, inode, *name = line.rstrip(b"\n").split(maxsplit=5)
                path = Path(os.fsdecode(b"".join(name)))
                return _Region(addresses, b"p" in access, int(offset, 16), (device, inode), path)
    raise LookupError(f"nothing is mapped at {address:#x}")


def _open(region: _Region) -> _native.File | None:
    """Opens the file of a private mapping, unless its path has come to name another."""
    if not region.is_private or not region.path.is_absolute():
        return None
    # Even to open a device may have effects.
    if not stat.S_ISREG(region.path.stat().st_mode):
        return None
    file = open_native(region.path, os.O_RDONLY)
    with mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as probe:
        with memoryview(probe) as view:
            address = _native.host_address(view)
        probe[0] = 0
        # A sandbox may offer a pagemap that shows no page.
        is_trusted = not _is_uncopied(address, 1) and _region_at(address).inode == region.inode
    return file if is_trusted else None


def _is_uncopied(address: int, size: int) -> bool:
    """Whether each page of a range is a file's own, or has never been touched."""
    first, end = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for page in range(first, end, _PAGES_PER_READ):
            count = min(end - page, _PAGES_PER_READ)
            entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, page * _ENTRY_BYTES)
            tops = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
            if len(tops) != count or tops.translate(None, delete=_UNCOPIED):
                return False
    return True
