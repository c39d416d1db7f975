"""Finds the place in a file of a CPU tensor that is mapped from it, and has not been changed.

safetensors and `torch.load(mmap=True)` map whole files, privately. A tensor in such a mapping has
exactly its file's bytes as long as the program has written to none of its pages.
"""

import ctypes
import mmap
import os
import stat
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import _native
from .._file import open_native
from .._interruptions import reraise_interruption
from ._pagemap import Region, is_uncopied, region_at
from ._reader import Stored, span

_MAX_OPEN_FILES = 64
_OVERLAYFS_MAGIC = 0x794C7630
# A process has this flag from its fork until its exec.
_PF_FORKNOEXEC = 0x40
_NOT_MAPPED = "a tensor is not mapped from a file, or has been changed"
_REPLACED = "a mapped file has been removed or replaced"


class NotMappedError(Exception):
    """It is not certain that a file has a tensor's values. The text says why."""


class _Mapping(NamedTuple):
    region: Region
    file: _native.File | str
    """The open file, or the reason why it must not be read."""

    def is_current(self) -> bool:
        """Whether the addresses still hold this file. The program may have mapped another there."""
        return self.region.is_listed() and (
            isinstance(self.file, str)
            or os.path.samestat(os.stat(self.region.path), os.fstat(self.file.fileno()))
        )


class Mappings:
    """Locates mapped tensors for one load. Until it is dropped, it holds their files open."""

    def __init__(self) -> None:
        self._known = deque[_Mapping](maxlen=_MAX_OPEN_FILES)

    def locate(self, tensor: torch.Tensor) -> Stored:
        """Returns where a file has the tensor's values, or raises `NotMappedError`."""
        if not may_be_mapped(tensor):
            raise NotMappedError(_NOT_MAPPED)
        shape, strides = tensor.shape, tensor.stride()
        layout = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        start, size = tensor.data_ptr(), span(layout)
        try:
            mapping = self._mapping_at(start) if is_uncopied(start, size) else None
        except OSError as error:
            reraise_interruption(error)
            raise NotMappedError(f"the mappings cannot be examined: {error}") from None
        if mapping is None or start + size > mapping.region.addresses.stop:
            raise NotMappedError(_NOT_MAPPED)
        region, file = mapping
        if isinstance(file, str):
            raise NotMappedError(file)
        return Stored(file, Path(region.path), start - region.addresses.start, layout)

    def _mapping_at(self, address: int) -> _Mapping | None:
        for known in self._known:
            if address in known.region.addresses:
                if known.is_current():
                    return known
                self._known.remove(known)
                break
        if (region := region_at(address)) is None or not region.path.startswith("/"):
            return None
        try:
            self._known.appendleft(_Mapping(region, _open(region)))
        except (NotMappedError, PermissionError, _native.Error) as refusal:
            self._known.appendleft(_Mapping(region, str(refusal)))
        return self._known[0]


def may_be_mapped(value: Any) -> bool:
    """A quick first test. PyTorch cannot resize mapped memory, nor much else that it has loaded."""
    return (
        is_only_bytes(value)
        and value.is_cpu
        and value.numel() > 0
        and not value.untyped_storage().resizable()
    )


def is_only_bytes(value: Any) -> bool:
    """Whether a value is a tensor of which its dtype, its strides and its storage say all."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not any(getattr(value, "names", ()))
        and torch._C._has_storage(value)
    )


def _open(region: Region) -> _native.File:
    """Opens the file of a mapping, or raises `NotMappedError`."""
    if not region.is_private:
        raise NotMappedError("a tensor is in shared memory")
    try:
        status = os.stat(region.path)
    except FileNotFoundError:
        raise NotMappedError(_REPLACED) from None
    # Even to open a device may have effects. `is_current` cannot tell one part from another.
    if not stat.S_ISREG(status.st_mode) or region.offset or status.st_size > len(region.addresses):
        raise NotMappedError("a mapping is not that of a whole file")
    if status.st_size == 0:
        raise NotMappedError(_REPLACED)
    file = open_native(region.path, os.O_RDONLY)
    # A mapping of our own shows how the kernel lists this file. Once written to, it also shows
    # whether the pagemap is true, which in a sandbox it need not be.
    with mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as probe:
        with memoryview(probe) as view:
            address = _native.host_address(view)
        probe[0] = 0
        if is_uncopied(address, 1):
            raise NotMappedError("the kernel does not show which pages have been changed")
        own = region_at(address)
    if own is None or own.inode != region.inode:
        raise NotMappedError(_REPLACED)
    # At the first write an overlay copies a file to its upper layer, under the same inode number.
    # An older mapping keeps the older bytes.
    if _is_on_overlay(file.fileno()) and os.fstat(file.fileno()).st_ctime >= _program_start():
        raise NotMappedError("a mapped file on an overlay is newer than the program")
    return file


def _is_on_overlay(fd: int) -> bool:
    # The file system's type is the first field of a `struct statfs`.
    facts = (ctypes.c_long * 32)()
    return ctypes.CDLL(None).fstatfs(fd, facts) != 0 or facts[0] == _OVERLAYFS_MAGIC


def _program_start() -> float:
    """Returns a time before any of this process's mappings, those from before a fork included."""
    process = b"self"
    while True:
        fields = Path(f"/proc/{process.decode()}/stat").read_bytes().rpartition(b")")[2].split()
        process, flags, ticks = fields[1], int(fields[6]), int(fields[19])
        if not flags & _PF_FORKNOEXEC:
            boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
            return boot + ticks / os.sysconf("SC_CLK_TCK")
