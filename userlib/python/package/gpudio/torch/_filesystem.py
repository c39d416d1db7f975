"""The file system calls of a save, each with a fallback for file systems that lack it."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# File systems report an unsupported call with any of these errors.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM)
_ACL = "system.posix_acl_access"


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """Ignores the error of a call that the file system lacks."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def names_in(folder: Path) -> set[str]:
    """Returns the folder's entries, or none if the folder may not be listed."""
    try:
        return set(os.listdir(folder))
    except PermissionError:
        return set()


def modification_times(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Returns the modification time, in nanoseconds, of each named file that exists."""
    times = {}
    for name in names:
        with contextlib.suppress(OSError):
            times[name] = (folder / name).lstat().st_mtime_ns
    return times


def remove_all(paths: Iterable[Path]) -> None:
    """Removes leftover files. Errors are ignored, since a leftover is no reason to fail a save."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def make_folder(folder: Path, *, sync: bool) -> None:
    """Creates a folder and its parents. With `sync`, they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    if sync:
        for path in missing:
            sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the folder's entries outlast a power cut."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        # A folder that may be written but not read cannot be opened for fsync.
        return
    try:
        with if_supported():
            os.fsync(fd)
    finally:
        os.close(fd)


def replace(source: Path, target: Path) -> None:
    """Renames `source` over `target`.

    Where a rename cannot replace a file, the old file is first moved aside as `NAME.*.old`.
    `target` is then missing for a moment.
    """
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, *UNSUPPORTED) or not os.path.lexists(target):
            raise
        backup = target.with_name(f"{target.name}.{secrets.token_hex(4)}.old")
        os.rename(target, backup)
        try:
            os.rename(source, target)
        except BaseException:
            os.rename(backup, target)
            raise
        remove_all([backup])


@dataclass(frozen=True)
class Permissions:
    """A file's mode, owner, group and ACL. A save copies them from the file that it replaces."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    @staticmethod
    def of_first(paths: Iterable[Path]) -> "Permissions | None":
        """Returns the permissions of the first regular file among `paths`, or None."""
        for path in paths:
            try:
                status = path.stat()
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode):
                acl = None
                with contextlib.suppress(OSError):
                    acl = os.getxattr(path, _ACL)
                return Permissions(status.st_mode & 0o777, status.st_uid, status.st_gid, acl)
        return None

    def apply(self, fd: int) -> None:
        """Sets these permissions on an open file, as far as the user and the file system may."""
        with contextlib.suppress(OSError):
            os.fchown(fd, -1, self.group)
        with contextlib.suppress(OSError):
            if self.acl is None:
                # The new file may have inherited an ACL from its folder.
                os.removexattr(fd, _ACL)
            else:
                os.setxattr(fd, _ACL, self.acl)
        mode = self.mode
        # If the group could not be set, the file's own group gets no more than all others have.
        if os.fstat(fd).st_gid != self.group:
            mode &= 0o707 | (mode & 0o7) << 3
        with contextlib.suppress(OSError):
            os.fchmod(fd, mode)
        # Only root may change a file's owner.
        with contextlib.suppress(OSError):
            os.fchown(fd, self.owner, -1)
