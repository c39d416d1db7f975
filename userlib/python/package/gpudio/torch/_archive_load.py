"""Loads the archives of `torch.save`. Only their storages' bytes go through gpudio.

`torch.load` has no hook that is told both a storage's record and its device. So this module runs
PyTorch's own code for it, with three of that code's global names bound to the methods of a `Load`.
PyTorch's module stays as it is, and so do its unpickling and its rules for `weights_only`.
"""

import contextlib
import os
import pickletools
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import serialization

from .. import _native
from .._paths import StrPath, local_path
from .._versions import unknown_release
from ._archive import FileRange
from ._file_kinds import ARCHIVE, HEAD_BYTES, mistaken_for
from ._format import FormatError
from ._memory import storage_bytes
from ._progress import progress_bar
from ._reader import Reader
from ._rebinding import is_replaced, rebound
from ._supported import unhooked

# These are the classes and functions in a pickle that never look at the values of a tensor.
_INERT = re.compile(
    r"collections OrderedDict|torch(\.storage)? \w+Storage|torch (Size|device|b?float\w+|u?int\d+)"
    r"|torch\._utils _rebuild_(tensor_v2|tensor_v3|parameter)"
)
# A pickle with more bytes for each record is mostly other data, and takes too long to inspect.
_MAX_PICKLE_PER_RECORD = 1024

_Restore = Callable[[torch.UntypedStorage, str], torch.UntypedStorage]


def load_archive(
    filename: StrPath, map_location: Any = None, *, progress: bool = False, **options: Any
) -> Any:
    """Loads what `torch.load` would, in order with the current CUDA stream.

    Each storage is read straight to the device that `map_location` gives it. What gpudio cannot
    read, such as the format from before PyTorch 1.6, is read by PyTorch.

    Args:
        filename: a file from `torch.save` or `save_archive`.
        map_location: as for `torch.load`.
        progress: whether to show a bar on a terminal.
        options: the other arguments of `torch.load`, such as `weights_only`.

    Raises:
        FormatError: the file is of another known kind, such as safetensors.
        ValueError: `filename` is a URL.
        OSError: the file could not be read. The errors of `torch.load` apply too.
    """
    path = local_path(filename)
    load = Load(unhooked(serialization.load), takes_cpu=True)
    try:
        with progress_bar(progress, "read", Path(path), os.path.getsize(path)):
            return load.run(path, map_location, **options)
    except Exception as error:
        _explain(error, path)
        raise


def _explain(error: Exception, path: str) -> None:
    """Names the file in a failure of PyTorch's, or raises FormatError if it is of another kind.

    For such a file, PyTorch would advise turning `weights_only` off.
    """
    if os.fsdecode(path) not in str(error):
        error.add_note(f"while loading {path}")
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if fault := mistaken_for(ARCHIVE, file.read(HEAD_BYTES)):
                raise FormatError(f"{path} {fault}") from None


