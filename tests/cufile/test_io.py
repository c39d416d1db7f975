"""Blocking and vectored reads and writes."""

import ctypes
import errno
import mmap
import os
import random
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import GPU_KINDS, GUARD, KIB, KINDS, MIB, in_threads, noise, same, wait_until

BOTH_MODES = pytest.mark.parametrize("direct", [0, os.O_DIRECT], ids=["buffered", "direct"])


def near_a_boundary(choose, limit):
    unit = choose.choice([1, 512, 4 * KIB, 4 * KIB, 64 * KIB, MIB])
    value = unit * choose.randrange(min(limit // unit, choose.choice([3, 40, 5000])) + 1)
    return min(max(value + choose.choice([0, 0, 0, -1, 1, 199]), 0), limit)


@BOTH_MODES
@pytest.mark.parametrize(
    ("kind", "route", "way"),
    [
        *((kind, None, "blocking") for kind in KINDS),
        *(("device", route, "blocking") for route in ("staged", "mapped")),
        *((kind, None, "stream") for kind in ("device", "virtual")),
    ],
)
def test_random_requests_agree_with_pread_and_pwrite(rig, kind, route, way, direct):
    def transfer(name, handle, base, *extent):
        if way == "blocking":
            return getattr(rig.lib, name)(handle, base, *extent)
        io = rig.lib.enqueue(f"{name}Async", handle, base, 0, *extent)
        rig.cuda.synchronize()
        return io.result

    rig.env(GPUDIO_CHUNK_SIZE="256KiB", **({"GPUDIO_ROUTE": route} if route else {}))
    choose, room = random.Random(f"{kind}{route}{way}{direct}"), 3 * MIB
    file, memory = bytearray(noise(2 * MIB + 777)), bytearray(noise(room, 1))
    path, buffer = rig.file(file), rig.buffer(room, kind).put(bytes(memory))
    handle, moved = rig.handle(path, os.O_RDWR | direct), {"read": 0, "write": 0}
    for step in range(int(os.environ.get("TEST_STEPS", 60))):
        if step == 30:
            assert rig.lib.BufRegister(buffer.address, room, 0) == 0
        if step % 7 == 0:
            rig.evict(path)
        at, start = near_a_boundary(choose, len(file) + 9000), near_a_boundary(choose, room - 1)
        size = near_a_boundary(choose, room - start)
        inner = choose.choice([0, start])
        arguments = handle, buffer.address + inner, size, at, start - inner
        if choose.random() < 0.6:
            data = file[at : at + size]
            assert transfer("Read", *arguments) == len(data), arguments
            memory[start : start + len(data)] = data
            moved["read"] += len(data)
            same(buffer.get(), memory)
        else:
            assert transfer("Write", *arguments) == size, arguments
            if size:
                file = file.ljust(at, b"\0")
                file[at : at + size] = memory[start : start + size]
            moved["write"] += size
            same(path.read_bytes(), file)
    for direction, total in moved.items():
        assert sum(rig.lib.routes(direction, handle).values()) == total
        if kind != "managed":
            assert rig.lib.gpu_bytes(direction, handle) == (total if kind in GPU_KINDS else 0)
    if kind == "device" and (forced := os.environ.get("GPUDIO_ROUTE", "auto")) != "auto":
        assert forced in rig.lib.routes("read", handle)


@BOTH_MODES
@pytest.mark.parametrize("cold", [False, True], ids=["cached", "cold"])
@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_read_is_short_only_at_the_end_and_touches_nothing_past_it(rig, kind, cold, direct):
    buffer = rig.buffer(6 * MIB, kind)
    for length in (0, 1, 10_000, MIB, 4 * MIB + 1):
        data = noise(length)
        path = rig.file(data)
        handle = rig.handle(path, os.O_RDONLY | direct)
        for at in (0, 4096, length, 2**62):
            buffer.clear()
            if cold:
                rig.evict(path)
            assert rig.lib.Read(handle, buffer.address, 6 * MIB, at, 0) == len(data[at:])
            buffer.holds(data[at:])


def test_a_long_cached_read_arrives_whole_in_its_double_pieces(rig):
    rig.env(GPUDIO_THREADS=8)
    data, buffer = noise(257 * MIB + 5), rig.buffer(257 * MIB + 9)
    assert rig.lib.Read(rig.handle(data), buffer.address, len(data), 3, 1) == len(data) - 3
    buffer.holds(data[3:], 1)


def test_a_read_of_more_than_2_gib_is_whole(rig):
    if os.environ.get("TEST_LARGE") != "1":
        pytest.skip("takes 5 GiB of memory; set TEST_LARGE=1")
    size, path = (4 << 30) + 5, rig.file()
    with path.open("r+b") as file:
        file.seek(size - 3)
        file.write(b"end")
    address = rig.cuda.alloc(size)
    assert rig.lib.Read(rig.handle(path), address, size, 0, 0) == size
    assert rig.cuda.download(address + size - 4, 4) == b"\0end"


@BOTH_MODES
def test_holes_and_offsets_past_4_gib(rig, direct):
    path, far, data = rig.file(), (5 << 30) + 3, noise(5000)
    handle, buffer = rig.handle(path, os.O_RDWR | direct), rig.buffer(3 * MIB).put(data)
    assert rig.lib.Write(handle, buffer.address, len(data), far, 0) == len(data)
    buffer.clear()
    assert rig.lib.Read(handle, buffer.address, 3 * MIB, far - 2 * MIB, 0) == 2 * MIB + len(data)
    buffer.holds(bytes(2 * MIB) + data)


def test_size_zero_gives_zero_and_bad_arguments_an_error(rig):
    path, buffer = rig.file(b"data"), rig.buffer(16)
    handle = rig.handle(path)
    for call in (rig.lib.Read, rig.lib.Write):
        assert call(handle, buffer.address, 0, 99, 0) == call(handle, 0, 0, 0, 0) == 0
        assert call(handle, 0, 1, 0, 0) == -5022
        for extent in ((1, -1, 0), (1, 0, -1), (2**63, 0, 0), (2, 2**63 - 1, 0)):
            assert call(handle, buffer.address, *extent) == -5022
        assert call(handle, 2**64 - 2, 4, 0, 0) < 0
        # No memory lies here.
        assert call(handle, 4096, 4, 0, 0) < 0
    buffer.holds(b"")
    assert path.read_bytes() == b"data"


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize("size", [199, 9001])
def test_threads_write_neighbouring_ranges_through_one_direct_descriptor(rig, kind, size):
    count, path = 400, rig.file()
    data = noise(count * size)
    buffer, fd = rig.buffer(len(data), kind).put(data), rig.open(path, os.O_WRONLY | os.O_DIRECT)
    handle = rig.lib.register(fd)

    def write(thread):
        for at in range(thread * size, len(data), 8 * size):
            assert rig.lib.Write(handle, buffer.address, size, at, at) == size

    in_threads(8, write)
    os.fsync(fd)
    same(path.read_bytes(), data)
    rig.evict(path)
    same(path.read_bytes(), data)


def test_sixteen_threads_share_a_handle_and_the_smallest_pool(rig):
    rig.env(GPUDIO_MAX_PINNED="4MiB")
    data, buffer = noise(32 * MIB), rig.buffer(32 * MIB)
    handle = rig.handle(data)

    def read(thread):
        at = thread * 2 * MIB
        for size in [4 * KIB] * 16 + [64 * KIB] * 7 + [1536 * KIB]:
            assert rig.lib.Read(handle, buffer.address, size, at, at) == size
            at += size

    in_threads(16, read)
    buffer.holds(data)
    assert rig.lib.gpu_bytes("read") == len(data)
    if rig.on_standin:
        assert rig.cuda.get("pinned_peak") + rig.cuda.get("registered_peak") <= 4 * MIB


def test_a_first_small_read_pins_little(rig):
    rig.needs_standin()
    rig.check_read(4 * KIB)
    assert rig.cuda.get("pinned_peak") <= 4 * MIB


@BOTH_MODES
def test_reads_see_what_others_have_written_since(rig, direct):
    path, buffer = rig.file(), rig.buffer(5 * MIB)
    handle = rig.handle(path, os.O_RDONLY | direct)
    for seed, length in enumerate((100, 4 * MIB, 4 * MIB, MIB + 1)):
        path.write_bytes(data := noise(length, seed))
        buffer.clear()
        assert rig.lib.Read(handle, buffer.address, 5 * MIB, 0, 0) == length
        buffer.holds(data)


@pytest.mark.parametrize("route", ["staged", "mapped"])
def test_a_file_cut_during_a_read_never_yields_bytes_that_it_did_not_hold(rig, route):
    rig.env(GPUDIO_ROUTE=route)
    data, buffer = noise(8 * MIB), rig.buffer(8 * MIB)
    path = rig.file()
    handle = rig.handle(path)
    for step in range(12):
        path.write_bytes(data)
        buffer.clear()
        cutter = threading.Timer(step * 0.0005, os.truncate, (path, MIB))
        cutter.start()
        count = rig.lib.Read(handle, buffer.address, len(data), 0, 0)
        cutter.join()
        assert count >= MIB
        same(buffer.get()[:count], data[:count])


def test_a_file_cut_and_filled_again_while_it_is_pinned_is_read_again(rig):
    """A GPU would copy the pages that were cut off, which hold bytes that the file never did."""
    rig.env(GPUDIO_ROUTE="mapped", GPUDIO_THREADS=1, CUDA_STANDIN_QUEUES=1)
    rig.needs_standin()
    data, buffer, kept = noise(4 * MIB), rig.buffer(4 * MIB), MIB + 5
    fd = rig.open(rig.file(data))
    handle = rig.lib.register(fd)
    # With one hardware queue, the copy waits behind the held stream.
    with ThreadPoolExecutor() as pool, rig.held(rig.cuda.stream()):
        count = pool.submit(rig.lib.Read, handle, buffer.address, len(data), 0, 0)
        wait_until(lambda: rig.cuda.get("registered_bytes") >= len(data))
        os.ftruncate(fd, kept)
        os.pwrite(fd, data[kept:], kept)
    assert (count.result(), rig.lib.routes("read")) == (len(data), {"staged": len(data)})
    buffer.holds(data)


def test_blocking_calls_do_not_wait_for_the_default_stream(rig):
    data, buffer = noise(3 * MIB), rig.buffer(3 * MIB)
    handle = rig.handle(data)
    with rig.held(0):
        for size in (100, len(data)):
            assert rig.lib.Read(handle, buffer.address, size, 0, 0) == size
            assert rig.lib.Write(handle, buffer.address, size, len(data), 0) == size
    buffer.holds(data)


@pytest.mark.parametrize("route", ["staged", "mapped"])
def test_no_call_waits_for_a_long_running_kernel(rig, route):
    rig.env(GPUDIO_ROUTE=route, GPUDIO_MAX_PINNED="8MiB")
    data, buffer = noise(24 * MIB), rig.buffer(24 * MIB)
    with rig.held(rig.cuda.stream()):
        handle = rig.handle(data)
        assert rig.lib.BufRegister(buffer.address, len(data), 0) == 0
        for _ in range(2):
            assert rig.lib.Read(handle, buffer.address, len(data), 0, 0) == len(data)
        assert rig.lib.BufDeregister(buffer.address) == 0
        rig.lib.HandleDeregister(handle)
        assert rig.lib.DriverClose() == 0
    buffer.holds(data)


@BOTH_MODES
@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_write_that_does_not_fit_fails_with_its_errno(rig, kind, direct):
    handle, buffer = rig.handle(b"", os.O_RDWR | direct), rig.buffer(6 * MIB, kind)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * MIB + 4096, -1))
    result = rig.lib.Write(handle, buffer.address, 6 * MIB, 0, 0)
    assert (result, ctypes.get_errno()) == (-1, errno.EFBIG)
    assert rig.lib.Write(handle, buffer.address, MIB, 0, 0) == MIB


