"""Replaces a save of several files in one step, while other saves may be doing the same.

A save writes its data files under names that nothing else uses, and commits by renaming one
manifest into place. The manifest is a model's index, or a checkpoint's metadata.

- A tag is a save's unique ID. It is part of the data files' names, unless the save is alone and the
  format's usual names are free.
- A lease is a marker file (see `_markers`) that protects a save's data files until it commits.
- A note is a marker file that tells a save in flight that another save began after it.

Three rules keep overlapping saves apart:

- A save holds a lease from its start to its commit.
- A data file is removed only if no lease protects it and no manifest names it, checked in that
  order. A save publishes its manifest before it gives up its lease, so one of the two checks always
  finds it.
- A new save leaves a note for each save in flight, and those do not commit over it.

Saves never wait for each other's data. They take the folder's lock only to begin and to commit.
"""

import collections
import contextlib
import itertools
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from ._filesystem import modification_times, names_in, remove_all
from ._markers import Marker, digest, heartbeat, locked, system_id

# These are the kinds of a lease's marker. `Transaction` describes them as its states.
_TAGGED, _UNTAGGED, _COMMITTED = "tagged", "untagged", "committed"
_NOTE = "note"


class Layout(Protocol):
    """What a transaction must know about the file names of one format, in one folder."""

    @property
    def folder(self) -> Path: ...

    @property
    def scope(self) -> str:
        """The part of the folder that the save owns. Scopes that do not overlap share no files."""

    def tag_of(self, name: str) -> str | None:
        """Returns the tag in a data file's name, "" if it has none, or None for other files."""

    def in_use(self, names: Set[str]) -> set[str]:
        """Returns the data files that the manifests among `names`, the folder's entries, need.

        Raises OSError if a manifest cannot be read.
        """

    def can_use_untagged_names(self, names: Set[str]) -> bool:
        """Whether a save may use the format's usual file names in a folder with these entries."""


_sequence_counter = itertools.count()
# Each of this process's latest saves has an entry here: its tag (or its origin, if its names are
# untagged), its sequence number and its layout.
_recent: collections.deque[tuple[str, int, Layout]] = collections.deque(maxlen=1024)


def next_sequence() -> int:
    """Returns a number that orders this process's saves. A later save has a greater number."""
    return next(_sequence_counter)


def _sequence_of(key: str, name: str) -> int | None:
    """Returns the sequence number of the save that wrote a data file, if it is in `_recent`."""
    for recent_key, sequence, layout in reversed(_recent.copy()):
        if recent_key == key and layout.tag_of(name) is not None:
            return sequence
    return None


def _origin(folder: Path) -> str:
    """Returns the prefix of the tags of all saves that this system makes to `folder`."""
    return digest(f"{system_id()}{folder.absolute()}")


@dataclass(frozen=True)
class FolderSnapshot:
    """The tags of the saves that a folder held when a transaction began, by their state.

    The coordinator also sends it to ranks that cannot see that folder.
    """

    in_flight: frozenset[str]
    committed: frozenset[str]
    killed: frozenset[str]
    origin: str
    """A tag with this prefix is from this system, so that save has ended unless it is in flight."""

    def leftovers(self, layout: Layout, names: Set[str], in_use: Set[str]) -> set[str]:
        """Returns the data files among `names` that can be removed before the next commit.

        `names` must have been listed before the snapshot was taken. A file of an unknown save stays
        if it is newer than the committed files: with a disk on each node, it may belong to a
        checkpoint whose manifest is on another node.
        """
        tags = {name: tag for name in names if (tag := layout.tag_of(name)) is not None}
        unused = [name for name in tags.keys() - in_use if tags[name] not in self.in_flight]
        if not unused:
            return set()
        cutoff = self.commit_time(layout, in_use)
        return {
            name
            for name, modified in modification_times(layout.folder, unused).items()
            if tags[name] in self.killed or tags[name].startswith(self.origin) or modified <= cutoff
        }

    def commit_time(self, layout: Layout, names: Set[str]) -> int:
        """Returns the modification time of the newest committed file among `names`, or -1."""
        committed = [name for name in names if layout.tag_of(name) in self.committed]
        return max(modification_times(layout.folder, committed).values(), default=-1)


