"""Storage and CUDA calls that fail: an error or the right bytes, and never a false success."""

import ctypes
import errno
import os
import resource
import threading
from pathlib import Path

import pytest
from binding import C, StreamIo
from rig import MIB, noise, same, wait_until

SIZES = pytest.mark.parametrize("size", [5000, 5 * MIB + 1])


def blocking(rig, direction, handle, buffer):
    return getattr(rig.lib, direction)(handle, buffer.address, buffer.size, 0, 0)


def batched(rig, direction, handle, buffer):
    batch, opcode = rig.lib.batch(1), C.CUFILE_READ if direction == "Read" else C.CUFILE_WRITE
    assert rig.lib.submit(batch, [(opcode, handle, buffer.address, buffer.size, 0, 0)]) == 0
    status, result = rig.lib.events(batch, 1)[0]
    assert status == (C.CUFILE_FAILED if result < 0 else C.CUFILE_COMPLETE)
    return result


def streamed(rig, direction, handle, buffer):
    io, cuda = StreamIo(buffer.size), rig.cuda
    error = getattr(rig.lib, f"{direction}Async")(handle, buffer.address, *io.pointers, 1)
    while cuda.status("cuStreamSynchronize", 1):
        pass
    assert error or io.result != io.UNSET
    return -error or io.result


WAYS = pytest.mark.parametrize("way", [blocking, batched, streamed])


@WAYS
@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_storage_error_anywhere_fails_the_request(rig, way, kind):
    storage = rig.storage()
    data, buffer = noise(5 * MIB + 1), rig.buffer(5 * MIB + 1, kind)
    handle = rig.handle(data)
    for direction, number in (("Read", errno.EIO), ("Write", errno.ENOSPC)):
        for offset in (0, 3 * MIB + 17, 5 * MIB):
            storage.storage_fail_at(offset, number)
            assert way(rig, direction, handle, buffer) == (-number if way is batched else -1)
            assert way is not blocking or ctypes.get_errno() == number
        storage.storage_fail_at(-1, 0)
        assert way(rig, direction, handle, buffer) == len(data)
        buffer.holds(data)


@WAYS
@pytest.mark.parametrize("kind", ["device", "host"])
def test_short_and_interrupted_system_calls_are_carried_on(rig, way, kind):
    storage = rig.storage()
    data, path = noise(3 * MIB + 1), rig.file()
    source, target = rig.buffer(len(data), kind).put(data), rig.buffer(len(data), kind)
    handle = rig.handle(path)
    storage.storage_stutter(70_001)
    assert way(rig, "Write", handle, source) == way(rig, "Read", handle, target) == len(data)
    assert storage.storage_calls() > 2 * len(data) // 70_001
    target.holds(data)
    same(path.read_bytes(), data)


@WAYS
@SIZES
@pytest.mark.parametrize(
    ("direction", "route"), [("Read", "staged"), ("Read", "mapped"), ("Write", "staged")]
)
def test_each_cuda_call_may_fail(rig, way, size, direction, route):
    rig.needs_standin()
    rig.env(GPUDIO_ROUTE=route)
    data, buffer, path, cuda = noise(size), rig.buffer(size), rig.file(), rig.cuda
    nth, failures = 0, 0
    while True:
        nth += 1 + nth // 16
        path.write_bytes(data if direction == "Read" else b"")
        buffer.clear() if direction == "Read" else buffer.put(data)
        handle, injected = rig.handle(path), cuda.get("injected_failures")
        cuda.fail("*", nth)
        result = way(rig, direction, handle, buffer)
        cuda.reset()
        if result < 0:
            failures += 1
            result = way(rig, direction, handle, buffer)
        assert result == size, nth
        same(buffer.get() if direction == "Read" else path.read_bytes(), data)
        assert rig.lib.DriverClose() == 0
        if cuda.get("injected_failures") == injected:
            break
    assert failures > 0