@BOTH_MODES
def test_vectors_mix_kinds_of_memory(rig, direct):
    sizes = [5, 0, 2 * MIB + 1, 4096, 70_000, 333]
    data, path = noise(sum(sizes)), rig.file()
    handle = rig.handle(path, os.O_RDWR | direct)
    buffers = [rig.buffer(size + 1, kind) for size, kind in zip(sizes, KINDS, strict=True)]
    segments = [(buffer.address, buffer.size - 1) for buffer in buffers]
    parts = [data[sum(sizes[:index]) :][:size] for index, size in enumerate(sizes)]
    for buffer, part in zip(buffers, parts, strict=True):
        buffer.put(part)
    assert rig.lib.vector("Writev", handle, segments, 9) == len(data)
    same(path.read_bytes(), bytes(9) + data)

    for length in (len(data), MIB):
        os.truncate(path, 9 + length)
        for buffer in buffers:
            buffer.clear()
        assert rig.lib.vector("Readv", handle, segments, 9) == length
        same(b"".join(each.get()[:-1] for each in buffers), data[:length].ljust(len(data), GUARD))


def test_bad_vectors_are_refused(rig):
    handle, buffer = rig.handle(noise(100)), rig.buffer(10)
    good = (buffer.address, 10)
    assert rig.lib.vector("Readv", handle, [], 0) == 0
    assert rig.lib.vector("Readv", handle, [good], 0, flags=1) == -5022
    assert rig.lib.vector("Readv", handle, [good, (0, 1)], 0) == -5022
    assert rig.lib.vector("Readv", handle, [good, (buffer.address, 2**63 - 5)], 0) == -5022
    assert rig.lib.Readv(handle, 0, 1, 0, 0) == -5022
    assert rig.lib.vector("Writev", 1, [good], 0) == -5027
    buffer.holds(b"")


