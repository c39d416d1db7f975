"""What a test works with. Nothing is loaded until the test's own process asks for it."""

import ctypes
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import pytest
from binding import LIBRARY, PROGRAMS, ROOT, CuFile

sys.path.insert(0, str(ROOT / "tests/standin"))
from standin import Cuda

TIME_LIMIT = float(os.environ.get("TEST_TIME_LIMIT", 120))
KIB, MIB = 1 << 10, 1 << 20
NOBODY = 65534
GUARD = b"\x5a"
GPU_KINDS = ["device", "pool", "virtual", "managed"]
KINDS = [*GPU_KINDS, "pinned", "host"]


def noise(size, seed=0):
    """Random bytes whose period is no multiple of any block size."""
    return (random.Random(seed).randbytes(min(size, 300_007)) * (size // 300_007 + 1))[:size]


def same(actual, expected):
    """Compares bytes, without a diff of megabytes."""
    if actual != expected:
        first = len(os.path.commonprefix([bytes(actual), bytes(expected)]))
        found, wanted = (bytes(each[first : first + 8]).hex() for each in (actual, expected))
        pytest.fail(f"{len(actual)} and {len(expected)} bytes differ at {first}: {found}, {wanted}")


def in_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def forked(function, *arguments):
    """Starts a call in a child. The result is a function that waits for it to succeed."""
    warnings.simplefilter("ignore", DeprecationWarning)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(int(TIME_LIMIT * 5 / 6))
            function(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)

    def wait():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0

    return wait


def wait_until(condition):
    """The test's own time limit ends a wait that is in vain."""
    while not condition():
        time.sleep(0.002)


class Buffer:
    """Memory of one kind, filled with guard bytes."""

    def __init__(self, rig, size, kind):
        self.size = size
        if kind == "host":
            self.memory = ctypes.create_string_buffer(size)
            self.address = ctypes.addressof(self.memory)
        else:
            allocate = "alloc" if kind == "device" else f"alloc_{kind}"
            self.address = getattr(rig.cuda, allocate)(size)
        self.cuda = rig.cuda if kind in GPU_KINDS else None
        self.clear()

    def clear(self):
        (self.cuda.fill if self.cuda else ctypes.memset)(self.address, GUARD[0], self.size)

    def put(self, data, offset=0):
        if not self.cuda:
            ctypes.memmove(self.address + offset, data, len(data))
        elif data:
            self.cuda.upload(self.address + offset, data)
        return self

    def get(self):
        return (self.cuda.download if self.cuda else ctypes.string_at)(self.address, self.size)

    def holds(self, data, offset=0):
        """Checks the data, and that nothing else was touched."""
        same(self.get(), (GUARD * offset + data).ljust(self.size, GUARD))


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self._names = itertools.count()

    @cached_property
    def lib(self):
        return CuFile()

    @cached_property
    def cuda(self):
        return Cuda()

    @cached_property
    def on_standin(self):
        return hasattr(ctypes.CDLL("libcuda.so.1"), "standin_get")

    def needs_standin(self):
        if not self.on_standin:
            pytest.skip("needs the stand-in driver's controls")

    def storage(self):
        """Puts storage.c between the library and the system's reads and writes."""
        assert "lib" not in vars(self), "too late: the library is bound to libc"
        self.env(GPUDIO_IO_URING="0", GPUDIO_ROUTE="staged")
        return ctypes.CDLL(str(PROGRAMS / "storage.so"), os.RTLD_DEEPBIND)

    def env(self, **variables):
        os.environ.update({name: str(value) for name, value in variables.items()})

    def configure(self, settings):
        text = settings if isinstance(settings, str) else json.dumps(settings)
        (self.folder / "cufile.json").write_text(text)

    def file(self, data=b""):
        path = self.folder / f"file{next(self._names)}"
        path.write_bytes(data)
        return path

    def open(self, path, flags=os.O_RDWR):
        try:
            return os.open(path, flags)
        except OSError as error:
            if flags & os.O_DIRECT:
                pytest.skip(f"no O_DIRECT in {self.folder}: {error}")
            raise

    def handle(self, source, flags=os.O_RDWR):
        """A handle for a path, or for a new file with these bytes."""
        path = self.file(source) if isinstance(source, bytes) else source
        return self.lib.register(self.open(path, flags))

    def buffer(self, size, kind="device"):
        return Buffer(self, size, kind)

    def evict(self, path):
        """Drops the file from the page cache."""
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def mount(self, kind, folder, options=""):
        """Mounts a file system that only this process sees."""
        libc, new_mounts, private_tree = ctypes.CDLL(None), 0x20000, 0x44000
        if libc.unshare(new_mounts) or libc.mount(None, b"/", None, private_tree, None):
            pytest.skip("needs a mount namespace of its own")
        if libc.mount(b"none", os.fsencode(folder), kind.encode(), 0, options.encode()):
            pytest.skip(f"cannot mount {kind} on {folder}")

    def check_read(self, size=100_000):
        """One whole read into GPU memory; gives its handle."""
        data, buffer = noise(size), self.buffer(size + 1)
        handle = self.handle(data)
        assert self.lib.Read(handle, buffer.address, size, 0, 0) == size
        buffer.holds(data)
        assert self.lib.gpu_bytes("read", handle) == size
        return handle

    def stream(self):
        """An unregistered stream, in a context that already has the library's kernel."""
        stream = self.cuda.stream()
        assert self.lib.StreamRegister(stream, 0) == self.lib.StreamDeregister(stream) == 0
        return stream

    @contextmanager
    def held(self, stream):
        """Keeps a stream busy."""
        if self.on_standin:
            with self.cuda.held(stream):
                yield
            return
        flag = ctypes.c_uint32.from_address(self.cuda.alloc_pinned(4))
        flag.value = 0
        self.cuda.call("cuStreamWaitValue32_v2", stream, ctypes.addressof(flag), 1, 0)
        try:
            yield
        finally:
            flag.value = 1

    def run(self, program, *arguments):
        """Runs one of the C programs on our library."""
        search = filter(None, [str(LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")])
        environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(search)}
        command = [PROGRAMS / program, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)
