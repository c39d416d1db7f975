"""Saves safetensors models, as one file or as shards with an index."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import torch

from .._paths import StrPath, local_path
from ._atomic_file import MAX_OPEN_FILES, AtomicFile
from ._filesystem import Permissions, make_folder, remove_all, sync_folder
from ._format import build_header, build_index
from ._progress import progress_bar
from ._shard_folder import ShardFolder
from ._transaction import Transaction
from ._writer import Writer

_Tensors = Mapping[str, torch.Tensor]


def save_file(
    tensors: _Tensors,
    filename: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    sync: bool = True,
    progress: bool = False,
) -> None:
    """Saves tensors as one safetensors file, after the work on the current CUDA stream.

    The save is atomic: if it fails or is killed, the old file stays whole. Of saves that overlap,
    the one that ends last remains.

    Args:
        tensors: dense, contiguous tensors on any devices, which share no memory.
        filename: the file to create or replace.
        metadata: text to keep in the header.
        sync: whether to wait until the file would outlast a power cut.
        progress: whether to show a bar on a terminal.

    Raises:
        ValueError: the format cannot hold a tensor or its name, or `filename` is a URL.
        TypeError: `metadata` holds something other than strings.
        RuntimeError: two tensors share memory.
        OSError: the file could not be written.
    """
    check_tensors(tensors, metadata)
    if local_path(filename).endswith("/"):
        raise IsADirectoryError(f"{filename} names a folder: name a file, or use save_sharded")
    with progress_bar(progress, "write", Path(filename), _size(tensors)):
        write_files([(Path(filename), tensors)], metadata, sync, None)


def save_sharded(
    tensors: _Tensors,
    folder: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str = 5 * 10**9,
    name: str = "model",
    sync: bool = True,
    progress: bool = False,
) -> Path:
    """Saves tensors as shards with an index, in Hugging Face's layout.

    The save is atomic: the new index replaces the old one last, and only then are the old shards
    removed. Of saves that overlap, the one that began last remains.

    Args:
        tensors: dense, contiguous tensors on any devices, which share no memory.
        folder: where the files go. It is created if it is missing.
        metadata: text to keep in each shard's header.
        max_shard_size: the most data in a shard, in bytes or as in "5GB" or "512MiB". A larger
            tensor gets a shard to itself.
        name: the stem of the file names, as in `model.safetensors.index.json`.
        sync: whether to wait until the model would outlast a power cut.
        progress: whether to show a bar on a terminal.

    Returns:
        The path of the index.

    Raises:
        ValueError: `max_shard_size` or `name` is invalid. The errors of `save_file` apply too.
    """
    check_tensors(tensors, metadata)
    limit = _bytes_in(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    if not limit > 0:
        raise ValueError(
            f"max_shard_size is {max_shard_size!r}: it must be a positive byte count, or a size "
            "such as '5GB' or '1.5GiB'"
        )
    if not name or "/" in name:
        raise ValueError(f"name is {name!r}: it must be a file name without a folder")
    groups = _split(tensors, limit)
    layout = ShardFolder(Path(local_path(folder)), name, len(groups))
    make_folder(layout.folder, sync=sync)
    bar = progress_bar(progress, "write", layout.folder, _size(tensors))
    with bar, Transaction(layout) as transaction:
        old_files = [layout.folder / shard for shard in sorted(layout.shards())]
        permissions = Permissions.of_first([*old_files, layout.unsharded])
        shards = list(zip(layout.shard_paths(transaction.tag), groups, strict=True))
        for first in range(0, len(shards), MAX_OPEN_FILES):
            write_files(shards[first : first + MAX_OPEN_FILES], metadata, sync, permissions)
        weight_map = {key: path.name for path, group in shards for key in group}
        with AtomicFile(layout.index, permissions) as output:
            output.append(build_index(weight_map, _size(tensors), layout.unsharded))
            output.close(sync=sync)
            with transaction.committing():
                if not transaction.precedes(layout.shards()):
                    obsolete = layout.obsolete()
                    output.publish()
                    if sync:
                        sync_folder(layout.folder)
                    remove_all(obsolete)
    return layout.index


def _size(tensors: _Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _bytes_in(size: str) -> int:
    """Returns 0 for text that is no size. A GB is 10**9 bytes, as it is to Hugging Face."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(I?)B\s*", size.upper(), re.ASCII)
    if found is None:
        return 0
    number, prefix, is_binary = found.groups()
    return int(Fraction(number) * (1024 if is_binary else 1000) ** ("KMGT".index(prefix) + 1))


def _split(tensors: _Tensors, limit: int) -> list[dict[str, torch.Tensor]]:
    """Groups the tensors, in their order, into shards of at most `limit` bytes where possible."""
    groups: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def write_files(
    files: Sequence[tuple[Path, _Tensors]],
    metadata: Mapping[str, str] | None,
    sync: bool,
    permissions: Permissions | None,
) -> None:
    """Writes safetensors files of one folder in parallel, and renames each into place."""
    writer = Writer()
    with contextlib.ExitStack() as stack:
        outputs = []
        for path, tensors in files:
            header, order = build_header(tensors, metadata)
            output = stack.enter_context(AtomicFile(path, permissions))
            outputs.append(output)
            offset = len(header)
            output.resize(offset + _size(tensors))
            writer.write_bytes(output, 0, header)
            for name in order:
                writer.write_tensor(output, offset, tensors[name])
                offset += tensors[name].nbytes
        writer.flush()
        for output in outputs:
            output.close(sync=sync)
            output.publish()
    if sync:
        sync_folder(files[0][0].parent)


def check_tensors(tensors: _Tensors, metadata: Mapping[str, str] | None) -> None:
    """Refuses what safetensors refuses, with the same kinds of exception."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors, not a {type(tensors).__name__}")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata holds only strings, but has {key!r}: {value!r}")
    ranges = []
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"{name!r} cannot name a tensor: use another string")
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name!r} is sparse: save its .to_dense()")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, and has no data to save")
        if not tensor.is_contiguous():
            raise ValueError(f"{name!r} is not contiguous: save its .contiguous()")
        if tensor.nbytes and tensor.data_ptr():
            ranges.append((str(tensor.device), tensor.data_ptr(), tensor.nbytes, name))
    ranges.sort()
    for (device, start, size, name), later in zip(ranges, ranges[1:], strict=False):
        if later[0] == device and later[1] < start + size:
            raise RuntimeError(
                f"{name!r} and {later[3]!r} share memory, and would load as separate tensors: "
                "use save_model, leave one out, or save its .clone()"
            )
