"""use_kvikio.py blocking|stream: a CuPy array through KvikIO and back."""

import sys

import cupy
import kvikio
import numpy

data = numpy.arange(12_345_677, dtype=numpy.int32)
source, target = cupy.asarray(data), cupy.zeros(data.shape, data.dtype)
cupy.cuda.Device().synchronize()

if sys.argv[1] == "blocking":
    with kvikio.CuFile("array", "w") as file:
        assert file.write(source) == data.nbytes
    with kvikio.CuFile("array", "r") as file:
        assert file.pread(target).get() == data.nbytes
    written = expected = data
else:
    stream = cupy.cuda.Stream(non_blocking=True)
    with kvikio.CuFile("array", "w+") as file, stream:
        source += 1
        writing = file.raw_write_async(source, stream.ptr)
        reading = file.raw_read_async(target, stream.ptr)
        target += 1
        assert writing.check_bytes_done() == reading.check_bytes_done() == data.nbytes
        stream.synchronize()
    written, expected = data + 1, data + 2

assert numpy.array_equal(target.get(), expected)
assert numpy.array_equal(numpy.fromfile("array", data.dtype), written)
print(f"kvikio {kvikio.__version__} moved: read {data.nbytes} write {data.nbytes}")
