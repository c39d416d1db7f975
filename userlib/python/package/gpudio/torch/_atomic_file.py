"""Writes a file under a temporary name and renames it, so that it appears whole or not at all."""

import contextlib
import errno
import functools
import os
import shutil
import stat
from pathlib import Path
from typing import Self

from .. import _native
from .._interruptions import reraise_interruption
from ._filesystem import UNSUPPORTED, Permissions, if_supported, names_in, remove_all, replace
from ._markers import WHOLE_FOLDER, Marker, heartbeat
from ._output import Output, can_resize

# A save writes at most this many files at once, which bounds its descriptors.
MAX_OPEN_FILES = 16


class AtomicFile(Output):
    """A new file that takes the name `path` in one step. Use it as a context manager.

    It passes through these states:

    - Open: the file takes writes. Where O_TMPFILE works it has no name, so a kill leaves nothing
      behind. Elsewhere it has a hidden temporary name.
    - Closed: after `close`, the complete file has the temporary name.
    - Published: `publish` has renamed it to `path`.

    Leaving the `with` block before `publish` removes the file. If the process is killed instead, a
    later save removes it: the temporary name is a `Marker` of `scope`. Several writers may race for
    one `path`, and the last to publish wins.

    The file gets the permissions of the file that it replaces, or else `permissions`.
    """

    def __init__(
        self, path: Path, permissions: Permissions | None = None, scope: str = WHOLE_FOLDER
    ) -> None:
        _require_regular(path)
        self.path = path
        self._permissions = Permissions.of_first([path]) or permissions
        self._marker = Marker.own(path.parent, "tmp", scope)
        fd = _open_tmpfile(path.parent, self._mode)
        self._is_tmpfile = fd is not None
        if fd is None:
            fd = self._open_named()
        try:
            self.file = _native.File(fd, path)
        except BaseException:
            self._marker.remove()
            raise
        heartbeat.add(self._marker)
        try:
            if self._permissions is not None:
                self._permissions.apply(fd)
            self.append_only = not can_resize(fd)
            _remove_abandoned_temp_files(path.parent, os.fstat(fd).st_mtime)
        except BaseException:
            self.__exit__()
            raise

    def close(self, *, sync: bool) -> None:
        """Closes the file under its temporary name. With `sync`, the data outlasts a power cut."""
        fd = self.file.fileno()
        if sync:
            with if_supported():
                os.fsync(fd)
        if self._is_tmpfile:
            self._link(fd, sync)
        self.file.close()

    def publish(self) -> None:
        """Renames the closed file over whatever is at `path`. The caller syncs the folder."""
        replace(self._marker.path, self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        self._marker.remove()
        heartbeat.discard(self._marker)

    @property
    def _mode(self) -> int:
        return 0o666 if self._permissions is None else self._permissions.mode

    def _open_named(self) -> int:
        """Creates the file under its temporary name, write-only if the file system insists."""
        flags = os.O_CREAT | os.O_EXCL
        try:
            return os.open(self._marker.path, flags | os.O_RDWR, self._mode)
        except OSError as error:
            reraise_interruption(error)
            if error.errno not in UNSUPPORTED:
                raise OSError(error.errno, error.strerror, os.fspath(self.path)) from None
        return os.open(self._marker.path, os.O_CREAT | os.O_WRONLY, self._mode)

    def _link(self, fd: int, sync: bool) -> None:
        """Gives an O_TMPFILE file its temporary name, or copies it there if linking fails."""
        with if_supported():
            # Only linkat can follow the link in /proc, and Python calls it only when given a
            # dir_fd. The path is absolute, so the kernel ignores which descriptor that is.
            os.link(f"/proc/self/fd/{fd}", self._marker.path, src_dir_fd=fd)
            return
        with open(fd, "rb", closefd=False) as source, open(self._open_named(), "wb") as copy:
            if self._permissions is not None:
                self._permissions.apply(copy.fileno())
            source.seek(0)
            shutil.copyfileobj(source, copy)
            copy.flush()
            if sync:
                with if_supported():
                    os.fsync(copy.fileno())


def _require_regular(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        kind = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise kind(f"{path} is not a regular file, so a save cannot replace it")


def _open_tmpfile(folder: Path, mode: int) -> int | None:
    """Opens a file without a name in `folder`. Returns None without O_TMPFILE or /proc."""
    if not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    except OSError as error:
        if error.errno in (errno.EISDIR, *UNSUPPORTED):
            return None
        raise


def _remove_abandoned_temp_files(folder: Path, now: float) -> None:
    """Removes the temporary files of killed saves. `now` is the file system's time."""
    markers = _cached_temp_files(folder)
    remove_all(marker.path for marker in markers.copy() if marker.is_abandoned(now))
    markers[:] = [marker for marker in markers.copy() if os.path.lexists(marker.path)]


@functools.lru_cache(maxsize=1024)
def _cached_temp_files(folder: Path) -> list[Marker]:
    """Returns the temporary files that `folder` held when this process first saved to it.

    The folder is listed only once, since a program may save a million files there. The caller
    prunes the cached list in place.
    """
    return [marker for marker in Marker.among(folder, names_in(folder)) if marker.kind == "tmp"]
