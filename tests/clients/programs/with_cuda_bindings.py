"""SOURCE EXPECTED FOLDER: copies through GPU memory with each kind of cuda.bindings.cufile call."""

import os
import sys
from contextlib import contextmanager
from ctypes import addressof, c_ssize_t, c_uint
from pathlib import Path

from cuda.bindings import cufile, driver

source, expected, folder = map(Path, sys.argv[1:])
data = expected.read_bytes()
size = len(data)
PART = 512 << 10
parts = [(offset, min(PART, size - offset)) for offset in range(0, size, PART)]


def checked(results):
    status, *values = results
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


@contextmanager
def opened(path, flags):
    fd = os.open(path, flags, 0o644)
    description = cufile.Descr()
    description.type = cufile.FileHandleType.OPAQUE_FD
    description.handle.fd = fd
    handle = cufile.handle_register(description.ptr)
    yield handle
    cufile.handle_deregister(handle)
    os.close(fd)


def blocking(handle, verb, buffer):
    return getattr(cufile, verb)(handle, buffer, size, 0, 0)


def vectored(handle, verb, buffer):
    vectors = cufile.IOVec(len(parts))
    for index, (offset, length) in enumerate(parts):
        vectors[index].base_ = buffer + offset
        vectors[index].len = length
    return getattr(cufile, f"{verb}v")(handle, vectors, 0)


def batch(handle, verb, buffer):
    entries = cufile.IOParams(len(parts))
    for index, (offset, length) in enumerate(parts):
        entry = entries[index]
        entry.mode = cufile.BatchMode.BATCH
        entry.opcode = getattr(cufile.Opcode, verb.upper())
        entry.fh = handle
        entry.cookie = index + 1
        entry.u.batch.dev_ptr_base = buffer
        entry.u.batch.dev_ptr_offset = entry.u.batch.file_offset = offset
        entry.u.batch.size_ = length
    identity = cufile.batch_io_set_up(len(parts))
    cufile.batch_io_submit(identity, len(parts), entries.ptr, 0)
    events, count = cufile.IOEvents(len(parts)), c_uint(len(parts))
    cufile.batch_io_get_status(identity, len(parts), addressof(count), events.ptr, 0)
    cufile.batch_io_destroy(identity)
    done = [events[index] for index in range(count.value)]
    assert sorted(event.cookie for event in done) == list(range(1, len(parts) + 1))
    assert all(event.status == cufile.Status.COMPLETE for event in done)
    return sum(event.ret for event in done)


def on_stream(handle, verb, buffer):
    stream = int(checked(driver.cuStreamCreate(1)))
    cufile.stream_register(stream, 0)
    numbers = [c_ssize_t(value) for value in (size, 0, 0, 0)]
    getattr(cufile, f"{verb}_async")(handle, buffer, *map(addressof, numbers), stream)
    checked(driver.cuStreamSynchronize(stream))
    cufile.stream_deregister(stream)
    return numbers[-1].value


def error_of(function, *arguments):
    try:
        function(*arguments)
    except cufile.cuFileError as error:
        return error.status
    return None


checked(driver.cuInit(0))
checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))

BATCH_SIZE = cufile.SizeTConfigParameter.PROPERTIES_IO_BATCHSIZE
cufile.set_parameter_size_t(BATCH_SIZE, 64)
cufile.set_stats_level(3)
cufile.driver_open()
assert cufile.get_parameter_size_t(BATCH_SIZE) == 64
assert error_of(cufile.set_parameter_size_t, BATCH_SIZE, 32) == cufile.OpError.DRIVER_ALREADY_OPEN
cufile.stats_start()

for way in (blocking, vectored, batch, on_stream):
    buffer = int(checked(driver.cuMemAlloc(size)))
    cufile.buf_register(buffer, size, 0)
    with opened(source, os.O_RDONLY) as handle:
        assert way(handle, "read", buffer) == size
    with opened(folder / way.__name__, os.O_WRONLY | os.O_CREAT) as handle:
        assert way(handle, "write", buffer) == size
    found = bytearray(size)
    checked(driver.cuMemcpyDtoH(found, buffer, size))
    assert found == data
    cufile.buf_deregister(buffer)
    assert error_of(cufile.buf_deregister, buffer) == cufile.OpError.MEMORY_NOT_REGISTERED
    checked(driver.cuMemFree(buffer))

    if way is blocking:
        stats = cufile.StatsLevel3()
        cufile.get_stats_l3(stats.ptr)
        basic = stats.detailed.basic
        assert (basic.read_ops.ok, basic.read_bytes, basic.write_bytes) == (1, size, size)
        assert sum(stats.detailed.read_size_kb_hist) == 1
        assert stats.per_gpu_stats[0].n_total_reads == 1

cufile.driver_close()