class _Lease:
    """A save's lease. It is apart from `Transaction`, so that it can be that object's finalizer."""

    def __init__(self, layout: Layout, tag: str) -> None:
        self._layout = layout
        # At exit the finalizer may run while a daemon thread is committing. This lock makes it
        # wait, so that it does not remove the files that are being committed.
        self.commit_lock = threading.RLock()
        self.marker = Marker.own(layout.folder, _TAGGED, layout.scope, tag).create()
        heartbeat.add(self.marker)

    def change_kind(self, kind: str) -> None:
        heartbeat.discard(self.marker)
        self.marker = self.marker.change_kind(kind)
        heartbeat.add(self.marker)

    def notes(self) -> list[Marker]:
        """Returns the notes from later saves. A note's tag is this save's, then its sender's."""
        markers = Marker.among(self._layout.folder, names_in(self._layout.folder))
        return [m for m in markers if m.kind == _NOTE and m.tag.startswith(self.marker.tag)]

    def end(self) -> None:
        """Removes the lease and its notes, and the data files if the save has not committed."""
        if self.marker.pid == os.getpid():  # A forked child does not own its parent's save.
            with self.commit_lock:
                self._remove_files()

    def _remove_files(self) -> None:
        marker, layout = self.marker, self._layout
        with contextlib.suppress(OSError):
            # Once a lease has been revoked, untagged names may belong to another save.
            if marker.kind == _TAGGED or (marker.kind == _UNTAGGED and marker.path.exists()):
                names = names_in(layout.folder)
                own = {name for name in names if layout.tag_of(name) == _file_tag(marker)}
                remove_all(layout.folder / name for name in own - layout.in_use(names))
        marker.remove()
        heartbeat.discard(marker)
        with contextlib.suppress(OSError):
            remove_all(note.path for note in self.notes())


def _file_tag(lease: Marker) -> str:
    """Returns the tag in the names of the data files that a lease protects."""
    return "" if lease.kind == _UNTAGGED else lease.tag


