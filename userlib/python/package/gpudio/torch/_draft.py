"""Files that appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import stat
from pathlib import Path
from typing import Self

from .. import _native

MAX_OPEN_DRAFTS = 16


def unique_tag() -> str:
    """A part of a file name that no other save uses."""
    return secrets.token_hex(6)


class Draft:
    """A new file that takes the name `path` in one step, at `publish`.

    Until then it has no name where the file system allows that, so a kill leaves nothing behind.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._abandoned = True
        self._temporary = path.with_name(f".gpudio-{unique_tag()}.tmp")
        try:
            old = path.stat()
        except FileNotFoundError:
            old = None
        if old is not None and not stat.S_ISREG(old.st_mode):
            kind = IsADirectoryError if stat.S_ISDIR(old.st_mode) else OSError
            raise kind(f"{path} is not a regular file, so a save cannot replace it")
        mode = 0o666 if old is None else old.st_mode & 0o777
        fd = _open_nameless(path.parent, mode)
        self._nameless = fd is not None
        if fd is None:
            fd = os.open(self._temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        try:
            self.file = _native.File(fd, path)
        except BaseException:
            self._temporary.unlink(missing_ok=True)
            raise
        if old is not None:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.fchmod(fd, mode)

    def resize(self, size: int) -> None:
        """Gives the file its final size, so that parallel writes need not extend it."""
        os.ftruncate(self.file.fileno(), size)

    def publish(self, *, sync: bool) -> None:
        """Replaces whatever is at `path`. With `sync`, the change outlasts a power cut."""
        fd = self.file.fileno()
        if sync:
            os.fsync(fd)
        else:  # Network file systems report a failed write when a descriptor is closed.
            os.close(os.dup(fd))
        if self._nameless:
            # Only with a folder's descriptor does Python call linkat, which can follow this link.
            os.link(f"/proc/self/fd/{fd}", self._temporary, src_dir_fd=fd)
        self._abandoned = False
        os.replace(self._temporary, self.path)
        if sync:
            _sync_folder(self.path.parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._abandoned:
            # A traceback keeps the file open, and must not keep the disk full.
            with contextlib.suppress(OSError):
                self.resize(0)
        self._temporary.unlink(missing_ok=True)


def replace_file(path: Path, data: bytes, *, sync: bool) -> None:
    """Makes `data` the content of `path`, in one step."""
    with Draft(path) as draft:
        with open(draft.file.fileno(), "wb", closefd=False) as stream:
            stream.write(data)
        draft.publish(sync=sync)


def _open_nameless(folder: Path, mode: int) -> int | None:
    if not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            return None
        raise


def _sync_folder(folder: Path) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # A folder that may be written but not listed.
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(fd)
