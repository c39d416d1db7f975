"""Buffered, mapped and GPU I/O, mixed at random on one file as fsx does, against a model."""

import ctypes
import mmap
import os

import pytest
from client import KIB, MIB, Session, disk_bytes, uncache
from stacks import DIRECT, Stacks, run
from test_routes import ROUNDS, number

LARGEST_FILE = MIB
LARGEST_STEP = 256 * KIB
PREALLOCATE, PUNCH_HOLE, ZERO_RANGE = 0x00, 0x03, 0x10

libc = ctypes.CDLL(None, use_errno=True)
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class Mix:
    """Each step changes the file and the model alike, or compares them."""

    def __init__(self, session, path, rng):
        self.cuda, self.rng = session.cuda, rng
        self.file = session.open(path)
        self.fd = self.file.fd
        self.buffers = [
            session.buffer(2 * LARGEST_STEP, register) for register in (True, True, False)
        ]
        self.model = bytearray()

    def grow(self, size):
        self.model += bytes(max(size - len(self.model), 0))

    def store(self, offset, data):
        self.grow(offset + len(data))
        self.model[offset : offset + len(data)] = data
        return data

    def place(self):
        return self.rng.choice(self.buffers), self.rng.choice([0, number(self.rng, LARGEST_STEP)])

    def gpu_read(self, offset, size):
        (base, at), expected = self.place(), self.model[offset : offset + size]
        self.cuda.fill(base + at, 0xAA, size)
        assert self.file.read(base, size, offset, at) == len(expected)
        assert self.cuda.download(base + at, size) == expected.ljust(size, b"\xaa")

    def gpu_write(self, offset, size):
        base, at = self.place()
        self.cuda.upload(base + at, self.store(offset, self.rng.randbytes(size)))
        assert self.file.write(base, size, offset, at) == size

    def buffered_read(self, offset, size):
        assert os.pread(self.fd, size, offset) == self.model[offset : offset + size]

    def buffered_write(self, offset, size):
        os.pwrite(self.fd, self.store(offset, self.rng.randbytes(size)), offset)

    def mapped_read(self, offset, size):
        if self.model:
            with mmap.mmap(self.fd, 0) as view:
                assert view[offset : offset + size] == self.model[offset : offset + size]

    def mapped_write(self, offset, size):
        data = self.store(offset, self.rng.randbytes(size))
        os.ftruncate(self.fd, len(self.model))
        with mmap.mmap(self.fd, 0) as view:
            view[offset : offset + size] = data

    def truncate(self, offset, _):
        self.grow(offset)
        del self.model[offset:]
        os.ftruncate(self.fd, offset)

    def allocate(self, offset, size):
        mode = self.rng.choice([PREALLOCATE, PUNCH_HOLE, ZERO_RANGE])
        assert libc.fallocate(self.fd, mode, offset, size) == 0
        if mode != PUNCH_HOLE:
            self.grow(offset + size)
        if mode != PREALLOCATE:
            self.model[offset : offset + size] = bytes(len(self.model[offset : offset + size]))

    def uncache(self, *_):
        uncache(self.fd)


STEPS = [Mix.gpu_read, Mix.gpu_write] * 4 + [Mix.buffered_read, Mix.buffered_write]
STEPS += [Mix.mapped_read, Mix.mapped_write, Mix.truncate, Mix.allocate, Mix.uncache]


# Left alone, the planner reads cached data from the cache; forced, direct I/O meets dirty pages.
@pytest.mark.parametrize("name", ["ext4", "xfs"])
def test_mix(rng, name):
    with Stacks() as stacks:
        folder = DIRECT[name](stacks)
        run("gpudio", "enable", "--gpu", 0, folder)
        for route in "auto", "direct":
            with Session(route=route) as session:
                mix = Mix(session, folder / route, rng)
                for _ in range(4 * ROUNDS):
                    step = rng.choice(STEPS)
                    offset, size = number(rng, LARGEST_FILE), number(rng, LARGEST_STEP) or 1
                    print(step.__name__, offset, size)
                    step(mix, offset, size)
                    assert os.fstat(mix.fd).st_size == len(mix.model)
                assert disk_bytes(folder / route) == mix.model
                assert "direct" in mix.file.routes("write")
                assert "direct" in mix.file.routes("read") or route == "auto"