class Load:
    """One call of PyTorch's `load`. Afterwards it tells what gpudio has read, and what not."""

    def __init__(self, load: Callable[..., Any], *, takes_cpu: bool) -> None:
        self.served_bytes = 0
        self.reasons: set[str] = set()
        """Why PyTorch has read some storages, or all."""
        self._original, self._takes_cpu = load, takes_cpu
        self._unread: list[tuple[int, int, torch.UntypedStorage]] = []
        self._devices: dict[str, torch.device] = {}
        self._file: _native.File | None = None
        self._may_defer: bool | None = None

    def run(self, f: StrPath, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `torch.load`, and returns its result."""
        load = self._original
        if reason := unknown_release("torch") or is_replaced(load, serialization._load):
            self.reasons.add(reason)
            return load(f, *args, **kwargs)
        self._path = Path(os.fsdecode(f))
        load = rebound(load, _open_zipfile_reader=self._open, _load=self._load)
        try:
            return load(f, *args, **kwargs)
        finally:
            self._file, self._unread = None, []

    def _open(self, stream: IO[bytes]) -> Any:
        """Notes the file that PyTorch has opened. By now its path may name another."""
        self._fd = stream.fileno()
        return serialization._open_zipfile_reader(stream)

    def _load(self, archive: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
        if reason := self._prepare(archive, map_location):
            self.reasons.add(reason)
            return serialization._load(archive, map_location, *args, **kwargs)
        self._archive, self._mapping = archive, kwargs.pop("overall_storage", None)
        self._restore: _Restore = serialization._get_restore_location(map_location)
        load = rebound(serialization._load, _get_restore_location=lambda _: self._storage)
        try:
            result = load(_Archive(archive), map_location, *args, **kwargs)
            self._read()
            return result
        finally:
            self._archive = self._mapping = None

    def _prepare(self, archive: Any, map_location: Any) -> str | None:
        """Lists the archive's records, or returns why PyTorch must read them all."""
        if not isinstance(map_location, str | torch.device | dict | None):
            return "map_location is a function"
        if str(map_location) == "meta" or is_skipping_data():
            return "no data is wanted"
        is_little = (
            archive.get_record("byteorder") == b"little"
            if archive.has_record("byteorder")
            else serialization.get_default_load_endianness() != serialization.LoadEndianness.BIG
        )
        if not is_little or sys.byteorder != "little":
            return "the archive or the machine is big-endian"
        try:
            with zipfile.ZipFile(FileRange(self._fd, 0, os.fstat(self._fd).st_size)) as listing:
                self._records = {info.header_offset: info for info in listing.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return "the archive's directory is irregular"
        return None

    def _storage(self, record: "_Record", location: str) -> torch.UntypedStorage:
        """Returns a record's storage on its device. If the pickle allows, it is read later."""
        if location not in self._devices:
            # An empty storage shows where PyTorch would put this one, or raises PyTorch's error.
            empty = torch.UntypedStorage(0, device="cpu")
            self._devices[location] = self._restore(empty, location).device
        device = self._devices[location]
        if reason := self._obstacle(record, device):
            if record.size:
                self.reasons.add(reason)
            return self._restore(self._by_pytorch(record), location)
        storage = torch.empty(record.size, dtype=torch.uint8, device=device).untyped_storage()
        if device.type == "cpu":
            # A slice cannot grow, so a tensor that is too large for it fails as it does in PyTorch.
            storage = storage[: record.size]
        self._unread.append((self._archive.get_record_offset(record.name), record.size, storage))
        if self._may_defer is None:
            self._may_defer = _is_inert(self._archive.get_record("data.pkl"), len(self._records))
        if not self._may_defer:
            self._read()
        return storage

    def _read(self) -> None:
        """Fills the unread storages. No read overlaps the unpickling, which may resize them."""
        unread, self._unread = self._unread, []
        with Reader() as reader:
            for offset, size, storage in unread:
                self._file = self._file or _native.File(os.dup(self._fd), self._path)
                reader.read_bytes(self._file, self._path, offset, storage_bytes(storage)[:size])
                self.served_bytes += size

    def _obstacle(self, record: "_Record", device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and self._takes_cpu):
            return f"the tensors are on the device {device.type}"
        if device.type == "cpu" and self._mapping is not None:
            return "mmap=True maps CPU tensors"
        entry = self._records.get(self._archive.get_record_header_offset(record.name))
        if (
            entry is None
            or entry.compress_type != zipfile.ZIP_STORED
            or not 0 < record.size == entry.file_size == entry.compress_size
        ):
            return "a record is compressed or irregular"
        return None

    def _by_pytorch(self, record: "_Record") -> Any:
        if self._mapping is not None:
            start = self._archive.get_record_offset(record.name)
            return self._mapping[start : start + record.size]
        kind = torch.UntypedStorage
        return self._archive.get_storage_from_record(
            record.name, record.size, kind
        ).untyped_storage()


class _Record:
    """Stands in for a storage from its record until PyTorch says where it goes."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    def _typed_storage(self) -> Self:
        return self

    @property
    def _untyped_storage(self) -> Self:
        return self


class _Archive:
    """PyTorch's reader of an archive, but for the storages."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def get_storage_from_record(self, name: str, size: int, _kind: type) -> _Record:
        return _Record(name, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


def is_skipping_data() -> bool:
    """Whether this thread is under `skip_data`, or makes fake tensors."""
    is_fake = torch._guards.detect_fake_mode(None) is not None
    return is_fake or serialization._serialization_tls.skip_data


def _is_inert(pickled: bytes, records: int) -> bool:
    """Whether a pickle can be loaded before its storages have their values."""
    if len(pickled) > records * _MAX_PICKLE_PER_RECORD:
        return False
    try:
        return all(
            _INERT.fullmatch(str(argument))
            for opcode, argument, _ in pickletools.genops(pickled)
            if opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4")
        )
    except ValueError:
        return False
