"""Finds the model in a folder, by the names that Hugging Face's libraries give their files."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ._format import FormatError, read_index, replaces

# The stem must not start with "._": macOS keeps metadata in such files on foreign file systems.
_STEM = r"(?!\._)(?P<stem>.+?)"
_VARIANT = r"(?:\.(?P<variant>[a-z]\w*))?"
_NUMBER = r"-(?P<number>\d{5,})-of-(?P<count>\d{5,})"
# This is the tag that gpudio puts in shard names when the usual names are taken.
_TAG = r"(?:-[0-9a-f]{12}|-[0-9a-f]{20})?"
# Libraries disagree on where the variant goes in a name, so a kind of file has a pattern for each
# place. The first pattern that matches counts.
_PATTERNS = [
    (kind, re.compile(f"{_STEM}{pattern}", re.IGNORECASE))
    for kind, pattern in [
        ("index", rf"{_VARIANT}\.safetensors\.index\.json"),
        ("index", rf"\.safetensors\.index{_VARIANT}\.json"),
        ("index", rf"\.safetensors{_VARIANT}\.index\.json"),
        ("shard", rf"\.safetensors{_NUMBER}{_VARIANT}\.safetensors"),
        ("shard", rf"{_VARIANT}{_TAG}{_NUMBER}\.safetensors"),
        ("shard", rf"{_TAG}{_NUMBER}{_VARIANT}\.safetensors"),
        ("whole", rf"{_VARIANT}\.safetensors"),
    ]
]
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass
class _Model:
    """The files that share one stem, such as "model", and one variant, such as "fp16"."""

    stem: str
    variant: str | None
    indexes: list[Path] = field(default_factory=list)
    unsharded: list[Path] = field(default_factory=list)
    shards: list[tuple[Path, int]] = field(default_factory=list)
    """These are the shards that no index names, each with the shard count from its name."""

    def preference(self) -> tuple[bool, bool, bool]:
        """Returns a key that is greatest for the model that a load should choose.

        A model that is not hidden comes first, then one with an index, then one of a usual name.
        """
        usual = self.stem in _USUAL_STEMS
        indexed = bool(self.indexes) and (usual or not all(map(_is_stale, self.indexes)))
        return not self.stem.startswith("."), indexed, usual

    def files(self) -> list[Path]:
        return self.indexes + self.unsharded or [path for path, _ in self.shards]


def find_model(folder: Path, variant: str | None) -> Path:
    """Returns the file or index to load. Raises ValueError if several models could be meant."""
    names = sorted(os.listdir(folder))
    models = _models(folder, names)
    if not models:
        raise FileNotFoundError(
            f"{folder} holds no .safetensors file and no index{_hint(folder, names)}"
        )
    variants = sorted({model.variant for model in models if model.variant})
    if variant is None:
        plain = {model.stem for model in models if model.variant is None}
        models = [model for model in models if model.variant is None or model.stem not in plain]
    else:
        models = [model for model in models if model.variant == variant]
        if not models:
            raise FileNotFoundError(
                f"{folder} has no variant {variant!r}: it has {', '.join(variants) or 'none'}"
            )
    best = max(model.preference() for model in models)
    models = [model for model in models if model.preference() == best]
    if len(models) > 1:
        only_variants = len({model.stem for model in models}) == 1
        files = [model.files()[0] for model in models]
        raise _ambiguity_error(
            folder, files, "pass variant=, or name one" if only_variants else "name one"
        )
    return _file_of(folder, models[0])


def _models(folder: Path, names: Iterable[str]) -> list[_Model]:
    """Groups a folder's files into models. A file that an index names is no model of its own."""
    found = []
    for name in names:
        for kind, pattern in _PATTERNS:
            if (match := pattern.fullmatch(name)) and not (folder / name).is_dir():
                found.append((kind, match, folder / name))
                break
    indexed: set[Path] = set()
    for kind, _, path in found:
        if kind == "index":
            # A bad index is an error only if the load goes on to choose it.
            with contextlib.suppress(OSError, FormatError):
                indexed |= _shards_of(path)
    models: dict[tuple[str, str | None], _Model] = {}
    for kind, match, path in found:
        if path in indexed and kind != "index":
            continue
        key = match["stem"], match["variant"]
        model = models.setdefault(key, _Model(*key))
        if kind == "shard":
            model.shards.append((path, int(match["count"])))
        else:
            (model.indexes if kind == "index" else model.unsharded).append(path)
    return list(models.values())


def _shards_of(index: Path) -> set[Path]:
    return {index.parent / name for name in set(read_index(index).values())}


def _is_stale(index: Path) -> bool:
    """Whether all of an index's shards are gone, as after transformers saves one file over them."""
    try:
        return not any(map(Path.exists, _shards_of(index)))
    except (OSError, FormatError):
        return False


def _file_of(folder: Path, model: _Model) -> Path:
    """Returns the model's index or single file, passing over the leftovers of earlier saves."""
    files = model.indexes + model.unsharded
    if len(files) > 1:
        stale = list(filter(_is_stale, model.indexes))
        stale += [
            old for old in model.unsharded if any(replaces(new, old) for new in model.indexes)
        ]
        files = [path for path in files if path not in stale] or files
    # Loaders disagree on which of several files counts, and any of them may be the older.
    if len(files) > 1:
        raise _ambiguity_error(folder, files, "name one, or remove the older")
    if files:
        return files[0]
    path, count = model.shards[0]
    if count == len(model.shards) == 1:
        return path
    raise FormatError(
        f"{folder} holds shards without an index, such as {path.name}, so a download or a save "
        "has not finished: repeat it, or name a shard to load only that part of the model"
    )


def _ambiguity_error(folder: Path, files: list[Path], advice: str) -> ValueError:
    names = ", ".join(file.name for file in files[:5])
    return ValueError(f"{folder} holds several models ({names}): {advice}")


def _hint(folder: Path, names: list[str]) -> str:
    """Returns the end of the error for a folder without a model: what it holds instead."""
    visible = [name for name in names if not name.startswith(".")]
    if any(name.endswith(".distcp") for name in visible):
        return ", but a distributed checkpoint: load it with gpudio.torch.checkpoint"
    for name in visible:
        if name.endswith(_PICKLE_SUFFIXES):
            return f": if {name} is from torch.save, load it with torch.load"
    for name in visible:
        if any((folder / name).glob("*.safetensors")):
            return f": name one of its folders, such as {name}"
    return ""
