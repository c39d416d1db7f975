"""A file that a save is writing."""

import os
from pathlib import Path

from .. import _native
from .._file import open_native
from .._interruptions import reraise_interruption
from ._filesystem import if_supported


class Output:
    """An open file that started out empty."""

    path: Path
    file: _native.File
    append_only: bool
    """A file system that cannot resize a file, such as HDFS, takes bytes only in order."""

    def resize(self, size: int) -> None:
        """Gives the file its final size, so that parallel writes need not extend it."""
        if not self.append_only:
            os.ftruncate(self.file.fileno(), size)

    def append(self, data: bytes | memoryview) -> None:
        """Writes `data` after what the earlier calls wrote."""
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self.file.fileno(), rest) :]
        except OSError as error:
            reraise_interruption(error)
            raise OSError(error.errno, error.strerror, os.fspath(self.path)) from None


class InPlaceFile(Output):
    """The file at `path` itself, emptied. Its links and its open descriptors see the new bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = open_native(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        self.append_only = not can_resize(self.file.fileno())

    def close(self) -> None:
        self.file.close()


def can_resize(fd: int) -> bool:
    """Whether the file system can resize an empty file, which then has one byte."""
    with if_supported():
        # The size is 1 because some file systems can truncate only to 0.
        os.ftruncate(fd, 1)
        return True
    return False
