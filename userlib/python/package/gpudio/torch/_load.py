"""Loads safetensors models: whole, some of their tensors, or slices of them."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from types import EllipsisType, NoneType

import torch

from .._file import open_native
from .._paths import StrPath, local_path
from ._format import FormatError, empty_like, read_header, read_index
from ._memory import META, is_addressable
from ._model_folder import find_model
from ._progress import progress_bar
from ._reader import Reader, Stored

# A load starts again if a save replaces the model's index meanwhile, up to this many attempts.
_MAX_ATTEMPTS = 5


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor, for the `slices` of `load_file`.

    The tensor is split as `torch.chunk` splits it, so the last parts may be shorter, or empty.

    Args:
        dim: the dimension to split.
        rank: which part to take, from 0.
        world_size: the number of parts.

    Raises:
        ValueError: `rank` is negative, or not less than `world_size`.
    """

    dim: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not in a world of size {self.world_size}")


_Axis = int | slice | EllipsisType
Part = Shard | _Axis | tuple[_Axis, ...] | None
Slices = Mapping[str, Part] | Callable[[str, torch.Size], Part]


def load_file(
    filename: StrPath,
    device: str | int | torch.device = "cpu",
    *,
    keys: Iterable[str] | Callable[[str], bool] | None = None,
    slices: Slices | None = None,
    variant: str | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors model onto `device`, in order with the current CUDA stream.

    Args:
        filename: a `.safetensors` file, the index of a sharded model, or a folder with either.
        device: where the tensors go. With "meta", only the headers are read.
        keys: the names to load, or a function that says whether to load a name. All by default.
        slices: the part of each tensor to load, by name or as a function of name and shape. A part
            is a `Shard`, an index such as `numpy.s_[:, 10:20]`, or None for the whole.
        variant: which of a folder's variants to load, such as "fp16". By default it is the plain
            model, or else the only variant.
        backend: accepted as safetensors accepts it, and ignored.
        progress: whether to show a bar on a terminal. To find the total, the headers are read
            first, so a function for `keys` or `slices` is called twice for each tensor.

    Returns:
        The tensors by name. Each one owns its memory.

    Raises:
        FormatError: a file is truncated, inconsistent or in another format.
        FileNotFoundError: the model, its variant or one of its shards is missing.
        KeyError: `keys` or `slices` names a tensor that the model lacks.
        IndexError: a part does not fit its tensor.
        ValueError: `filename` is a URL, or a folder with several models that could be meant.
        OSError: a read failed, or saves kept replacing the model during the load.
    """
    place, selection = as_device(device), Selection(keys, slices)
    layouts = load_into(filename, META, selection, variant=variant) if progress else {}
    total = sum(layout.nbytes for layout in layouts.values())
    with progress_bar(progress, "read", Path(filename), total):
        return load_into(filename, place, selection, variant=variant)


def as_device(device: str | int | torch.device | None) -> torch.device:
    """A number names a GPU, and None the CPU, as they do to safetensors."""
    return (
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    )


def load_into(
    filename: StrPath,
    device: torch.device,
    selection: "Selection",
    *,
    variant: str | None = None,
    targets: Mapping[str, torch.Tensor] | None = None,
) -> dict[str, torch.Tensor]:
    """As `load_file`, but fills those of `targets` that have the right name and shape."""
    given = Path(local_path(filename))
    if variant is not None and given.is_file():
        raise ValueError(f"variant chooses among a folder's files, but {given} is a file")
    for _ in range(_MAX_ATTEMPTS):
        path = find_model(given, variant) if given.is_dir() else given
        # A save that commits during the load removes the old shards, and a further save may reuse
        # their names. So the outcome counts only if the index has not changed.
        before = _identity(path)
        try:
            tensors = _load(path, device, selection, targets or {})
        except (FileNotFoundError, FormatError):
            if _identity(path) == before:
                raise
        else:
            if _identity(path) == before:
                return tensors
            del tensors
    raise OSError(f"{given} was saved again during each of {_MAX_ATTEMPTS} attempts to load it")


def _is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _identity(path: Path) -> tuple[int, bytes] | None:
    """Returns a value that changes when a save replaces the index at `path`.

    Returns None for a single file: it is opened only once, so a save cannot mix two versions.
    """
    if not _is_index(path):
        return None
    with open(path, "rb") as index:
        return os.fstat(index.fileno()).st_mtime_ns, hashlib.file_digest(index, "sha256").digest()


def _load(
    path: Path, device: torch.device, selection: "Selection", targets: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    is_whole = not selection.has_slices and is_addressable(torch.empty(0, device=device))
    with Reader() as reader:
        for shard, listed in _shards(path, selection).items():
            file = open_native(shard, os.O_RDONLY)
            header = read_header(file, shard)
            if listed is None:
                wanted = selection.choose(path, header)
            else:
                wanted = listed
                if missing := sorted(listed - header.keys()):
                    raise FormatError(f"{path} puts {missing[0]!r} in {shard}, which lacks it")
            for name, entry in header.items():
                if name not in wanted:
                    continue
                # A model may have many thousands of small tensors, so whole ones take a short way.
                if is_whole and name not in targets:
                    tensors[name] = empty_like(shard, name, entry, device)
                    reader.read_bytes(file, shard, entry[2], tensors[name])
                else:
                    layout = selection.slice_of(name, empty_like(shard, name, entry, META))
                    target = targets.get(name)
                    if target is None or target.shape != layout.shape:
                        target = torch.empty(layout.shape, dtype=layout.dtype, device=device)
                    tensors[name] = target
                    reader.read(Stored(file, shard, entry[2], layout), tensors[name])
    return tensors


class Selection:
    """Which tensors the caller wants, and which part of each."""

    def __init__(
        self, keys: Iterable[str] | Callable[[str], bool] | None, slices: Slices | None
    ) -> None:
        if isinstance(keys, str):
            raise TypeError(f"keys is one string: pass a list, as in keys=[{keys!r}]")
        self._keys = keys if keys is None or callable(keys) else set(keys)
        self._slices: Slices = {} if slices is None else slices
        self.has_slices = slices is not None

    def choose(self, path: Path, names: Iterable[str]) -> set[str]:
        """Returns the wanted names among a model's `names`. A missing one is a KeyError."""
        present = set(names)
        named = set() if callable(self._slices) else set(self._slices)
        if isinstance(self._keys, set):
            named |= self._keys
        if missing := sorted(named - present):
            raise KeyError(f"{path} has no tensor {', '.join(map(repr, missing[:5]))}")
        if callable(self._keys):
            return set(filter(self._keys, present))
        return present if self._keys is None else self._keys

    def slice_of(self, name: str, layout: torch.Tensor) -> torch.Tensor:
        """Returns the wanted part of a meta tensor as a view, whose strides locate its values."""
        slices = self._slices
        part = slices(name, layout.shape) if callable(slices) else slices.get(name)
        if part is None:
            return layout
        try:
            if isinstance(part, Shard):
                length = layout.size(part.dim)
                step = -(-length // part.world_size)
                start = min(part.rank * step, length)
                return layout.narrow(part.dim, start, min(step, length - start))
            if (view := view_of(layout, part)) is None:
                raise TypeError("use a Shard, or integers, slices and an ellipsis")
            return view
        except (IndexError, TypeError, ValueError) as error:
            shape = tuple(layout.shape)
            raise type(error)(f"cannot take {part} of {name!r} {shape}: {error}") from None


def view_of(layout: torch.Tensor, index: object) -> torch.Tensor | None:
    """Indexes a meta tensor, or returns None if the index holds a list, a tensor or a bool.

    Such an index would make a copy, whose strides do not locate the values in the file.
    """
    given = index if isinstance(index, tuple) else (index,)
    axes = [
        int(one) if isinstance(one, Integral) and not isinstance(one, bool) else one
        for one in given
    ]
    is_view = all(type(axis) in (int, slice, EllipsisType, NoneType) for axis in axes)
    return layout[tuple(axes)] if is_view else None


def _shards(path: Path, selection: Selection) -> Mapping[Path, set[str] | None]:
    """Returns the files to read, each with its wanted tensors, or None if there is no index."""
    if not _is_index(path):
        return {path: None}
    index = read_index(path)
    shards: dict[str, set[str]] = {}
    for name in selection.choose(path, index):
        shards.setdefault(index[name], set()).add(name)
    if missing := sorted(shard for shard in shards if not (path.parent / shard).exists()):
        raise FileNotFoundError(
            errno.ENOENT,
            f"the model lacks {len(missing)} of the shards that {path.name} names, so repeat "
            "its download or copy. The first is",
            os.fspath(path.parent / missing[0]),
        )
    return {path.parent / shard: shards[shard] for shard in sorted(shards)}