@BOTH_MODES
@pytest.mark.parametrize("sync", [os.O_SYNC, os.O_DSYNC], ids=["sync", "dsync"])
def test_every_byte_of_a_synchronous_write_is_written_synchronously(rig, sync, direct):
    storage, buffer = rig.storage(), rig.buffer(9 * MIB)
    handle = rig.handle(b"", os.O_RDWR | sync | direct)
    for size in (199, 9 * MIB):
        assert rig.lib.Write(handle, buffer.address, size, 7, 0) == size
    assert storage.storage_synced_bytes() == 199 + 9 * MIB


@pytest.mark.parametrize("mode", [os.O_RDWR, os.O_WRONLY], ids=["both", "write"])
@pytest.mark.parametrize("place", ["buffered", "direct", "tmpfs"])
def test_large_neighbouring_writes_by_many_workers(rig, place, mode):
    rig.env(GPUDIO_THREADS=6)
    size = 9 * MIB + 777
    data = noise(3 * size)
    buffer, memory = rig.buffer(len(data)).put(data), os.memfd_create("tmpfs")
    path = rig.folder / f"/proc/self/fd/{memory}" if place == "tmpfs" else rig.file()
    path.write_bytes(b"head")
    handle = rig.handle(path, mode | (os.O_DIRECT if place == "direct" else 0))
    results = in_threads(
        3, lambda n: rig.lib.Write(handle, buffer.address, size, 4 + n * size, n * size)
    )
    assert results == [size] * 3
    same(path.read_bytes(), b"head" + data)
    assert rig.lib.gpu_bytes("write") == len(data)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_small_direct_read_takes_one_block_from_the_disk_whatever_the_page_size(rig, kind):
    data, buffer = noise(4 * MIB), rig.buffer(4 * KIB, kind)
    path = rig.file(data)
    handle, offsets = rig.handle(path, os.O_RDONLY | os.O_DIRECT), range(4 * KIB, 4 * MIB, 68 * KIB)
    rig.evict(path)

    def bytes_from_disk():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for at in offsets:
            assert rig.lib.Read(handle, buffer.address, 4 * KIB, at, 0) == 4 * KIB
            buffer.holds(data[at : at + 4 * KIB])
        return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512

    # The first round also pages the library in.
    taken = min(bytes_from_disk(), bytes_from_disk())
    if taken == 0 or os.statvfs(path).f_bsize != 4 * KIB:
        pytest.skip("needs a disk with blocks of 4 KiB, whose reads the kernel counts")
    assert taken == len(offsets) * 4 * KIB


def test_read_only_memory_is_a_source_but_no_target(rig):
    data, buffer = noise(MIB), rig.buffer(MIB)
    path = rig.file(data)
    fd = rig.open(path, os.O_RDWR | os.O_DIRECT)
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    view = libc.mmap(None, MIB, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    handle = rig.lib.register(fd)
    assert rig.lib.Write(handle, view, MIB, MIB + 3, 0) == MIB
    assert rig.lib.Read(handle, buffer.address, MIB, MIB + 3, 0) == MIB
    buffer.holds(data)
    for cold in (False, True):
        if cold:
            rig.evict(path)
        assert (rig.lib.Read(handle, view, 999, MIB + 3, 1), ctypes.get_errno()) == (
            -1,
            errno.EFAULT,
        )
