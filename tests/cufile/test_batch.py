"""Batches."""

import ctypes
import errno
import os
import threading
import time
from pathlib import Path

import pytest
from binding import C
from rig import GUARD, KIB, KINDS, MIB, in_threads, noise, same

READ, WRITE = C.CUFILE_READ, C.CUFILE_WRITE
COMPLETE, FAILED = C.CUFILE_COMPLETE, C.CUFILE_FAILED


def tiles(opcode, handle, buffer, size, count, start=0):
    offsets = range(start, start + size * count, size)
    return [(opcode, handle, buffer.address, size, at, at) for at in offsets]


def all_complete(size, count, first=0):
    return {first + index: (COMPLETE, size) for index in range(count)}


@pytest.mark.parametrize("direct", [0, os.O_DIRECT], ids=["buffered", "direct"])
@pytest.mark.parametrize(("size", "count"), [(4 * KIB, 4096), (199, 300), (MIB + 1, 5)])
def test_a_batch_writes_and_is_reused_to_read(rig, size, count, direct):
    lib, data, path = rig.lib, noise(size * count), rig.file()
    source, target = rig.buffer(len(data)).put(data), rig.buffer(len(data) + 1)
    handle, batch = rig.handle(path, os.O_RDWR | direct), lib.batch(count)
    assert lib.submit(batch, tiles(WRITE, handle, source, size, count)) == 0
    assert lib.events(batch, count) == all_complete(size, count)
    rig.evict(path)
    assert lib.submit(batch, tiles(READ, handle, target, size, count), first_cookie=2**60) == 0
    assert lib.events(batch, count) == all_complete(size, count, 2**60)
    assert lib.events(batch, 0, 1, timeout=(0, 0)) == {}
    target.holds(data)
    same(path.read_bytes(), data)
    assert lib.gpu_bytes("read") == lib.gpu_bytes("write") == len(data)


def test_cached_neighbours_in_a_batch_share_their_reads(rig):
    def read_calls():
        return int(Path("/proc/self/io").read_text().partition("syscr:")[2].split()[0])

    if not os.path.exists("/proc/self/io"):
        pytest.skip("this kernel does not count a process's reads")
    rig.env(GPUDIO_ROUTE="staged")
    data, buffer = noise(1024 * 512), rig.buffer(1024 * 512)
    handle, batch = rig.handle(data), rig.lib.batch(1024)
    before = read_calls()
    assert rig.lib.submit(batch, tiles(READ, handle, buffer, 512, 1024)) == 0
    assert rig.lib.events(batch, 1024) == all_complete(512, 1024)
    assert read_calls() - before < 200
    buffer.holds(data)


def test_one_batch_mixes_files_kinds_of_memory_and_gpus(rig):
    buffers = [rig.buffer(9000, kind) for kind in KINDS]
    if rig.on_standin:
        rig.cuda.use(1)
        buffers.append(rig.buffer(9000))
    contents = [noise(5000 + index, index) for index in range(len(buffers))]
    pairs = list(zip(buffers, contents, strict=True))
    batch = rig.lib.batch(16)
    entries = [(READ, rig.handle(data), buffer.address, 8000, 0, 3) for buffer, data in pairs]
    assert rig.lib.submit(batch, entries) == 0
    events = rig.lib.events(batch, len(entries))
    for index, (buffer, data) in enumerate(pairs):
        assert events[index] == (COMPLETE, len(data))
        buffer.holds(data, 3)


def test_a_bad_entry_fails_alone(rig):
    data, buffer = noise(100), rig.buffer(200)
    handle, base = rig.handle(data, os.O_RDONLY), buffer.address
    cases = [
        ((READ, handle, base, 100, 0, 0), (COMPLETE, 100)),
        ((READ, 12345, base, 1, 0, 0), (FAILED, -5027)),
        ((7, handle, base, 1, 0, 0), (FAILED, -5022)),
        ((READ, handle, 0, 1, 0, 0), (FAILED, -5022)),
        ((READ, handle, base, 1, -1, 0), (FAILED, -5022)),
        ((READ, handle, base, 1 << 30, 0, 0), (FAILED, -5014)),
        ((WRITE, handle, base, 1, 0, 0), (FAILED, -errno.EBADF)),
        ((READ, handle, base, 0, 0, 0), (COMPLETE, 0)),
        ((READ, handle, base, 50, 100, 150), (COMPLETE, 0)),
        ((READ, handle, base, 50, 90, 100), (COMPLETE, 10)),
    ]
    batch = rig.lib.batch(len(cases))
    assert rig.lib.submit(batch, [entry for entry, _ in cases]) == 0
    assert rig.lib.events(batch, len(cases)) == dict(enumerate(event for _, event in cases))
    buffer.holds(data + data[90:])