class Transaction:
    """One save, from before its first data file until it is closed or garbage collected.

    Beginning a transaction removes the leftovers of killed and failed saves. It then passes through
    these states, of which the first three are the kind of its lease:

    - Tagged: the save is in flight, and its data files bear its tag.
    - Untagged: the save is in flight under the format's usual names. Only the constructor moves it
      here, if it is alone in its scope and those names are free.
    - Committed: the `committing` block has ended, and unused data files are being removed.
    - Closed: the lease is gone. If the save had not committed, its data files are gone too.

    These races are allowed:

    - A save that began later may commit first. The caller learns that from `precedes`, and leaves
      the manifest alone. This save's files are then unused, and are removed.
    - Another save may take the lease for abandoned, and revoke it. `committing` then raises.
    - `close` may run at exit during a commit on another thread. It waits for that commit.
    - A forked child may close its copy, which removes nothing.
    - A reader may find the old data files removed after it has read the old manifest.
    """

    def __init__(self, layout: Layout, sequence: int | None = None) -> None:
        self.layout, self._origin = layout, _origin(layout.folder)
        self._tag = self._origin + secrets.token_hex(6)
        self._sequence = next_sequence() if sequence is None else sequence
        self._later: set[str] = set()
        with locked(layout.folder, layout.scope) as now:
            self._lease = _Lease(layout, self._tag)
            self.close = weakref.finalize(self, self._lease.end)
            try:
                leftovers = self._begin(now)
                _recent.append((self.tag or self._origin, self._sequence, layout))
            except BaseException:
                self.close()
                raise
        remove_all(layout.folder / name for name in leftovers)

    @property
    def tag(self) -> str:
        """The tag that this save's data files must bear, or "" for the format's usual names."""
        return _file_tag(self._lease.marker)

    @property
    def lease_name(self) -> str:
        return self._lease.marker.path.name

    def precedes(self, names: Iterable[str]) -> bool:
        """Whether any of these data files is from a save that began after this one.

        This process's saves are compared by sequence number. Those of other processes are known
        from their notes, which are read only when `committing` begins.
        """
        for tag, name in {self.layout.tag_of(name): name for name in names}.items():
            if tag is not None:
                sequence = _sequence_of(tag or self._origin, name)
                if tag in self._later if sequence is None else sequence > self._sequence:
                    return True
        return False

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """Holds the folder's lock while the caller replaces the manifest in the `with` block.

        If the block succeeds, this removes the unused data files and closes the transaction. Raises
        FileNotFoundError if the lease has been revoked.
        """
        layout = self.layout
        obsolete: list[Path] = []
        with locked(layout.folder, layout.scope) as now, self._lease.commit_lock:
            if not self._lease.marker.path.exists():
                raise FileNotFoundError(
                    f"the save to {layout.folder} has lost its file {self.lease_name}, so its data "
                    "may be gone too: someone cleared the folder, or the save stalled for an hour "
                    "and another took it for dead. Save again"
                )
            self._later = {note.tag.removeprefix(self._tag) for note in self._lease.notes()}
            yield
            # The save has succeeded by now, so a failure to clean up must not fail it.
            with contextlib.suppress(OSError):
                self._lease.change_kind(_COMMITTED)
                names = names_in(layout.folder)
                live, _ = self._other_leases(now)
                protected = {
                    None,
                    *(_file_tag(lease) for lease in live if lease.kind != _COMMITTED),
                }
                unused = names - layout.in_use(names_in(layout.folder))
                obsolete = [layout.folder / n for n in unused if layout.tag_of(n) not in protected]
        remove_all(obsolete)
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, now: float) -> set[str]:
        """Leaves notes, takes the snapshot and chooses the file names. Returns the leftovers."""
        layout = self.layout
        names = names_in(layout.folder)
        live, revoked = self._other_leases(now)
        for lease in live:
            if lease.kind != _COMMITTED:
                replace(lease, tag=lease.tag + self._tag, kind=_NOTE).create()
        try:
            in_use = layout.in_use(names_in(layout.folder))
        except OSError:
            in_use = names
        self.snapshot = FolderSnapshot(
            in_flight=frozenset(_file_tag(lease) for lease in live if lease.kind != _COMMITTED),
            committed=frozenset(tag for tag in map(layout.tag_of, in_use) if tag is not None),
            killed=frozenset(map(_file_tag, revoked)),
            origin=self._origin,
        )
        # Another save may be about to write or remove untagged files, even if its lease has just
        # been revoked. A save that cannot see its own lease cannot see other leases either.
        alone = self.lease_name in names and not live and not revoked
        if alone and layout.can_use_untagged_names(names):
            self._lease.change_kind(_UNTAGGED)
        return self.snapshot.leftovers(layout, names, in_use)

    def _other_leases(self, now: float) -> tuple[list[Marker], list[Marker]]:
        """Returns the other saves' live leases, and the abandoned leases that this call revoked.

        It also removes all other abandoned markers, and the notes whose recipients have gone.
        """
        live: list[Marker] = []
        revoked: list[Marker] = []
        markers = Marker.among(self.layout.folder, names_in(self.layout.folder))
        markers = [marker for marker in markers if marker.overlaps(self.layout.scope)]
        for marker in markers:
            if marker != self._lease.marker and marker.kind != _NOTE:
                abandoned = marker.is_abandoned(now)
                if abandoned:
                    marker.remove()
                if marker.kind in (_TAGGED, _UNTAGGED, _COMMITTED):
                    (revoked if abandoned else live).append(marker)
        recipients = (self._tag, *(lease.tag for lease in live))
        remove_all(m.path for m in markers if m.kind == _NOTE and not m.tag.startswith(recipients))
        return live, revoked
