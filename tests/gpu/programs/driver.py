"""The CUDA driver through ctypes: each kind of memory, streams, and the kernels of kernels.cu."""

import ctypes
import os
import struct
import time
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
_cuda = ctypes.CDLL("libcuda.so.1")
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def widened(arguments):
    """ctypes would pass a Python int as a C int."""
    return [ctypes.c_int64(one) if isinstance(one, int) else one for one in arguments]


def call(name, *arguments):
    status = getattr(_cuda, name)(*widened(arguments))
    assert status == 0, f"{name} gave {status}"


def make(name, *arguments):
    """Calls a function whose first argument is its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))


def current_context():
    return make("cuCtxGetCurrent")


def new_stream():
    return make("cuStreamCreate", 1)  # non-blocking


def _pool(size):
    stream = new_stream()
    address = make("cuMemAllocAsync", size, stream)
    call("cuStreamSynchronize", stream)
    return address


def _virtual(size):
    """One range of addresses over separate 16 MiB allocations."""
    chunk = 16 * MIB
    size = -(-size // chunk) * chunk
    pinned_on_gpu_0 = struct.pack("iiii16x", 1, 0, 1, 0)
    read_write_by_gpu_0 = struct.pack("iii", 1, 0, 3)
    address = make("cuMemAddressReserve", size, 0, 0, 0)
    for start in range(address, address + size, chunk):
        call("cuMemMap", start, chunk, 0, make("cuMemCreate", chunk, pinned_on_gpu_0, 0), 0)
    call("cuMemSetAccess", address, size, read_write_by_gpu_0, 1)
    return address


ALLOCATORS = {
    "device": lambda size: make("cuMemAlloc_v2", size),
    "pool": _pool,
    "virtual": _virtual,
    "managed": lambda size: make("cuMemAllocManaged", size, 1),
    "pinned": lambda size: make("cuMemHostAlloc", size, 0),
    "pageable": lambda size: _libc.malloc(ctypes.c_size_t(size)),
}


class Buffer:
    def __init__(self, size, kind="device"):
        self.size, self.address = size, ALLOCATORS[kind](size)
        self._on_host = kind in ("pinned", "pageable")

    def upload(self, data):
        if self._on_host:
            ctypes.memmove(self.address, data, len(data))
        else:
            call("cuMemcpyHtoD_v2", self.address, data, len(data))
            call("cuCtxSynchronize")
        return self

    def download(self):
        if self._on_host:
            return ctypes.string_at(self.address, self.size)
        data = ctypes.create_string_buffer(self.size)
        call("cuMemcpyDtoH_v2", data, self.address, self.size)
        return data.raw


class Kernels:
    """Loads every kernel at once: loading one later would wait for those that run."""

    def __init__(self):
        module = make("cuModuleLoadData", Path(os.environ["KERNELS_PTX"]).read_bytes() + b"\0")
        self._spin = make("cuModuleGetFunction", module, b"spin")
        self._add = make("cuModuleGetFunction", module, b"add")
        self._flags = (ctypes.c_uint32 * 3).from_address(ALLOCATORS["pinned"](4096))

    @staticmethod
    def _launch(function, blocks, threads, stream, *arguments):
        values = widened(arguments)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)

    def add(self, stream, target, source, amount, delay_ms=0):
        arguments = target.address, source.address, source.size, amount, delay_ms * 10**6
        self._launch(self._add, 32, 256, stream, *arguments)

    @contextmanager
    def spinning(self, stream, limit_s=15):
        """Keeps a kernel running on `stream`, and fails if the body had to wait for its end."""
        flags = self._flags
        flags[:] = 0, 0, 0
        self._launch(self._spin, 1, 1, stream, ctypes.addressof(flags), limit_s * 10**9)
        while not flags[1]:
            _cuda.cuStreamQuery(ctypes.c_void_p(stream))
            time.sleep(0.001)
        try:
            yield
            assert not flags[2], f"a call waited for the running kernel, for {limit_s} s"
        finally:
            flags[0] = 1
        call("cuStreamSynchronize", stream)


def added(data, amount):
    """What Kernels.add makes of `data`."""
    return data.translate(bytes((byte + amount) % 256 for byte in range(256)))


def assert_same(found, expected, what):
    if found != expected:
        assert len(found) == len(expected), f"{what}: {len(found)} bytes, not {len(expected)}"
        pages = range(0, len(found), 4096)
        bad = [at for at in pages if found[at : at + 4096] != expected[at : at + 4096]]
        raise AssertionError(f"{what}: {len(bad)} pages differ, from {bad[0]} to {bad[-1]}")
