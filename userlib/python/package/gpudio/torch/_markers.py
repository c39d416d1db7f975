"""Marker files, by which saves to one folder find each other across processes and machines.

They take the place of `flock`, which some file systems lack and others keep to one machine. A
marker is called `.gpudio-SCOPE-TAG-SYSTEM-PID.KIND`, so one listing of the folder tells everything
about it. The kinds are:

- "lock": the folder's lock, from `locked`.
- "tmp": the temporary file of an `AtomicFile`. It is the only kind that holds data.
- "tagged", "untagged", "committed" and "note": the leases and notes of `_transaction`.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from .._interruptions import try_start
from ._filesystem import names_in

WHOLE_FOLDER = "all"
"""This scope overlaps every other scope."""

_NAME = re.compile(r"\.gpudio-(\w+)-([0-9a-f]+)-([0-9a-f]+)-(\d{1,9})\.([a-z]+)")
_HEARTBEAT_SECONDS = 60
_EXPIRY_SECONDS = 3600
# A lock is held only for a few renames, so one that stays this long is taken to have no owner.
_LOCK_TIMEOUT_SECONDS = 10.0


def digest(text: str) -> str:
    """Returns a hash of `text` in eight hex digits, for use in a file name."""
    return hashlib.blake2s(os.fsencode(text), digest_size=4).hexdigest()


@functools.cache
def system_id() -> str:
    """Returns an ID of this boot and PID namespace.

    Processes with the same ID can check each other's PIDs. Without /proc the ID is random.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest(boot) + digest(os.readlink("/proc/self/ns/pid"))
    except OSError:
        return secrets.token_hex(8)


@dataclass(frozen=True)
class Marker:
    """A hidden file that belongs to one process. The object is only its name, and may outlive it.

    A marker's file is in one of these states:

    - Live: its process may still need it. The heartbeat touches leases and temporary files every
      minute to show that.
    - Abandoned: its process is known to have ended, or it has not been touched for an hour. Any
      save may remove it.

    These races are allowed:

    - A process that is suspended for an hour looks abandoned. Its save then fails when it finds its
      marker gone.
    - If a dead process's PID is reused, its markers look live until the hour is over.
    - Several saves may remove the same abandoned marker.
    """

    folder: Path
    scope: str
    """The scope is the part of the folder that the marker concerns: a model, a rank, or all."""
    tag: str
    system: str
    pid: int
    kind: str

    @classmethod
    def own(cls, folder: Path, kind: str, scope: str = WHOLE_FOLDER, tag: str = "") -> Self:
        """Returns a marker of this process, by default with a random tag. It creates no file."""
        return cls(folder, scope, tag or secrets.token_hex(6), system_id(), os.getpid(), kind)

    @classmethod
    def among(cls, folder: Path, names: Iterable[str]) -> list[Self]:
        """Returns the markers among `names`, which are entries of `folder`."""
        matches = filter(None, map(_NAME.fullmatch, names))
        return [cls(folder, m[1], m[2], m[3], int(m[4]), m[5]) for m in matches]

    @property
    def path(self) -> Path:
        return self.folder / f".gpudio-{self.scope}-{self.tag}-{self.system}-{self.pid}.{self.kind}"

    def overlaps(self, scope: str) -> bool:
        return scope == self.scope or WHOLE_FOLDER in (scope, self.scope)

    def create(self) -> Self:
        """Creates the marker's file, empty."""
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666))
        return self

    def change_kind(self, kind: str) -> Self:
        """Renames the marker's file to another kind, and returns the new marker."""
        changed = replace(self, kind=kind)
        os.rename(self.path, changed.path)
        return changed

    def remove(self) -> None:
        """Removes the marker's file if it can, and never raises OSError."""
        try:
            self.path.unlink(missing_ok=True)
        except OSError:
            # Some file systems can rename but not remove. Renaming at least releases a lock or
            # lease.
            with contextlib.suppress(OSError):
                self.change_kind("tmp")

    def process_has_ended(self) -> bool:
        """Whether the owner is known to have ended. Only a process on the same system can tell."""
        if self.system != system_id():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def is_abandoned(self, now: float) -> bool:
        """Whether the owner has ended, or has stopped touching the file.

        `now` is the file system's time, since the clocks of machines may differ.
        """
        try:
            return self.process_has_ended() or now - self.path.stat().st_mtime > _EXPIRY_SECONDS
        except OSError:
            return False


@contextlib.contextmanager
def locked(folder: Path, scope: str) -> Iterator[float]:
    """Holds the folder's lock for `scope` during a `with` block. Yields the file system's time.

    A contender creates its own lock file, and then lists the folder. If it sees no other lock of an
    overlapping scope, it holds the lock. Otherwise it removes its file, waits a random time and
    tries again. Each creates before it lists, so two contenders cannot both miss the other.

    These races are allowed:

    - Two contenders may see each other, and both back off.
    - A lock that a contender has seen for ten seconds is broken, even if its holder is only slow.
    - In a folder that may not be listed, contenders cannot see each other, so nobody waits.
    """
    first_seen: dict[Marker, float] = {}
    pause = 0.002
    while True:
        own = Marker.own(folder, "lock", scope)
        try:
            own.create()
            contended = False
            for other in Marker.among(folder, names_in(folder)):
                if other.kind == "lock" and other != own and other.overlaps(scope):
                    age = time.monotonic() - first_seen.setdefault(other, time.monotonic())
                    if other.process_has_ended() or age > _LOCK_TIMEOUT_SECONDS:
                        other.remove()
                    else:
                        contended = True
            if not contended:
                yield own.path.stat().st_mtime
                return
        finally:
            own.remove()
        # If the lock file cannot go, each attempt would leave one more, and then wait for it.
        if own.path.exists():
            raise PermissionError(
                f"files in {folder} can be neither removed nor renamed, so no save can commit "
                "there: save to another file system, and copy the result"
            )
        # SystemRandom leaves the state of the program's seeded generator alone.
        time.sleep(secrets.SystemRandom().uniform(0, pause))
        # The pause grows with the contention: with a fixed one, hundreds of ranks would hardly ever
        # find the lock free.
        pause = min(2 * pause, 0.25 * len(first_seen))


class _Heartbeat:
    """Touches this process's markers every minute, so that other machines see that they are live.

    The thread starts with the first marker and never stops. It may touch a marker that has just
    been removed or renamed, and ignores that error. A forked child starts with no markers.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._markers: set[Marker] = set()
        self._has_thread = False

    def add(self, marker: Marker) -> None:
        self._markers.add(marker)
        # A race may start a second thread, which does no harm. None can start while the
        # interpreter exits, and a last save must still work.
        if not self._has_thread:
            thread = threading.Thread(None, self._run, "gpudio-heartbeat", daemon=True)
            self._has_thread = try_start(thread)

    def discard(self, marker: Marker) -> None:
        self._markers.discard(marker)

    def _run(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            for marker in self._markers.copy():
                with contextlib.suppress(OSError):
                    os.utime(marker.path)


heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=heartbeat.reset)
os.register_at_fork(after_in_child=system_id.cache_clear)
