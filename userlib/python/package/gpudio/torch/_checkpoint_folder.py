"""The files in a distributed checkpoint's folder, and which of them belong to the checkpoint.

A data file is called `__RANK_NUMBER.distcp`, or `__RANK_TAG_NUMBER.distcp` if its save has a tag
(see `_transaction`). After a save with collectives, `.metadata` names the data files of all ranks.
After one without, each rank has its own `__RANK.metadata`. Where both kinds exist, PyTorch loads
`.metadata`.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path

from ._filesystem import Permissions, modification_times, names_in, remove_all, sync_folder
from ._markers import WHOLE_FOLDER
from ._transaction import FolderSnapshot, Transaction

METADATA = ".metadata"
_DATA = re.compile(r"__(\d+)_(?:(\w+)_)?\d+\.distcp")
_DATA_IN_PICKLE = re.compile(_DATA.pattern.encode())
_RANK_METADATA = re.compile(r"__\d+\.metadata")


def metadata_name(rank: int | None) -> str:
    """Returns the name of a rank's metadata file, or for None that of the collective one."""
    return METADATA if rank is None else f"__{rank}{METADATA}"


def _rank_of(name: str) -> int | None:
    match = _DATA.fullmatch(name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class CheckpointFolder:
    """The `Layout` of a checkpoint's folder, or with `rank` of only that rank's files in it."""

    folder: Path
    rank: int | None = None

    @property
    def scope(self) -> str:
        return WHOLE_FOLDER if self.rank is None else str(self.rank)

    def tag_of(self, name: str) -> str | None:
        match = _DATA.fullmatch(name)
        return match[2] or "" if match and self.rank in (None, int(match[1])) else None

    def in_use(self, names: Set[str]) -> set[str]:
        # A rank without items writes an empty file that no metadata names. So every file counts as
        # in use that has the same tag as a named file.
        named = [name for metadata in self.metadata(names) for name in self.named_by(metadata)]
        tags = set(map(CheckpointFolder(self.folder).tag_of, named)) - {None}
        return {name for name in (*names, *named) if self.tag_of(name) in tags}

    def can_use_untagged_names(self, names: Set[str]) -> bool:
        return not self.metadata(names) and all(self.tag_of(name) is None for name in names)

    def metadata(self, names: Set[str]) -> list[str]:
        """Returns the metadata files among `names`, leaving out other ranks' if `rank` is set."""
        if self.rank is not None:
            return [name for name in (METADATA, metadata_name(self.rank)) if name in names]
        return [name for name in names if name == METADATA or _RANK_METADATA.fullmatch(name)]

    def named_by(self, metadata: str) -> set[str]:
        """Returns the data files that a metadata file names, or none if it does not exist.

        Unpickling could run code. A pickle holds strings verbatim, so a search finds the names.
        """
        try:
            pickled = (self.folder / metadata).read_bytes()
        except FileNotFoundError:
            return set()
        return {match[0].decode() for match in _DATA_IN_PICKLE.finditer(pickled)}

    def data_files(self, names: Set[str], prefix: str) -> list[Path]:
        """Returns the data files that start with `prefix`, or all if none does, in order."""
        found = [name for name in names if _DATA.fullmatch(name)]
        own = [name for name in found if name.startswith(prefix)] or found
        return [self.folder / name for name in sorted(own, key=lambda name: (len(name), name))]

    def require_writable(self, names: Set[str]) -> None:
        """Refuses to replace a write-protected checkpoint, as PyTorch's writer does."""
        for path in self.data_files(names, f"__{self.rank or 0}_")[:1]:
            protected = not os.access(path, os.W_OK, effective_ids=True)
            if protected and (old := Permissions.of_first([path])) and not old.mode & 0o222:
                raise PermissionError(
                    f"{path} is write-protected: save to another folder, or use `chmod u+w`"
                )

    def remove_leftovers(self, names: Set[str], snapshot: FolderSnapshot, collective: bool) -> None:
        """Removes older checkpoints' files among `names` from a disk that only this node sees.

        Only the coordinator learns of a commit, so the other nodes clean up at the start of the
        next save, going by the coordinator's `snapshot`. `collective` says that the committed
        checkpoint was saved with collectives.
        """
        with contextlib.suppress(OSError):
            # Per-rank metadata that is older than the committed checkpoint is obsolete, and would
            # keep its data files in use.
            if collective:
                cutoff = snapshot.commit_time(self, names)
                times = modification_times(self.folder, set(self.metadata(names)) - {METADATA})
                remove_all(self.folder / name for name, time in times.items() if time < cutoff)
            in_use = {name for name in names if self.tag_of(name) in snapshot.committed}
            in_use |= self.in_use(names_in(self.folder))
            remove_all(self.folder / name for name in snapshot.leftovers(self, names, in_use))

    def is_later(self, metadata: str, transaction: Transaction) -> bool:
        """Whether a metadata file is from a save that began after `transaction`."""
        with contextlib.suppress(PermissionError):
            return transaction.precedes(self.named_by(metadata))
        return False

    def holds_later_save(self, transaction: Transaction) -> bool:
        """Whether committing `transaction` would hide a save that began after it."""
        metadata = self.metadata(names_in(self.folder))
        if self.rank is None and METADATA in metadata:
            metadata = [METADATA]
        return any(self.is_later(name, transaction) for name in metadata)

    def remove_rank_metadata(self, transaction: Transaction) -> None:
        """Removes the per-rank metadata that the `.metadata` of `transaction` has replaced."""
        names = set(self.metadata(names_in(self.folder))) - {METADATA}
        remove_all(self.folder / name for name in names if not self.is_later(name, transaction))

    def remove_collective_metadata(
        self, committed: Transaction, world_size: int, *, sync: bool
    ) -> None:
        """Removes an older `.metadata` once the last rank has committed its own metadata.

        `.metadata` hides the per-rank files. Until it goes the old checkpoint loads whole, so a
        rank that fails harms nothing.
        """
        if not self._ranks_have_committed(committed, world_size):
            return
        with Transaction(CheckpointFolder(self.folder)) as transaction, transaction.committing():
            if self._ranks_have_committed(committed, world_size):
                (self.folder / METADATA).unlink(missing_ok=True)
                if sync:
                    sync_folder(self.folder)

    def _ranks_have_committed(self, committed: Transaction, world_size: int) -> bool:
        """Whether an older `.metadata` exists, and each rank on this disk has its own as well."""
        if not (self.folder / METADATA).exists() or self.is_later(METADATA, committed):
            return False
        names = names_in(self.folder)
        return all(metadata_name(rank) in names for rank in self._ranks_here(names, world_size))

    def _ranks_here(self, names: Set[str], world_size: int) -> Iterable[int]:
        """Returns the ranks that write to this disk, judging by the data files on it."""
        with contextlib.suppress(PermissionError):
            own = {name for name in self.named_by(METADATA) if _rank_of(name) == self.rank}
            if self.rank is not None and not own <= names:
                # This rank's old files are on another disk. The ranks have moved between nodes, so
                # the files here do not tell which ranks will write here.
                return [self.rank]
        return set(range(world_size)) & set(map(_rank_of, names))
