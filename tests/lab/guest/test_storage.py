"""Each storage stack goes direct, or falls back for the true reason; QEMU's log is the witness."""

import json
import os
import subprocess

import pytest
from client import BLOCK, KIB, MIB, Session, cold_file, disk_bytes, uncache
from dma_trace import Meter
from stacks import DIRECT, FALLBACK, OPT_IN, Stacks, run

SIZE = 2 * MIB
DIRECTLY, STAGED = {"direct": SIZE}, {"staged": SIZE}


@pytest.fixture
def stacks():
    with Stacks() as stacks:
        yield stacks


def enable(path, *flags):
    return subprocess.run(["gpudio", "enable", "--gpu", "0", *flags, path]).returncode


def exchange(path, rng):
    """Reads and overwrites the start of `path`. Gives the routes, the reasons and the peer DMA."""
    old, new = rng.randbytes(SIZE), rng.randbytes(SIZE)
    cold_file(path, old)
    (told,) = json.loads(run("gpudio", "--json", "explain", "--gpu", 0, path))["gpus"]
    with Session() as session:
        file, buffer, meter = session.open(path), session.buffer(SIZE), Meter()
        assert file.read(buffer, SIZE) == SIZE
        assert session.cuda.download(buffer, SIZE) == old
        assert ([told["route"]], told["reason"]) == (
            [*file.routes("read")],
            min(file.reasons(), default=None),
        )
        session.cuda.upload(buffer, new)
        uncache(file.fd)
        assert file.write(buffer, SIZE) == SIZE
        assert disk_bytes(path, SIZE) == new
        return file.routes("read"), file.routes("write"), file.reasons(), meter.bytes()


@pytest.mark.parametrize("name", DIRECT)
def test_direct(stacks, rng, name):
    folder = DIRECT[name](stacks)
    assert enable(folder) == 0
    assert exchange(folder / "file", rng) == (DIRECTLY, DIRECTLY, set(), 2 * SIZE)


def test_a_volume_is_served_only_while_enabled(stacks, rng):
    folder = stacks.ext4(*stacks.disks("spare"))
    refused = (STAGED, STAGED, {"not_enabled"}, 0)
    assert exchange(folder / "file", rng) == refused
    assert enable(folder) == 0
    assert exchange(folder / "file", rng)[0] == DIRECTLY
    run("gpudio", "disable", folder)
    assert exchange(folder / "file", rng) == refused


def test_a_raw_device_is_proved_for_reading_and_vouched_for_writing(stacks, rng):
    (disk,) = stacks.disks("big")
    cold_file(disk, rng.randbytes(16 * MIB))
    assert enable(disk) == 0
    assert exchange(disk, rng) == (DIRECTLY, STAGED, {"enabled_read_only"}, SIZE)
    with open("/sys/kernel/gpudio/enable", "w") as control:
        control.write(f"{os.environ['LAB_GPUS'].split()[0]} {disk}")
    assert exchange(disk, rng) == (DIRECTLY, DIRECTLY, set(), 2 * SIZE)


@pytest.mark.parametrize("name", OPT_IN)
def test_direct_by_explicit_flag(stacks, rng, name):
    build, flag, reason = OPT_IN[name]
    folder = build(stacks)
    mirror = flag == "--mirror-writes"
    if mirror:
        assert enable(folder) == 0
        assert exchange(folder / "file", rng) == (DIRECTLY, STAGED, {reason}, SIZE)
    else:
        assert enable(folder) == 1
        read, write, reasons, dma = exchange(folder / "file", rng)
        assert (read, write, dma) == (STAGED, STAGED, 0)
        assert reasons in ({reason}, {"not_enabled"})
    assert enable(folder, flag) == 0
    copies = 2 if mirror else 1
    assert exchange(folder / "file", rng) == (DIRECTLY, DIRECTLY, set(), (1 + copies) * SIZE)
    # Or the next volume with this number would find a lapsed verdict.
    run("gpudio", "disable", folder)


@pytest.mark.parametrize("name", FALLBACK)
def test_fallback(stacks, rng, name):
    build, reason = FALLBACK[name]
    folder = build(stacks)
    assert enable(folder, "--mirror-writes", "--lvm", "--nvmeof") == 1
    assert exchange(folder / "file", rng) == (STAGED, STAGED, {reason}, 0)


@pytest.mark.parametrize("name", ["ext4", "xfs"])
def test_holes_and_preallocated_ranges_read_as_zeros(stacks, rng, name):
    folder = DIRECT[name](stacks)
    assert enable(folder) == 0
    expected = bytearray(SIZE)
    pieces = [(0, BLOCK), (300 * KIB, 64 * KIB), (MIB + 64 * KIB, 128 * KIB)]
    with Session() as session:
        file, buffer = session.open(folder / "sparse"), session.buffer(SIZE)
        os.ftruncate(file.fd, SIZE)
        os.posix_fallocate(file.fd, MIB, MIB // 2)
        for offset, size in pieces:
            expected[offset : offset + size] = data = rng.randbytes(size)
            os.pwrite(file.fd, data, offset)
        uncache(file.fd)
        session.cuda.fill(buffer, 0xAA, SIZE)
        meter = Meter()
        assert file.read(buffer, SIZE) == SIZE
        assert session.cuda.download(buffer, SIZE) == expected
        # Only what the drive moved counts as direct.
        assert file.routes("read")["direct"] == meter.bytes() == sum(size for _, size in pieces)
        assert file.reasons() == {"hole"}
