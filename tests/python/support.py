"""What the Python tests share."""

import ctypes
import os
import random
import traceback
from contextlib import contextmanager

import gpudio
import pytest

GPU_ROUTES = ("direct", "relay", "mapped", "staged")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def by_route(stats, direction):
    return {route: count["bytes"] for route, count in stats[direction]["routes"].items()}


class Moved:
    """The bytes that the engine moved in one direction while a `with` block ran."""

    def __init__(self, direction):
        self.direction = direction

    def __enter__(self):
        self.before = by_route(gpudio.stats(), self.direction)
        return self

    def __exit__(self, *_):
        after = by_route(gpudio.stats(), self.direction)
        self.host = after["host"] - self.before["host"]
        self.gpu = sum(after[route] - self.before[route] for route in GPU_ROUTES)

    def on(self, device):
        return self.host if device == "cpu" else self.gpu


def in_child(function):
    """Runs `function` in a forked child, and returns its exit code, or minus its signal."""
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(function() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@contextmanager
def small_disk(folder, size):
    """Mounts a tmpfs of `size` bytes on `folder`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=%d" % size):
        pytest.skip(f"cannot mount a tmpfs: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        libc.umount2(bytes(folder), 2)  # MNT_DETACH
