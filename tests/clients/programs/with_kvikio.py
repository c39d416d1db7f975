"""SOURCE EXPECTED FOLDER: copies through GPU memory with each of KvikIO's three kinds of call."""

import sys
from pathlib import Path

import kvikio
import kvikio.cufile_driver
from standin import Cuda

source, expected, folder = map(Path, sys.argv[1:])
size = source.stat().st_size
cuda = Cuda()
stream = cuda.stream()


class DeviceArray:
    def __init__(self):
        self.address = cuda.alloc(size)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }


def blocking(file, verb, array):
    return getattr(file, f"raw_{verb}")(array)


def thread_pool(file, verb, array):
    return getattr(file, f"p{verb}")(array, task_size=256 << 10).get()


def on_stream(file, verb, array):
    return getattr(file, f"raw_{verb}_async")(array, stream).check_bytes_done()


assert kvikio.cufile_driver.libcufile_version() >= (1, 18)
assert kvikio.cufile_driver.get("is_gds_available")
kvikio.stream_register(stream, 0)
for way in (blocking, thread_pool, on_stream):
    array = DeviceArray()
    kvikio.memory_register(array)
    with kvikio.CuFile(source, "r") as file:
        assert way(file, "read", array) == size
    with kvikio.CuFile(folder / way.__name__, "w") as file:
        assert way(file, "write", array) == size
    assert cuda.download(array.address, size) == expected.read_bytes()
    kvikio.memory_deregister(array)
kvikio.stream_deregister(stream)
