"""A storage writer and reader for `torch.distributed.checkpoint`.

They take the arguments of PyTorch's classes of the same names, and use the same format.
"""

import contextlib
import dataclasses
import io
import itertools
import operator
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .. import _native
from .._file import open_native
from . import _archive
from ._draft import MAX_OPEN_DRAFTS, Draft, replace_file, unique_tag
from ._format import FormatError
from ._memory import MIB
from ._reader import Reader, Stored
from ._writer import Writer

__all__ = ["FileSystemReader", "FileSystemWriter"]

# Buffered writes to one file take turns, so a rank spreads a large state over several.
_BYTES_PER_FILE = 128 * MIB
# Large tensors start on a block boundary, as direct I/O needs.
_BLOCK = 4096
_ALIGNED_FROM = 64 << 10
_MAX_UNCOMMITTED = 128 * MIB


class FileSystemWriter(dcp.FileSystemWriter):
    """Writes each tensor from where it lies, on a GPU or not.

    A save over an older checkpoint is atomic: it writes files of new names, replaces
    `.metadata` in one step, and only then removes the old files.
    """

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's items."""
        prefix = f"{plan.storage_data.prefix}{unique_tag()}_"
        if self.transforms.extensions or self.serialization_format.value != "torch_save":
            renamed = dataclasses.replace(plan, storage_data=filesystem._StoragePrefix(prefix))
            return super().write_data(renamed, planner)
        files = [
            (Path(self.path, f"{prefix}{number}{filesystem.DEFAULT_SUFFIX}"), items)
            for number, items in enumerate(self._split(plan.items))
        ]
        results = []
        try:
            for first in range(0, len(files), MAX_OPEN_DRAFTS):
                results += self._write_files(files[first : first + MAX_OPEN_DRAFTS], planner)
        except BaseException:
            for path, _ in files:
                path.unlink(missing_ok=True)
            raise
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Commits the checkpoint, then removes the files of the one that it replaces."""
        places = {result.index: result.storage_data for rank in results for result in rank}
        metadata.version = filesystem.CURRENT_DCP_VERSION
        metadata.storage_data = places
        metadata.storage_meta = self.storage_meta()
        rank = None if self.use_collectives else self.rank
        path = Path(self._get_metadata_path(rank))
        replace_file(path, pickle.dumps(metadata), sync=self.sync_files)
        current = {place.relative_path for place in places.values()}
        ranks = "[0-9]*" if rank is None else rank
        for file in Path(self.path).glob(f"__{ranks}_*{filesystem.DEFAULT_SUFFIX}"):
            if file.name not in current:
                file.unlink(missing_ok=True)

    def _split(self, items: list[dcp.WriteItem]) -> list[list[dcp.WriteItem]]:
        if not self.single_file_per_rank:
            return [[item] for item in items]
        by_size = min(sum(map(_size, items)) // _BYTES_PER_FILE, MAX_OPEN_DRAFTS)
        files: list[list[dcp.WriteItem]] = [[] for _ in range(max(by_size, self.thread_count, 1))]
        sizes = [0] * len(files)
        for item in sorted(items, key=_size, reverse=True):
            smallest = sizes.index(min(sizes))
            files[smallest].append(item)
            sizes[smallest] += _size(item)
        return [file for file in files if file]

    def _write_files(
        self, files: list[tuple[Path, list[dcp.WriteItem]]], planner: dcp.SavePlanner
    ) -> list[WriteResult]:
        writer = Writer()
        results = []
        with contextlib.ExitStack() as stack:
            drafts = [stack.enter_context(Draft(path)) for path, _ in files]
            for draft, (_, items) in zip(drafts, files, strict=True):
                end = 0
                for item in items:
                    start, end = _write_item(writer, draft.file, end, item, planner)
                    place = filesystem._StorageInfo(draft.path.name, start, end - start)
                    results.append(WriteResult(item.index, end - start, place))
                draft.resize(end)
            writer.flush()
            for draft in drafts:
                draft.publish(sync=self.sync_files)
        return results


def _size(item: dcp.WriteItem) -> int:
    data = item.tensor_data
    return 0 if data is None else data.chunk.sizes.numel() * data.properties.dtype.itemsize


def _write_item(
    writer: Writer, file: _native.File, offset: int, item: dcp.WriteItem, planner: dcp.SavePlanner
) -> tuple[int, int]:
    """Queues an item at `offset` or a little later, and returns the range that it takes."""
    data = planner.resolve_data(item)
    if item.type != WriteItemType.BYTE_IO and isinstance(data, torch.Tensor):
        tensor = data.detach()
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if plain and tensor.numel() and not tensor.is_quantized:
            head, tail = _archive.envelope(tensor.dtype, tensor.shape)
            padding = -(offset + len(head)) % _BLOCK if tensor.nbytes >= _ALIGNED_FROM else 0
            body = offset + padding + len(head)
            writer.write_bytes(file, offset, bytes(padding) + head)
            # Another planner may convert each tensor as it hands it over.
            is_copy = type(planner) is not dcp.DefaultSavePlanner
            writer.write_tensor(file, body, tensor, is_copy=is_copy)
            writer.write_bytes(file, body + tensor.nbytes, tail)
            return offset + padding, body + tensor.nbytes + len(tail)
        data = io.BytesIO()
        torch.save(tensor.to("cpu", copy=True), data)
    if not isinstance(data, io.BytesIO):
        raise TypeError(f"the planner gave a {type(data).__name__} for {item.index.fqn!r}")
    content = data.getvalue()
    writer.write_bytes(file, offset, content)
    return offset, offset + len(content)


class FileSystemReader(dcp.FileSystemReader):
    """Reads into each tensor where it lies, and only the part that this rank needs."""

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        """Reads this rank's items, in order with the current CUDA stream."""
        others = []
        uncommitted: list[tuple[dcp.ReadItem, torch.Tensor]] = []
        size = 0
        # Another planner may hand over temporaries, which it copies when they are committed.
        in_place = type(planner) is dcp.DefaultLoadPlanner
        with Reader() as reader:
            for item, source in self._sources(plan):
                if source is None:
                    others.append(item)
                    continue
                target = planner.resolve_tensor(item).detach()
                if target.shape != source.layout.shape:
                    raise ValueError(
                        f"{item.storage_index.fqn!r} is stored as {tuple(source.layout.shape)}, "
                        f"but its destination is {tuple(target.shape)}"
                    )
                reader.read(source, target)
                uncommitted.append((item, target))
                size += target.nbytes
                if size >= _MAX_UNCOMMITTED and not in_place:
                    _commit(reader, planner, uncommitted)
                    size = 0
            _commit(reader, planner, uncommitted)
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _sources(self, plan: dcp.LoadPlan) -> Iterator[tuple[dcp.ReadItem, Stored | None]]:
        """Each item with the values that it asks for, or None if it is no plain tensor."""
        places = [(self.storage_data[item.storage_index], item) for item in plan.items]
        rows = [(place.relative_path, place.offset, place, item) for place, item in places]
        rows.sort(key=operator.itemgetter(0, 1))
        for name, group in itertools.groupby(rows, operator.itemgetter(0)):
            path = Path(self.path, name)
            file = open_native(path, os.O_RDONLY)
            size = os.fstat(file.fileno()).st_size
            for _, _, place, item in group:
                if place.offset + place.length > size:
                    raise FormatError(
                        f"{path} is truncated: it has {size} bytes, but "
                        f"{item.storage_index.fqn!r} ends at {place.offset + place.length}"
                    )
                yield item, _find(file, path, place, item)


def _find(file: _native.File, path: Path, place: Any, item: dcp.ReadItem) -> Stored | None:
    if item.type == LoadItemType.BYTE_IO or place.transform_descriptors:
        return None
    try:
        found = _archive.locate(file.fileno(), place.offset, place.length)
        if found is None:
            return None
        offset, layout = found
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            layout = layout.narrow(dim, start, length)
    except (zipfile.BadZipFile, IndexError, RuntimeError, ValueError) as error:
        raise FormatError(f"{path}: {item.storage_index.fqn!r} is damaged: {error}") from None
    return Stored(file, path, offset, layout)


def _commit(
    reader: Reader, planner: dcp.LoadPlanner, tensors: list[tuple[dcp.ReadItem, torch.Tensor]]
) -> None:
    reader.flush()
    for item, tensor in tensors:
        planner.commit_tensor(item, tensor)
    tensors.clear()


def _done(results: list[WriteResult]) -> Future[list[WriteResult]]:
    future: Future[list[WriteResult]] = Future()
    future.set_result(results)
    return future