@pytest.mark.parametrize("last", ["short", "failing", "outside the buffer"])
def test_each_of_many_small_cached_reads_gets_its_own_event(rig, last):
    storage, data, buffer = rig.storage(), noise(10_050), rig.buffer(10_101)
    entries = tiles(READ, rig.handle(data, os.O_RDONLY), buffer, 100, 101)
    event = (COMPLETE, 50)
    if last == "failing":
        storage.storage_fail_at(10_010, errno.EIO)
        event = (FAILED, -errno.EIO)
    elif last == "outside the buffer":
        entries[-1], event = (*entries[-1][:-1], 1 << 30), (FAILED, -5014)
    batch = rig.lib.batch(101)
    assert rig.lib.submit(batch, entries) == 0
    assert rig.lib.events(batch, 101) == all_complete(100, 100) | {100: event}
    buffer.holds(data if last == "short" else data[:10_000])


def test_capacity_and_stale_batches(rig):
    lib, buffer = rig.lib, rig.buffer(10)
    handle, batch = rig.handle(noise(10)), lib.batch(4)
    for capacity in (0, 2**32 - 1):
        assert lib.BatchIOSetUp(ctypes.byref(ctypes.c_uint64()), capacity) == 5022
    assert lib.submit(batch, tiles(READ, handle, buffer, 1, 5)) == 5022
    assert lib.submit(batch, tiles(READ, handle, buffer, 1, 3)) == 0
    assert lib.submit(batch, tiles(READ, handle, buffer, 1, 2)) == 5037
    events = lib.events(batch, 1)
    assert lib.submit(batch, tiles(READ, handle, buffer, 1, 2, 3), first_cookie=3) == 0
    # More than can ever come: the wait still ends.
    assert events | lib.events(batch, 9) == all_complete(1, 5)
    lib.BatchIODestroy(batch)
    lib.BatchIODestroy(batch)
    assert lib.submit(batch, tiles(READ, handle, buffer, 1, 1)) == lib.BatchIOCancel(batch) == 5022


def test_submit_returns_at_once_and_timeouts_hold(rig):
    storage = rig.storage()
    lib, buffer = rig.lib, rig.buffer(10)
    handle, batch = rig.handle(noise(10)), lib.batch(1)
    for patient in (None, (2**63 - 1, 999_999_999), (-5, 0), (0, -1), (0, 2**40)):
        storage.storage_hold(1)
        assert lib.submit(batch, tiles(READ, handle, buffer, 10, 1)) == 0
        assert lib.events(batch, 1, timeout=(0, 0)) == lib.events(batch, 0, 1) == {}
        started = time.monotonic()
        assert lib.events(batch, 1, timeout=(0, 20_000_000)) == {}
        assert time.monotonic() - started >= 0.02
        threading.Timer(0.02, storage.storage_hold, [0]).start()
        assert lib.events(batch, 1, timeout=patient) == all_complete(10, 1)


@pytest.mark.parametrize("ending", ["BatchIODestroy", "HandleDeregister", "DriverClose"])
def test_ending_waits_for_io_in_flight(rig, ending):
    storage = rig.storage()
    lib, data, buffer = rig.lib, noise(MIB), rig.buffer(MIB, "host")
    handle, batch = rig.handle(data), lib.batch(16)
    storage.storage_hold(1)
    assert lib.submit(batch, tiles(READ, handle, buffer, 64 * KIB, 16)) == 0
    threading.Timer(0.1, storage.storage_hold, [0]).start()
    getattr(lib, ending)(batch if ending == "BatchIODestroy" else handle)
    buffer.holds(data)


def test_cancel_drops_what_has_not_begun_and_every_entry_has_its_event(rig):
    rig.env(GPUDIO_THREADS=2)
    storage, size, count = rig.storage(), 256 * KIB, 128
    lib, data, buffer = rig.lib, noise(size * count), rig.buffer(size * count)
    handle, batch = rig.handle(data), lib.batch(count)
    storage.storage_hold(1)
    assert lib.submit(batch, tiles(READ, handle, buffer, size, count)) == 0
    storage.storage_await(1)
    threading.Timer(0.3, storage.storage_hold, [0]).start()
    assert lib.BatchIOCancel(batch) == 0

    events, memory = lib.events(batch, 0, count, timeout=(0, 0)), buffer.get()
    assert len(events) == count
    assert {status for status, _ in events.values()} == {COMPLETE, C.CUFILE_CANCELED}
    for index, (status, _) in events.items():
        part = slice(index * size, (index + 1) * size)
        same(memory[part], data[part] if status == COMPLETE else GUARD * size)
    completed = [status for status, _ in events.values()].count(COMPLETE)
    assert (lib.report()["read"]["operations"], lib.report()["read"]["errors"]) == (completed, 0)
    assert lib.submit(batch, tiles(READ, handle, buffer, size, count)) == 0
    assert lib.events(batch, count) == all_complete(size, count)


