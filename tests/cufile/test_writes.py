"""What a large write shows to others: the file's size, and the page cache around its range."""

import ctypes
import mmap
import os
import threading

import pytest
from binding import C
from rig import KIB, MIB, noise, same

# Long enough that the write brings folios in ahead.
SIZE = 40 * MIB + 5 * mmap.PAGESIZE
PLACES = pytest.mark.parametrize("place", ["buffered", "direct", "tmpfs"])


def open_in(rig, place):
    if place == "tmpfs":
        return os.memfd_create("file")
    return rig.open(rig.file(), os.O_RDWR | (os.O_DIRECT if place == "direct" else 0))


def contents(fd):
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        return file.read()


def write_in_one_call(rig, way, handle, buffer):
    """Writes the whole buffer from offset 0, and returns the count or an error."""
    lib, third = rig.lib, buffer.size // 3
    parts = [(0, third), (third, third), (2 * third, buffer.size - 2 * third)]
    if way == "blocking":
        return lib.Write(handle, buffer.address, buffer.size, 0, 0)
    if way == "vector":
        return lib.vector("Writev", handle, [(buffer.address + at, n) for at, n in parts], 0)
    if way == "stream":
        rig.cuda.use(0)
        io = lib.enqueue("WriteAsync", handle, buffer.address, 0, buffer.size)
        rig.cuda.synchronize()
        return io.result
    batch = lib.batch(3)
    entries = [(C.CUFILE_WRITE, handle, buffer.address, n, at, at) for at, n in reversed(parts)]
    assert lib.submit(batch, entries) == 0
    return sum(count for _, count in lib.events(batch, 3).values())


@PLACES
@pytest.mark.parametrize("way", ["blocking", "vector", "stream", "batch"])
@pytest.mark.parametrize(("kind", "extra"), [("device", 0), ("host", 199)])
def test_a_file_has_its_full_size_only_with_all_other_bytes(rig, place, way, kind, extra):
    rig.env(GPUDIO_THREADS=6)
    data, fd = noise(SIZE + extra), open_in(rig, place)
    buffer, handle = rig.buffer(len(data), kind).put(data), rig.lib.register(fd)
    reader, results = rig.open(f"/proc/self/fd/{fd}", os.O_RDONLY), []
    writer = threading.Thread(
        target=lambda: results.append(write_in_one_call(rig, way, handle, buffer))
    )
    writer.start()
    while writer.is_alive() and os.fstat(fd).st_size < len(data):
        pass
    # Backwards, to meet the bytes that are written last while they may still be missing.
    for at in range(len(data) - 4 * KIB, 0, -MIB):
        same(os.pread(reader, 64, at), data[at : at + 64])
    writer.join()
    assert results == [len(data)]
    same(contents(fd), data)


@pytest.mark.parametrize("way", ["blocking", "vector", "stream"])
def test_a_write_that_fails_leaves_the_file_short(rig, way):
    storage, fd = rig.storage(), open_in(rig, "direct")
    buffer, handle = rig.buffer(SIZE), rig.lib.register(fd)
    storage.storage_fail_at(SIZE // 2, 5)
    assert write_in_one_call(rig, way, handle, buffer) == -1
    assert os.fstat(fd).st_size < SIZE


def cached_pages(fd, offset, size):
    wanted, counts = (ctypes.c_uint64 * 2)(offset, size), (ctypes.c_uint64 * 5)()
    cachestat = 451
    if ctypes.CDLL(None).syscall(cachestat, fd, wanted, counts, 0):
        pytest.skip("needs cachestat, from Linux 6.5")
    return counts[0]


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_large_write_caches_no_page_outside_its_range(rig, kind):
    """A stale page there would be written back over another process's direct write."""
    rig.env(GPUDIO_THREADS=6)
    data, fd, lib = noise(SIZE), open_in(rig, "buffered"), rig.lib
    os.ftruncate(fd, 5 * SIZE)
    buffer, handle, batch = rig.buffer(SIZE, kind).put(data), lib.register(fd), lib.batch(2)
    assert lib.Write(handle, buffer.address, SIZE, SIZE, 0) == SIZE
    assert cached_pages(fd, 0, SIZE) == cached_pages(fd, 2 * SIZE, 3 * SIZE) == 0

    # The gap between two entries belongs to someone else too.
    gap = mmap.PAGESIZE
    os.ftruncate(fd, 0)
    starts = (0, SIZE + gap)
    assert (
        lib.submit(batch, [(C.CUFILE_WRITE, handle, buffer.address, SIZE, at, 0) for at in starts])
        == 0
    )
    assert set(lib.events(batch, 2).values()) == {(C.CUFILE_COMPLETE, SIZE)}
    assert cached_pages(fd, SIZE, gap) == 0
    same(contents(fd), data + bytes(gap) + data)
