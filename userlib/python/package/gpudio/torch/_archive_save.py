"""Saves any object in the format of `torch.save`. Only its storages' bytes go through gpudio."""

import contextlib
import io
import pickle
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from .._paths import StrPath, local_path
from ._atomic_file import AtomicFile
from ._filesystem import sync_folder
from ._frame import Frame, Sink, can_make_frames, save_without_data
from ._memory import storage_bytes
from ._output import InPlaceFile, Output
from ._progress import progress_bar
from ._supported import unhooked
from ._writer import Trailer, Writer

_Identify = Callable[[object], Any]
_Job = Callable[[IO[bytes], _Identify], None]


def save_archive(
    obj: object,
    filename: StrPath,
    *,
    pickle_protocol: int = 2,
    sync: bool = True,
    progress: bool = False,
) -> None:
    """Saves an object as `torch.save` does, after the work on the current CUDA stream.

    The save is atomic: if it fails or is killed, the old file stays whole.

    Args:
        obj: anything that `torch.save` takes, with tensors on any devices.
        filename: the file to create or replace.
        pickle_protocol: as for `torch.save`.
        sync: whether to wait until the file would outlast a power cut.
        progress: whether to show a bar on a terminal.

    Raises:
        ValueError: `filename` is a URL.
        OSError: the file could not be written.
    """
    path = Path(local_path(filename))
    with AtomicFile(path) as output:
        if can_make_frames():
            pickled = Pickled(obj, pickle_protocol)
            frame = pickled.frame()
            with progress_bar(progress, "write", path, frame.size):
                _write(output, frame, pickled)
        else:
            with open(output.file.fileno(), "wb", closefd=False) as file:
                unhooked(torch.serialization.save)(obj, file, pickle, pickle_protocol)
        output.close(sync=sync)
        output.publish()
    if sync:
        sync_folder(path.parent)


def save_in_place(pickled: "Pickled", path: str) -> None:
    """Writes into the file at `path` itself, as `torch.save` does, and does not sync it."""
    frame = pickled.frame()
    with contextlib.closing(InPlaceFile(Path(path))) as output:
        _write(output, frame, pickled)


class Pickled:
    """An object that PyTorch's `save` has pickled, with the storages that it refers to.

    Pickling runs the object's own code, so it happens once, whoever then writes the file.
    """

    def __init__(self, obj: object, protocol: int) -> None:
        self._protocol = protocol
        self._data = io.BytesIO()
        self._references: list[object] = []
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._sink = Sink()
        save_without_data(partial(self._record, obj), self._sink, _DELEGATING_MODULE, protocol)

    @property
    def storages(self) -> list[torch.UntypedStorage]:
        """The storages that are not empty, in the archive's order."""
        return [storage for storage in self._storages.values() if storage.nbytes()]

    def frame(self) -> Frame:
        """Returns the rest of the archive. Call it once."""
        return Frame(self._sink, [storage.nbytes() for storage in self.storages])

    def save_by_pytorch(self, save: Callable[..., None], path: StrPath) -> None:
        """Has PyTorch's `save` write the whole archive."""
        save(self._replay, path, _DELEGATING_MODULE, self._protocol)

    def _record(self, obj: object, file: IO[bytes], identify: _Identify) -> None:
        pickler = _Recorder(self._data, self._protocol, identify)
        pickler.dump(obj)
        for key, reference in pickler.found:
            self._references.append(reference)
            self._storages[key] = getattr(reference, "_untyped_storage", reference)
        file.write(self._data.getbuffer())

    def _replay(self, file: IO[bytes], identify: _Identify) -> None:
        for reference in self._references:
            identify(reference)
        file.write(self._data.getbuffer())


class _Recorder(pickle.Pickler):
    """A pickler that lets PyTorch name each storage, and notes the storages with their keys."""

    def __init__(self, file: IO[bytes], protocol: int, identify: _Identify) -> None:
        super().__init__(file, protocol)
        self._identify = identify
        self.found: list[tuple[str, Any]] = []

    def persistent_id(self, obj: object) -> Any:
        identity = self._identify(obj)
        if identity is not None:
            self.found.append((identity[2], obj))
        return identity


class _Delegate:
    """Stands in for Python's pickler in `torch.save`, and runs the "object" as a job instead.

    PyTorch derives a class from it, whose `persistent_id` enters each storage in the archive.
    """

    persistent_id: _Identify

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self._file = file

    def dump(self, job: _Job) -> None:
        job(self._file, self.persistent_id)


_DELEGATING_MODULE: Any = types.SimpleNamespace(__name__=__name__, Pickler=_Delegate)


def _write(output: Output, frame: Frame, pickled: Pickled) -> None:
    """Writes a whole archive. Its directory goes last, so a file that is not whole never loads."""
    storages, writer, offset = pickled.storages, Writer(), len(frame.head)
    crcs = [0] * len(storages)

    def gap(number: int, crc: int) -> bytes:
        crcs[number] = crc
        return frame.gap(number, crc)

    output.resize(frame.size)
    writer.write_bytes(output, 0, frame.head)
    for number, storage in enumerate(storages):
        trailer = Trailer(frame.has_crcs, partial(gap, number))
        writer.write_tensor(output, offset, storage_bytes(storage), trailer=trailer)
        offset += storage.nbytes() + frame.gap_size(number)
    writer.flush()
    writer.write_bytes(output, offset, frame.end(crcs))
    writer.flush()