def test_a_batch_that_is_kept_full_gives_its_events_in_order(rig):
    lib, batch, refused = rig.lib, rig.lib.batch(8), (READ, 0, 0, 0, 0, 0)
    assert lib.submit(batch, [refused] * 8) == 0
    # Three at a time, so that some calls take events from both ends of the ring.
    for first in range(0, 60, 3):
        assert list(lib.events(batch, 3)) == [first, first + 1, first + 2]
        assert lib.submit(batch, [refused] * 3, first + 8) == 0


def test_several_large_batches_share_a_pool_of_one_buffer(rig):
    rig.env(GPUDIO_MAX_PINNED="4MiB", GPUDIO_CHUNK_SIZE="4MiB", GPUDIO_MAX_RELAY="1MiB")
    lib, data = rig.lib, noise(128 * MIB)
    handle, buffer = rig.handle(data), rig.buffer(len(data))

    def run(_):
        batch = lib.batch(128)
        assert lib.submit(batch, tiles(READ, handle, buffer, MIB, 128)) == 0
        assert lib.events(batch, 128) == all_complete(MIB, 128)

    in_threads(3, run)
    buffer.holds(data)
    assert lib.gpu_bytes("read") == 3 * len(data)


def test_one_entry_of_256_mib(rig):
    size, tail, path = 256 * MIB, noise(MIB), rig.file()
    with path.open("r+b") as file:
        file.seek(size - MIB)
        file.write(tail)
    buffer, batch = rig.buffer(size), rig.lib.batch(1)
    assert rig.lib.submit(batch, tiles(READ, rig.handle(path), buffer, size, 1)) == 0
    assert rig.lib.events(batch, 1) == all_complete(size, 1)
    same(rig.cuda.download(buffer.address + size - 2 * MIB, 2 * MIB), bytes(MIB) + tail)
    assert rig.lib.gpu_bytes("read") == size


@pytest.mark.parametrize("poll", [False, True], ids=["sleeping", "polling"])
def test_threads_share_a_batch_without_losing_an_event(rig, poll):
    lib, buffer = rig.lib, rig.buffer(4096)
    assert lib.DriverSetPollMode(poll, 4) == 0
    handle, batch = rig.handle(noise(4096)), lib.batch(64)

    def run(thread):
        cookies = []
        for round_ in range(50):
            first = (thread * 50 + round_) * 4
            assert lib.submit(batch, tiles(READ, handle, buffer, 512, 4), first) == 0
            wanted = len(cookies) + 4
            while missing := wanted - len(cookies):
                cookies += lib.events(batch, missing)
        return cookies

    assert sorted(sum(in_threads(4, run), [])) == list(range(800))


def test_deregistering_waits_for_no_other_files_entries(rig):
    storage = rig.storage()
    lib, fd, batch = rig.lib, rig.open(rig.file()), rig.lib.batch(2)
    quick, slow, buffer = lib.register(fd), rig.handle(b""), rig.buffer(10, "host")
    storage.storage_spare(fd)
    storage.storage_hold(1)
    assert (
        lib.submit(batch, [(WRITE, each, buffer.address, 10, 0, 0) for each in (quick, slow)]) == 0
    )
    assert lib.events(batch, 1) == all_complete(10, 1)
    lib.HandleDeregister(quick)
    storage.storage_hold(0)
    assert lib.events(batch, 1) == all_complete(10, 1, first=1)


@pytest.mark.parametrize("count", [63, 64, 301])
def test_many_threads_answer_and_count_each_small_entry_once(rig, count):
    rig.env(GPUDIO_THREADS=8, GPUDIO_MAX_PINNED="4MiB")
    lib, size = rig.lib, 4 * KIB
    # The first file ends inside the last entry but one, so the last gets nothing.
    lengths = [(count - 2) * size + 10, count * size]
    contents = [noise(length, length) for length in lengths]
    handles, batch = [rig.handle(data) for data in contents], lib.batch(2 * count)
    for turn in range(1, 21):
        buffers = [rig.buffer(count * size) for _ in handles]
        first, second = (
            tiles(READ, *pair, size, count) for pair in zip(handles, buffers, strict=True)
        )
        assert lib.submit(batch, first) == lib.submit(batch, second, count) == 0
        ends = {count - 2: (COMPLETE, 10), count - 1: (COMPLETE, 0)}
        assert lib.events(batch, 2 * count) == all_complete(size, 2 * count) | ends
        for handle, buffer, data in zip(handles, buffers, contents, strict=True):
            buffer.holds(data)
            assert lib.report(handle)["read"]["operations"] == turn * count
            assert lib.gpu_bytes("read", handle) == turn * len(data)
    assert lib.gpu_bytes("read") == 20 * sum(lengths)
