"""Asks the kernel what this process has mapped, and which of those pages it has written to.

The first write to a page of a private mapping copies it, whatever makes the write.
`/proc/self/pagemap` tells such a copy from the file's own page.
"""

import mmap
import os
from typing import NamedTuple

# A page has 64 little-endian bits in the pagemap, and these are in their last byte.
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_UNCOPIED = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))
_PAGES_PER_READ = 1 << 16


class Region(NamedTuple):
    """A line of `/proc/self/maps`."""

    addresses: range
    is_private: bool
    offset: int
    inode: tuple[bytes, bytes]
    """The device and the number, as that list gives them. `stat` may give others on an overlay."""
    path: str

    def is_listed(self) -> bool:
        """Whether a file at this path is still mapped at exactly these addresses. This is quick."""
        link = f"/proc/self/map_files/{self.addresses.start:x}-{self.addresses.stop:x}"
        try:
            return os.readlink(link) == self.path
        except (FileNotFoundError, PermissionError):
            return False


def region_at(address: int) -> Region | None:
    """Returns the mapping that holds an address. This takes milliseconds in a large process."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, end = line[: line.index(b" ")].split(b"-")
            if address in (addresses := range(int(start, 16), int(end, 16))):
                _, access, offset, device, inode, *name = line.rstrip(b"\n").split(maxsplit=5)
                path = os.fsdecode(b"".join(name))
                return Region(addresses, b"p" in access, int(offset, 16), (device, inode), path)
    return None


def is_uncopied(address: int, size: int) -> bool:
    """Whether each page of a range is a file's own, or has never been touched."""
    first, end = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for page in range(first, end, _PAGES_PER_READ):
            count = min(end - page, _PAGES_PER_READ)
            entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, page * _ENTRY_BYTES)
            tops = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
            if len(tops) != count or tops.translate(None, delete=_UNCOPIED):
                return False
    return True
