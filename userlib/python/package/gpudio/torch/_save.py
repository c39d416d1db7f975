"""Saves safetensors models, as one file or as shards with an index."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .._file import StrPath
from ._draft import MAX_OPEN_DRAFTS, Draft, replace_file, unique_tag
from ._format import INDEX_SUFFIX, FormatError, build_header, read_index
from ._writer import Writer

_Tensors = Mapping[str, torch.Tensor]
_SUFFIX = ".safetensors"


def save_file(
    tensors: _Tensors,
    filename: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    sync: bool = True,
) -> None:
    """Saves tensors as one safetensors file, after the work on the current CUDA stream.

    The save is atomic: if it fails or is killed, the old file stays whole.

    Args:
        tensors: dense, contiguous tensors on any devices, which share no memory.
        filename: the file to create or replace.
        metadata: text to keep in the header.
        sync: whether to wait until the file would outlast a power cut.
    """
    _check(tensors, metadata)
    if os.fspath(filename).endswith("/"):
        raise IsADirectoryError(f"{filename} names a folder: name a file, or use save_sharded")
    _write_files([(Path(filename), tensors)], metadata, sync)


def save_sharded(
    tensors: _Tensors,
    folder: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int = 5 * 10**9,
    name: str = "model",
    sync: bool = True,
) -> Path:
    """Saves tensors as shards with an index, in Hugging Face's layout. Returns the index's path.

    The save is atomic: the new index replaces the old one last, and only then do the old
    shards go. A tensor of more than `max_shard_size` bytes gets a shard to itself.
    """
    _check(tensors, metadata)
    if isinstance(max_shard_size, str) or max_shard_size <= 0:
        raise ValueError(f"max_shard_size is {max_shard_size!r}: it must be a positive byte count")
    if not name or "/" in name:
        raise ValueError(f"name is {name!r}: it must be a file name without a folder")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    index_path = folder / f"{name}{_SUFFIX}{INDEX_SUFFIX}"
    # Other loaders prefer an unsharded file to an index, so it must go with the old shards.
    obsolete = {folder / f"{name}{_SUFFIX}", *_indexed_shards(index_path)}

    groups = _split(tensors, max_shard_size)
    paths = _shard_paths(folder, name, len(groups))
    while any(path.exists() for path in paths):  # The old model must stay whole meanwhile.
        paths = _shard_paths(folder, f"{name}-{unique_tag()}", len(groups))
    shards = list(zip(paths, groups, strict=True))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: path.name for path, group in shards for key in group},
    }
    try:
        for first in range(0, len(shards), MAX_OPEN_DRAFTS):
            _write_files(shards[first : first + MAX_OPEN_DRAFTS], metadata, sync)
        replace_file(index_path, json.dumps(index, indent=2).encode() + b"\n", sync=sync)
    except BaseException:
        for path in set(paths) - _indexed_shards(index_path):  # The new index may be in place.
            path.unlink(missing_ok=True)
        raise
    for old in obsolete - set(paths):
        old.unlink(missing_ok=True)
    return index_path


def _indexed_shards(index: Path) -> set[Path]:
    try:
        names = read_index(index).values()
    except (FileNotFoundError, FormatError):
        return set()
    return {index.parent / name for name in names if name.endswith(_SUFFIX)}


def _shard_paths(folder: Path, stem: str, count: int) -> list[Path]:
    return [folder / f"{stem}-{n:05}-of-{count:05}{_SUFFIX}" for n in range(1, count + 1)]


def _split(tensors: _Tensors, limit: int) -> list[dict[str, torch.Tensor]]:
    groups: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _write_files(
    files: Sequence[tuple[Path, _Tensors]], metadata: Mapping[str, str] | None, sync: bool
) -> None:
    writer = Writer()
    with contextlib.ExitStack() as stack:
        drafts = []
        for path, tensors in files:
            header, order = build_header(tensors, metadata)
            draft = stack.enter_context(Draft(path))
            drafts.append(draft)
            offset = len(header)
            draft.resize(offset + sum(tensor.nbytes for tensor in tensors.values()))
            writer.write_bytes(draft.file, 0, header)
            for name in order:
                writer.write_tensor(draft.file, offset, tensors[name])
                offset += tensors[name].nbytes
        writer.flush()
        for draft in drafts:
            draft.publish(sync=sync)


def _check(tensors: _Tensors, metadata: Mapping[str, str] | None) -> None:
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
                "leave one out, or save its .clone()"
            )
