"""The files of a sharded model, and which of them a new save of that model replaces."""

import contextlib
import re
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from ._filesystem import names_in
from ._format import FormatError, read_index
from ._markers import digest

_SUFFIX = ".safetensors"
_INDEX = re.compile(r"[^.].*\.index(\..+)?\.json")


@dataclass(frozen=True)
class ShardFolder:
    """The `Layout` of the model `name` in a folder, which is being saved as `count` shards."""

    folder: Path
    name: str
    count: int

    @property
    def scope(self) -> str:
        return digest(self.name)

    @property
    def index(self) -> Path:
        return self.folder / f"{self.name}{_SUFFIX}.index.json"

    @property
    def unsharded(self) -> Path:
        return self.folder / f"{self.name}{_SUFFIX}"

    def shard_paths(self, tag: str) -> list[Path]:
        """Returns the paths of the new shards, for a save with this tag, which may be ""."""
        stem = f"{self.name}-{tag}" if tag else self.name
        numbers = range(1, self.count + 1)
        return [self.folder / f"{stem}-{n:05}-of-{self.count:05}{_SUFFIX}" for n in numbers]

    def tag_of(self, name: str) -> str | None:
        rest = r"(?:-([0-9a-f]{12}|[0-9a-f]{20}))?-\d{5,}-of-\d{5,}\.safetensors"
        match = re.fullmatch(re.escape(self.name) + rest, name)
        return match[1] or "" if match else None

    def in_use(self, names: Set[str]) -> set[str]:
        return self.shards() | self._shards_of_other_models(names)

    def can_use_untagged_names(self, names: Set[str]) -> bool:
        # A save that fails removes all unused shards with its tag. So it may go without a tag only
        # if every untagged shard here belongs to the index, and its own names are free.
        unknown = [name for name in names - self.shards() if self.tag_of(name) == ""]
        return not unknown and not any(path.name in names for path in self.shard_paths(""))

    def shards(self) -> set[str]:
        """Returns the names of the files that the model's index lists now."""
        return _named_by(self.index)

    def obsolete(self) -> list[Path]:
        """Returns the old model's files that `tag_of` does not know and no other model needs.

        The transaction removes only files that are named like shards, so the save removes these.
        """
        # Other loaders prefer an unsharded file to an index, so it must go with the old shards.
        names = {self.unsharded.name, *(name for name in self.shards() if name.endswith(_SUFFIX))}
        names -= self._shards_of_other_models(names_in(self.folder))
        return [self.folder / name for name in names if self.tag_of(name) is None]

    def _shards_of_other_models(self, names: Set[str]) -> set[str]:
        indexes = {name for name in names if _INDEX.fullmatch(name)} - {self.index.name}
        shards: set[str] = set()
        for index in indexes:
            # Another model's unreadable index must not stop this save.
            with contextlib.suppress(OSError):
                shards |= _named_by(self.folder / index)
        return shards


def _named_by(index: Path) -> set[str]:
    """Returns the files that an index names, or none if the index is missing or invalid."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, FormatError):
        return {str(Path(name)) for name in set(read_index(index).values())}
    return set()
