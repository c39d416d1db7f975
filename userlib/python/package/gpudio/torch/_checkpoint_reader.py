"""The storage reader of `torch.distributed.checkpoint`."""

import bisect
import dataclasses
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from .. import _native
from .._file import open_native
from .._paths import StrPath, local_path
from . import _archive
from ._format import FormatError
from ._memory import MIB
from ._planners import loads_in_place, resolves_in_batches
from ._reader import Reader, Stored, span

_URL_ADVICE = "pass the URL as checkpoint_id with no storage_reader, so that PyTorch uses fsspec"
# A planner may allocate a temporary for each tensor, which lives until `commit_tensor`. They are
# committed once they reach this size, which bounds the extra memory.
_MAX_UNCOMMITTED = 128 * MIB


class FileSystemReader(dcp.FileSystemReader):
    """Reads a checkpoint straight into the state's tensors, on a GPU or in host memory.

    Each rank reads only the part of a stored tensor that it needs. Items that are not plain tensors
    go through PyTorch's own reader.

    Args:
        path: the checkpoint's folder. The other arguments are those of PyTorch's class.

    Raises:
        ValueError: `path` is a URL.
    """

    def __init__(self, path: StrPath, *args: Any, **kwargs: Any) -> None:
        super().__init__(local_path(path, _URL_ADVICE), *args, **kwargs)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        """Points the reader at the folder `checkpoint_id`, if given. A URL is a ValueError."""
        super().reset(checkpoint_id and local_path(checkpoint_id, _URL_ADVICE))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        """Reads this rank's items, after the work on the current CUDA stream.

        The planner is asked for them file by file, as PyTorch's reader asks. The future that this
        returns is already done.

        Raises:
            FormatError: a data file is truncated, or an item in it is damaged.
            ValueError: a destination's shape differs from that of the stored values.
        """
        in_place = loads_in_place(planner)
        limit = _MAX_UNCOMMITTED if resolves_in_batches(planner) else 0
        others = []
        with Reader() as reader:
            batch = _Batch(reader, planner)
            for item, source in self._sources(plan):
                if source is not None:
                    batch.read(item, source)
                    if not in_place and batch.size >= limit:
                        batch.commit()
                elif in_place:
                    others.append(item)
                else:
                    batch.commit()
                    super().read_data(dataclasses.replace(plan, items=[item]), planner).wait()
            batch.commit()
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _sources(self, plan: dcp.LoadPlan) -> Iterator[tuple[dcp.ReadItem, Stored | None]]:
        """Yields each item with the location of its values, or None if it is no plain tensor."""
        files: dict[str, list[tuple[Any, dcp.ReadItem]]] = {}
        for item in plan.items:
            location = self.storage_data[item.storage_index]
            files.setdefault(location.relative_path, []).append((location, item))
        for name, items in files.items():
            path = Path(self.path, name)
            file = open_native(path, os.O_RDONLY)
            size = os.fstat(file.fileno()).st_size
            for location, item in items:
                if location.offset + location.length > size:
                    raise FormatError(
                        f"{path} is truncated: it has {size} bytes, but "
                        f"{item.storage_index.fqn!r} ends at {location.offset + location.length}"
                    )
                yield item, _find(file, path, location, item)


class _Batch:
    """The tensors that the planner has resolved, and that await its `commit_tensor`."""

    def __init__(self, reader: Reader, planner: dcp.LoadPlanner) -> None:
        self._reader, self._planner = reader, planner
        self._tensors: list[tuple[dcp.ReadItem, torch.Tensor]] = []
        self._extents: list[tuple[int, int, str]] = []
        """The sorted, disjoint address ranges being filled, each with its entry's name."""
        self.size = 0

    def read(self, item: dcp.ReadItem, source: Stored) -> None:
        target = self._planner.resolve_tensor(item).detach()
        if target.shape != source.layout.shape:
            raise ValueError(
                f"{item.storage_index.fqn!r} is stored as {tuple(source.layout.shape)}, "
                f"but its destination is {tuple(target.shape)}"
            )
        if type(target) is torch.Tensor and target.layout == torch.strided and target.numel():
            self._track_range(
                target.data_ptr(), target.data_ptr() + span(target), item.dest_index.fqn
            )
        # No PyTorch operator makes this change, so autograd must be told about it.
        torch.autograd.graph.increment_version(target)
        self._reader.read(source, target)
        self._tensors.append((item, target))
        self.size += target.nbytes

    def commit(self) -> None:
        self._reader.flush()
        for item, tensor in self._tensors:
            self._planner.commit_tensor(item, tensor)
        self._tensors, self._extents, self.size = [], [], 0

    def _track_range(self, start: int, end: int, entry: str) -> None:
        """Records that the state dict's `entry` is being read to the addresses `start` to `end`.

        Tied entries share memory, and reads in flight have no order. So this first waits for the
        reads of any other entry that overlaps, and the last entry wins, as with PyTorch's reader.
        """
        first = bisect.bisect_right(self._extents, start, key=lambda extent: extent[1])
        last = bisect.bisect_left(self._extents, end, key=lambda extent: extent[0])
        overlapping = self._extents[first:last]
        if any(other != entry for _, _, other in overlapping):
            self._reader.flush()
            self._extents = [(start, end, entry)]
        else:
            if overlapping:
                start, end = min(start, overlapping[0][0]), max(end, overlapping[-1][1])
            self._extents[first:last] = [(start, end, entry)]


def _find(file: _native.File, path: Path, location: Any, item: dcp.ReadItem) -> Stored | None:
    """Returns where the values that `item` asks for lie, or None if it is no plain tensor."""
    if item.type == LoadItemType.BYTE_IO or location.transform_descriptors:
        return None
    try:
        found = _archive.locate(file.fileno(), location.offset, location.length)
        if found is None:
            return None
        offset, layout = found
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            layout = layout.narrow(dim, start, length)
    except (zipfile.BadZipFile, IndexError, RuntimeError, ValueError) as error:
        raise FormatError(f"{path}: {item.storage_index.fqn!r} is damaged: {error}") from None
    return Stored(file, path, offset, layout)
