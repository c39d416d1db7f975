"""A shared host: several GPUs, a BAR that is short, plain users and containers."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from client import CHECKOUT, MIB, Session, cold_file, disk_bytes
from dma_trace import Meter
from stacks import run

SIZE = 4 * MIB
MODULE = Path("/sys/kernel/gpudio")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]
ROUND_TRIP = ["python3", Path(__file__).with_name("round_trip.py")]


def registered_bytes():
    return sum(int(path.read_text()) for path in MODULE.glob("gpus/*/registered_bytes"))


@pytest.fixture
def byte_limit():
    limit = MODULE / "limits/max_registered_bytes"
    usual = limit.read_text()
    yield lambda size: limit.write_text(str(size))
    limit.write_text(usual)


def test_two_gpus_at_once(folder, rng):
    contents = [rng.randbytes(SIZE) for _ in range(2)]
    together = threading.Barrier(2, timeout=60)

    def copy(gpu, source, target, buffer):
        session.cuda.use(gpu)
        for offset in range(0, SIZE, MIB):
            together.wait()
            assert source.read(buffer, MIB, offset, offset) == MIB
            assert target.write(buffer, MIB, offset, offset) == MIB

    with Session() as session, ThreadPoolExecutor() as pool:
        jobs = []
        for gpu, data in enumerate(contents):
            session.cuda.use(gpu)
            source = session.open(cold_file(folder / f"source{gpu}", data))
            jobs.append((gpu, source, session.open(folder / f"copy{gpu}"), session.buffer(SIZE)))
        meter = Meter()
        for done in [pool.submit(copy, *job) for job in jobs]:
            done.result()
        for gpu, source, target, _ in jobs:
            assert source.routes("read") == target.routes("write") == {"direct": SIZE}
            assert meter.bytes(gpu) == 2 * SIZE
            assert disk_bytes(folder / f"copy{gpu}") == contents[gpu]


@pytest.mark.parametrize("limited_by", ["process", "module"])
def test_a_buffer_larger_than_the_bar_budget(folder, rng, byte_limit, limited_by):
    size, budget = 48 * MIB, 16 * MIB
    settings = {"max_registered": budget} if limited_by == "process" else {}
    if limited_by == "module":
        byte_limit(budget)
    data = rng.randbytes(SIZE + 1) * 12
    with Session(**settings) as session:
        source = session.open(cold_file(folder / "source", data[:size]))
        target, buffer, meter = session.open(folder / "copy"), session.buffer(size), Meter()
        assert source.read(buffer, size) == target.write(buffer, size) == size
        assert set(source.routes("read")) <= {"direct", "relay"}
        assert source.reasons() == {"over_budget" if settings else "bytes_limit"}
        assert meter.bytes() == 2 * size
    assert disk_bytes(folder / "copy") == data[:size]
    assert registered_bytes() == 0


def test_two_processes_past_the_bar_budget(folder, rng, byte_limit):
    byte_limit(SIZE + MIB)
    with Session() as session:
        file = session.open(cold_file(folder / "held", bytes(SIZE)))
        assert file.read(session.buffer(SIZE), SIZE) == SIZE
        assert file.routes("read") == {"direct": SIZE}
        read, _, reasons, _ = round_trip(folder, rng)
        assert "direct" not in read and "bytes_limit" in reasons
    assert round_trip(folder, rng)[0] == {"direct": SIZE}


def round_trip(folder, rng, *wrapper):
    data = rng.randbytes(SIZE)
    folder.chmod(0o777)
    cold_file(folder / "source", data).chmod(0o444)
    environment = {name: value for name, value in os.environ.items() if name != "LAB_TRACE"}
    meter = Meter()
    report = json.loads(
        run(*wrapper, *ROUND_TRIP, folder / "source", folder / "copy", env=environment)
    )
    assert disk_bytes(folder / "copy") == data
    return report["read"], report["write"], report["reasons"], meter.bytes()


def container(*paths):
    """A plain user in namespaces of its own, who sees no more than its programs and `paths`."""
    namespaces = ["unshare", "--mount", "--pid", "--net", "--fork"]
    visible = ["/usr", CHECKOUT, "/run/standin", "/mnt/nvme", *paths]
    return [*namespaces, Path(__file__).with_name("container"), *visible, "--", *NOBODY]


def test_a_plain_user_goes_direct(folder, rng):
    assert round_trip(folder, rng, *NOBODY) == ({"direct": SIZE}, {"direct": SIZE}, [], 2 * SIZE)


def test_a_container_needs_only_the_node(folder, rng):
    result = round_trip(folder, rng, *container("/dev/gpudio"))
    assert result == ({"direct": SIZE}, {"direct": SIZE}, [], 2 * SIZE)


def test_a_container_without_the_node_is_told_so(folder, rng):
    result = round_trip(folder, rng, *container("/sys"))
    assert result == ({"staged": SIZE}, {"staged": SIZE}, ["node_missing"], 0)
