"""Kinds of GPU memory, GPUs that keep it to themselves, and memory that changes owner."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from client import BLOCK, MIB, Session, cold_file
from test_sharing import SIZE, round_trip


@pytest.mark.parametrize(
    ("kind", "route", "reasons"),
    [
        ("virtual", "direct", set()),
        ("pool", "relay", {"not_exportable"}),
        ("managed", "relay", {"not_exportable"}),
    ],
)
def test_kinds_of_memory(folder, rng, kind, route, reasons):
    data = rng.randbytes(SIZE)
    with Session() as session:
        file = session.open(cold_file(folder / "file", data))
        buffer = session.register(getattr(session.cuda, f"alloc_{kind}")(SIZE), SIZE)
        assert file.read(buffer, SIZE) == SIZE
        assert session.cuda.download(buffer, SIZE) == data
        assert (file.routes("read"), file.reasons()) == ({route: SIZE}, reasons)


def test_a_gpu_that_will_not_export_is_named(folder, rng):
    result = round_trip(folder, rng, "env", "CUDA_STANDIN_EXPORT=0")
    assert result == ({"staged": SIZE}, {"staged": SIZE}, ["gpu_no_export"], 0)


def test_memory_outside_the_bar_is_named(folder, rng):
    result = round_trip(folder, rng, "env", "CUDA_STANDIN_OUTSIDE_BAR=1")
    assert result == ({"staged": SIZE}, {"staged": SIZE}, ["outside_bar"], 0)


def test_an_export_that_failed_for_lack_of_memory_is_tried_again(folder, rng):
    data, out_of_memory = rng.randbytes(SIZE), 2
    with Session() as session:
        file = session.open(cold_file(folder / "file", data), os.O_RDONLY | os.O_DIRECT)
        session.cuda.fail("cuMemGetHandleForAddressRange", status=out_of_memory)
        buffer = session.buffer(SIZE)
        deadline = time.monotonic() + 60
        while "direct" not in file.routes("read"):
            assert time.monotonic() < deadline
            assert file.read(buffer, SIZE) == SIZE
        assert session.cuda.download(buffer, SIZE) == data
        assert file.reasons() <= {"export_failed"}


def test_a_failed_copy_from_the_relay_buffer_fails_one_entry_of_a_batch(folder, rng):
    size, count = 4096, 8
    path = cold_file(folder / "file", rng.randbytes(size * count))
    with Session(route="relay") as session:
        file, buffer = session.open(path, os.O_RDONLY | os.O_DIRECT), session.buffer(size * count)
        # The first failure is that of all copies together, and the second that of the first alone.
        session.cuda.fail("cuMemcpyDtoDAsync", times=2)
        assert sorted(file.read_batch(buffer, size, count)) == [-5011] + [size] * (count - 1)
        assert file.routes("read") == {"relay": size * (count - 1)}


def test_destroyed_contexts_give_their_relay_buffers_back(folder, rng):
    gpu, used = os.environ["LAB_GPUS"].split()[0], []
    registered = Path("/sys/kernel/gpudio/gpus", gpu, "registered_bytes")
    with Session() as session:
        cuda, file = session.cuda, session.open(cold_file(folder / "file", rng.randbytes(SIZE)))
        for _ in range(6):
            context = cuda.result("cuCtxCreate_v2", 0, 0)
            assert file.read(cuda.alloc(SIZE), SIZE) == SIZE
            used.append(int(registered.read_text()))
            cuda.call("cuCtxDestroy_v2", context)
        assert file.routes("read") == {"relay": 6 * SIZE}
    assert 0 < used[-1] <= 2 * used[0]


@pytest.mark.parametrize("route", ["direct", "relay"])
def test_a_file_has_its_full_size_only_with_all_other_bytes(folder, route):
    size = 24 * MIB
    with Session() as session, ThreadPoolExecutor() as pool:
        file, buffer = session.open(folder / "file"), session.buffer(size, route == "direct")
        session.cuda.fill(buffer, 0xAA, size)
        writing = pool.submit(file.write, buffer, size)
        while os.fstat(file.fd).st_size < size and not writing.done():
            time.sleep(0.001)
        found = [os.pread(file.fd, 1, at) for at in range(size - 2 * BLOCK, 0, -MIB)]
        assert (writing.result(), set(found)) == (size, {b"\xaa"})
        assert file.routes("write") == {route: size}


def test_a_reused_address_never_reaches_the_old_memory(folder, rng):
    data = rng.randbytes(SIZE)
    with Session() as session:
        cuda, file = session.cuda, session.open(cold_file(folder / "file", data))
        buffer = session.buffer(SIZE)
        assert file.read(buffer, SIZE) == SIZE
        assert file.routes("read") == {"direct": SIZE}
        cuda.free(buffer)
        assert cuda.alloc(SIZE) == buffer
        cuda.fill(buffer, 0, SIZE)
        assert file.read(buffer, SIZE) == SIZE
        assert cuda.download(buffer, SIZE) == data


@pytest.fixture
def disk():
    """It reads 8 MiB a second."""
    disk = Path("/dev/lab/slow").resolve()
    Path("/sys/kernel/gpudio/enable").write_text(f"{os.environ['LAB_GPUS'].split()[0]} {disk}")
    return disk


@pytest.mark.parametrize(("route", "size"), [("direct", MIB), ("relay", 56 * MIB)])
def test_a_stream_request_stays_peer_to_peer_however_long_it_takes(disk, route, size):
    with Session() as session:
        file = session.open(disk, os.O_RDONLY)
        buffer = session.buffer(size, register=route == "direct")
        session.cuda.fill(buffer, 0xAA, size)
        assert file.read_in_stream(session.cuda, buffer, size) == size
        assert file.routes("read") == {route: size}
        assert session.cuda.download(buffer, size) == bytes(size)


def test_dma_in_flight_never_reaches_the_next_owner(disk):
    size = 16 * MIB

    in_flight = Path("/sys/kernel/gpudio/stats/in_flight")
    with Session() as session, ThreadPoolExecutor() as pool:
        cuda, file = session.cuda, session.open(disk, os.O_RDONLY)
        buffer = session.buffer(size)
        reading = pool.submit(file.read, buffer, size)
        while in_flight.read_text() == "0\n":
            assert not reading.done(), "the read was never seen at the disk"
            time.sleep(0.001)
        cuda.free(buffer)
        assert cuda.alloc(size) == buffer
        cuda.fill(buffer, 0xAA, size)
        reading.exception(timeout=120)
        assert cuda.download(buffer, size).count(0xAA) == size
