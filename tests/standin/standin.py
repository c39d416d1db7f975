"""The CUDA driver through ctypes, with the stand-in's controls, for Python tests."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_int, c_int64, c_uint64

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
DEINITIALIZED = 4
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_READY = 600
NOT_PERMITTED = 800
NOT_SUPPORTED = 801
UNKNOWN = 999

GRANULARITY = 2 << 20
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CudaError(Exception):
    def __init__(self, call, status):
        super().__init__(f"{call} gave CUDA error {status}")
        self.status = status


def _widen(arguments):
    return [c_uint64(each) if isinstance(each, int) else each for each in arguments]


class Cuda:
    """Loads libcuda.so.1 and makes `gpu`'s primary context current; with None, does neither."""

    def __init__(self, gpu=0, library="libcuda.so.1"):
        self.lib = ctypes.CDLL(library)
        if gpu is not None:
            self.call("cuInit", 0)
            self.use(gpu)

    def status(self, name, *arguments):
        return getattr(self.lib, name)(*_widen(arguments))

    def call(self, name, *arguments):
        if status := self.status(name, *arguments):
            raise CudaError(name, status)

    def result(self, name, *arguments, kind=c_uint64):
        """Calls a function whose first parameter takes the result."""
        value = kind()
        self.call(name, byref(value), *arguments)
        return value.value

    def use(self, gpu):
        context = self.result("cuDevicePrimaryCtxRetain", gpu)
        self.call("cuCtxSetCurrent", context)
        self.gpu = gpu
        return context

    def attribute(self, number):
        return self.result("cuDeviceGetAttribute", number, self.gpu, kind=c_int)

    def pci_address(self):
        text = ctypes.create_string_buffer(32)
        self.call("cuDeviceGetPCIBusId", text, len(text), self.gpu)
        return text.value.decode().lower()

    def alloc(self, size):
        return self.result("cuMemAlloc_v2", size)

    def free(self, address):
        self.call("cuMemFree_v2", address)

    def alloc_pool(self, size):
        address = self.result("cuMemAllocAsync", size, 0)
        self.synchronize()
        return address

    def alloc_managed(self, size):
        return self.result("cuMemAllocManaged", size, 1)

    def alloc_pinned(self, size):
        return self.result("cuMemHostAlloc", size, 0)

    def alloc_virtual(self, size):
        """Maps a block of its own to each 2 MiB, last first, so that no two follow each other."""
        size += -size % GRANULARITY
        base = self.result("cuMemAddressReserve", size, 0, 0, 0)
        properties = (c_int * 8)(1, 0, 1, self.gpu)
        for offset in reversed(range(0, size, GRANULARITY)):
            block = self.result("cuMemCreate", GRANULARITY, properties, 0)
            self.call("cuMemMap", base + offset, GRANULARITY, 0, block, 0)
            self.call("cuMemRelease", block)
        self.call("cuMemSetAccess", base, size, (c_int * 3)(1, self.gpu, 3), 1)
        return base

    def export(self, address, size):
        """Returns a dma-buf's descriptor."""
        return self.result("cuMemGetHandleForAddressRange", address, size, 1, 0, kind=c_int)

    def upload(self, address, data):
        self.call("cuMemcpy", address, bytes(data), len(data))
        self.synchronize()

    def download(self, address, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpy", data, address, size)
        return data.raw

    def fill(self, address, byte, size):
        self.call("cuMemsetD8_v2", address, byte, size)
        self.synchronize()

    def stream(self, blocking=False):
        return self.result("cuStreamCreate", 0 if blocking else 1)

    def synchronize(self, stream=0):
        self.call("cuStreamSynchronize", stream)

    # The rest exists on the stand-in only.

    def _control(self, name, *arguments):
        function = getattr(self.lib, name)
        function.restype = c_int64
        return function(*_widen(arguments))

    def fail(self, call, nth=1, times=1, status=UNKNOWN):
        self.call("standin_fail", call.encode(), nth, times, status)

    def calls(self, call):
        return self._control("standin_calls", call.encode())

    def get(self, name):
        return self._control("standin_get", name.encode())

    def set(self, name, value):
        self.call("standin_set", name.encode(), value)

    def reset(self):
        self.lib.standin_reset()

    @contextmanager
    def held(self, stream):
        """Keeps the stream busy, as a long-running kernel would."""
        hold = self._control("standin_hold", stream)
        if not hold:
            raise CudaError("standin_hold", INVALID_HANDLE)
        try:
            yield
        finally:
            self.call("standin_release", hold)
