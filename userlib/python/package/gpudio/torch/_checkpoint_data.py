"""Writes one rank's items of a checkpoint to its data files."""

import io
from collections.abc import Sequence

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ._atomic_file import MAX_OPEN_FILES, AtomicFile
from ._frame import frame_of_tensor
from ._memory import MIB
from ._planners import saves_in_place
from ._writer import Trailer, Writer

# The kernel serializes buffered writes to one file, so a rank spreads a large state over several.
_BYTES_PER_FILE = 128 * MIB
# A tensor of at least _MIN_ALIGNED_BYTES starts on a block boundary, as direct I/O needs.
_BLOCK = 4096
_MIN_ALIGNED_BYTES = 64 << 10


def split(items: list[dcp.WriteItem], min_files: int) -> list[list[dcp.WriteItem]]:
    """Spreads the items evenly over at least `min_files` files, and returns each file's items.

    As with PyTorch's writer, some files may stay empty, and within a file the items that are not
    tensors come first.
    """
    by_size = min(sum(map(_size, items)) // _BYTES_PER_FILE, MAX_OPEN_FILES, len(items))
    files: list[list[int]] = [[] for _ in range(max(by_size, min_files, 1))]
    sizes = [0] * len(files)
    for index in sorted(range(len(items)), key=lambda index: _size(items[index]), reverse=True):
        smallest = sizes.index(min(sizes))
        files[smallest].append(index)
        sizes[smallest] += _size(items[index])

    def bytes_first(index: int) -> tuple[bool, int]:
        return items[index].type != WriteItemType.BYTE_IO, index

    return [[items[index] for index in sorted(file, key=bytes_first)] for file in files]


def write_items(
    outputs: Sequence[AtomicFile], files: Sequence[list[dcp.WriteItem]], planner: dcp.SavePlanner
) -> list[WriteResult]:
    """Writes each list of items in `files` to its output. Returns where each item lies."""
    writer = Writer()
    borrowed = not saves_in_place(planner)
    results = []
    for output, items in zip(outputs, files, strict=True):
        end = 0
        for item in items:
            start, end = _write_item(
                writer, output, end, item, planner.resolve_data(item), borrowed
            )
            location = filesystem._StorageInfo(output.path.name, start, end - start)
            results.append(WriteResult(item.index, end - start, location))
        output.resize(end)
    writer.flush()
    return results


def _size(item: dcp.WriteItem) -> int:
    data = item.tensor_data
    return 0 if data is None else data.chunk.sizes.numel() * data.properties.dtype.itemsize


def _write_item(
    writer: Writer,
    output: AtomicFile,
    offset: int,
    item: dcp.WriteItem,
    data: object,
    borrowed: bool,
) -> tuple[int, int]:
    """Queues the write of one item, and returns the start and end of its range in the file.

    The range starts at `offset`, or after padding that aligns a large tensor. `borrowed` says that
    the planner may reuse the memory of `data` once this call has returned.
    """
    if item.type != WriteItemType.BYTE_IO and isinstance(data, torch.Tensor):
        tensor = data.detach()
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        has_range = plain and tensor.numel() and not tensor.is_quantized
        if has_range and (frame := frame_of_tensor(tensor.dtype, tensor.shape)):
            head = frame.head
            padding = -(offset + len(head)) % _BLOCK if tensor.nbytes >= _MIN_ALIGNED_BYTES else 0
            body = offset + padding + len(head)
            writer.write_bytes(output, offset, bytes(padding) + head)
            trailer = Trailer(frame.has_crcs, lambda crc: frame.gap(0, crc) + frame.end([crc]))
            writer.write_tensor(output, body, tensor, borrowed=borrowed, trailer=trailer)
            return offset + padding, offset + padding + frame.size
        data = io.BytesIO()
        torch.save(tensor.to("cpu", copy=True), data)
    if not isinstance(data, io.BytesIO):
        raise TypeError(f"the planner gave a {type(data).__name__} for {item.index.fqn!r}")
    content = data.getvalue()
    writer.write_bytes(output, offset, content)
    return offset, offset + len(content)