def test_pages_that_could_not_be_unpinned_stay_mapped(rig):
    rig.needs_standin()
    rig.env(GPUDIO_ROUTE="mapped")
    rig.cuda.fail("cuMemHostUnregister", times=0)
    # A second file at the first one's address would be taken for its pinned pages.
    for size in (MIB, 2 * MIB, MIB // 2):
        rig.check_read(size)
    wait_until(lambda: rig.cuda.calls("cuMemHostUnregister") == 3)
    assert Path("/proc/self/maps").read_text().count(f"{rig.folder}/file") == 3


@WAYS
@pytest.mark.parametrize("limit", [0, MIB // 2, 2 * MIB])
def test_io_works_with_little_or_no_pinned_memory(rig, way, limit):
    rig.needs_standin()
    rig.cuda.set("pinned_limit", limit)
    data, handle = noise(6 * MIB), rig.handle(b"")
    source, target = rig.buffer(len(data)).put(data), rig.buffer(len(data))
    assert way(rig, "Write", handle, source) == way(rig, "Read", handle, target) == len(data)
    target.holds(data)


@pytest.mark.parametrize("knob", [("READ_ONLY_REGISTER", 0), ("DRIVER_VERSION", 12020)])
def test_io_works_on_a_driver_that_lacks_a_feature(rig, knob):
    rig.needs_standin()
    rig.env(**{f"CUDA_STANDIN_{knob[0]}": knob[1]}, GPUDIO_PREFER="low-cpu", GPUDIO_MAPPED_MIN=0)
    handle, buffer, batch = rig.check_read(6 * MIB), rig.buffer(6400), rig.lib.batch(64)
    entries = [(C.CUFILE_READ, handle, buffer.address, 100, at, at) for at in range(0, 6400, 100)]
    assert rig.lib.submit(batch, entries) == 0
    assert set(rig.lib.events(batch, 64).values()) == {(C.CUFILE_COMPLETE, 100)}
    buffer.holds(noise(6 * MIB)[:6400])


def round_trip_at_odd_offsets(rig, fd):
    data = noise(5 * MIB + 1)
    source, target = rig.buffer(len(data)).put(data), rig.buffer(len(data))
    handle = rig.lib.register(fd)
    assert rig.lib.Write(handle, source.address, len(data), 3, 0) == len(data)
    assert batched(rig, "Read", handle, target) == len(data)
    target.holds(bytes(3) + data[:-3])
    assert rig.lib.gpu_bytes("read") == rig.lib.gpu_bytes("write") == len(data)


@pytest.mark.parametrize("hidden", ["/sys", "/proc", "/dev"])
def test_io_works_where_a_system_folder_is_empty(rig, hidden):
    fd = rig.open(rig.file(), os.O_RDWR | os.O_DIRECT)
    rig.needs_standin()
    rig.mount("tmpfs", hidden)
    assert rig.lib.DriverOpen() == rig.lib.ExportPCIeTopology(b"topology.json") == 0
    round_trip_at_odd_offsets(rig, fd)
    assert rig.lib.DriverClose() == 0
    for open_before in (0, 1, 2, fd):
        os.fstat(open_before)


def test_io_works_with_no_descriptor_to_spare(rig):
    rig.needs_standin()
    fd = rig.open(rig.file(), os.O_RDWR | os.O_DIRECT)
    rig.buffer(1)
    assert rig.lib.DriverOpen() == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    round_trip_at_odd_offsets(rig, fd)


def test_io_works_when_no_thread_can_be_started(rig):
    fd = rig.open(rig.file(), os.O_RDWR | os.O_DIRECT)
    assert rig.lib.DriverOpen() == 0
    host, data = rig.buffer(5 * MIB + 1, "host"), noise(5 * MIB + 1)
    if os.geteuid() == 0:
        os.setuid(65534)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
    with pytest.raises(RuntimeError):
        threading.Thread().start()
    handle = rig.lib.register(fd)
    assert blocking(rig, "Write", handle, host.put(data)) == len(data)
    host.clear()
    assert batched(rig, "Read", handle, host) == len(data)
    host.holds(data)


def test_a_stream_request_fails_rather_than_hangs_when_no_thread_can_be_started(rig):
    rig.needs_standin()
    handle, buffer, stream = rig.handle(noise(MIB)), rig.buffer(MIB), rig.stream()
    # The driver starts its own threads on first use.
    with rig.held(stream):
        pass
    rig.cuda.synchronize(stream)
    if os.geteuid() == 0:
        os.setuid(65534)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
    read = rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, MIB)
    rig.cuda.synchronize(stream)
    assert read.result < 0 and read.result != read.UNSET
    # NVIDIA's library does its part with no thread of ours.
    if os.environ.get("GPUDIO_ROUTE") != "nvidia":
        buffer.holds(b"")
