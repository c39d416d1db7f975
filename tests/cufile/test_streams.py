"""Reads and writes in stream order."""

import os
import threading
from ctypes import byref, c_void_p

import pytest
from binding import StreamIo
from rig import KIB, KINDS, MIB, noise, same, wait_until

NOT_READY = 600


@pytest.mark.parametrize("kind", KINDS)
def test_io_waits_for_the_stream_and_the_stream_for_it(rig, kind):
    lib, cuda, size = rig.lib, rig.cuda, 2 * MIB + 3
    data, path, stream = noise(size), rig.file(), rig.stream()
    first, last = rig.buffer(size).put(data), rig.buffer(size)
    source, target = rig.buffer(size, kind), rig.buffer(size, kind)
    handle, pageable = rig.handle(path), kind == "host"
    with rig.held(stream):
        # A copy with pageable memory would wait for the stream.
        if pageable:
            source.put(data)
        else:
            cuda.call("cuMemcpyAsync", source.address, first.address, size, stream)
        write = lib.enqueue("WriteAsync", handle, source.address, stream, size, 5)
        read = lib.enqueue("ReadAsync", handle, target.address, stream, size, 5)
        if not pageable:
            cuda.call("cuMemcpyAsync", last.address, target.address, size, stream)
        assert (write.result, read.result, path.stat().st_size) == (write.UNSET, read.UNSET, 0)
    cuda.synchronize(stream)
    assert (write.result, read.result) == (size, size)
    (target if pageable else last).holds(data)
    same(path.read_bytes(), bytes(5) + data)
    assert sum(lib.routes("read", handle).values()) == size


@pytest.mark.parametrize("stream", [0, 1, 2, "blocking"], ids=["null", "legacy", "thread", "own"])
def test_default_and_blocking_streams_work(rig, stream):
    stream = rig.cuda.stream(blocking=True) if stream == "blocking" else stream
    data, buffer = noise(3 * MIB), rig.buffer(4 * MIB)
    io = rig.lib.enqueue("ReadAsync", rig.handle(data), buffer.address, stream, 4 * MIB)
    rig.cuda.synchronize(stream)
    assert io.result == len(data)
    buffer.holds(data)


@pytest.mark.parametrize("flags", [None, 0, 1, 2, 4, 7, 15])
def test_flags_say_which_arguments_are_read_at_the_call(rig, flags):
    data, buffer, stream = noise(64 * KIB), rig.buffer(64 * KIB), rig.cuda.stream()
    handle = rig.handle(data)
    assert rig.lib.StreamRegister(stream, 7) == rig.lib.StreamDeregister(stream) == 0
    if flags is not None:
        assert rig.lib.StreamRegister(stream, flags) == 0
    old, new = (8192, 4096, 12288), (4096, 16384, 0)
    with rig.held(stream):
        io = rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, *old)
        io.values[:3] = new
    rig.cuda.synchronize(stream)
    fixed = [(flags or 0) & bit for bit in (4, 2, 1)]
    size, at, start = (old[index] if fixed[index] else new[index] for index in range(3))
    assert io.result == size
    buffer.holds(data[at : at + size], start)


def test_a_size_may_grow_or_come_from_an_earlier_result(rig):
    lib, data, buffer, stream = rig.lib, noise(3 * MIB), rig.buffer(4 * MIB), rig.stream()
    source, copy, write = rig.handle(data), rig.file(), StreamIo(0)
    with rig.held(stream):
        read = lib.enqueue("ReadAsync", source, buffer.address, stream, 1)
        read.values[0] = 4 * MIB
        pointers = read.pointers[3], *write.pointers[1:]
        assert lib.WriteAsync(rig.handle(copy), buffer.address, *pointers, stream) == 0
    rig.cuda.synchronize(stream)
    assert (read.result, write.result) == (len(data), len(data))
    same(copy.read_bytes(), data)


@pytest.mark.parametrize("direct", [0, os.O_DIRECT], ids=["buffered", "direct"])
def test_1024_queued_pairs_run_in_order(rig, direct):
    lib, size, count, stream = rig.lib, 4 * KIB, 1024, rig.cuda.stream()
    data = noise(size * count)
    source, target = rig.buffer(len(data)).put(data), rig.buffer(len(data))
    handle, ios = rig.handle(b"", os.O_RDWR | direct), []
    for at in range(0, len(data), size):
        ios.append(lib.enqueue("WriteAsync", handle, source.address, stream, size, 0, at))
        ios.append(lib.enqueue("ReadAsync", handle, target.address, stream, size, 0, at))
    rig.cuda.synchronize(stream)
    assert {io.result for io in ios} == {size}
    target.holds(data)


def test_reads_of_64_mib(rig):
    data, buffer, stream = noise(64 * MIB + 1), rig.buffer(64 * MIB), rig.cuda.stream()
    handle = rig.handle(data)
    ios = [
        rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, 64 * MIB, n) for n in (0, 1)
    ]
    rig.cuda.synchronize(stream)
    assert [io.result for io in ios] == [64 * MIB] * 2
    buffer.holds(data[1:])
    assert rig.lib.gpu_bytes("read") == 128 * MIB


def test_eight_streams_wait_for_slow_storage_together(rig):
    storage = rig.storage()
    data, buffer = noise(8 * 4096), rig.buffer(8 * 4096)
    path = rig.file(data)
    handle, streams = rig.handle(path), [rig.cuda.stream() for _ in range(8)]
    rig.evict(path)
    storage.storage_hold(1)
    ios = [
        rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, 4096, n * 4096, n * 4096)
        for n, stream in enumerate(streams)
    ]
    storage.storage_await(8)
    assert {rig.cuda.status("cuStreamQuery", stream) for stream in streams} == {NOT_READY}
    storage.storage_hold(0)
    for stream in streams:
        rig.cuda.synchronize(stream)
    assert {io.result for io in ios} == {4096}
    buffer.holds(data)


def test_32_streams_that_share_one_hardware_queue_all_finish(rig):
    rig.env(CUDA_DEVICE_MAX_CONNECTIONS=1, CUDA_STANDIN_QUEUES=1)
    size = 300 * KIB
    data, buffer, path = noise(32 * size), rig.buffer(32 * size), rig.file()
    source, copy, streams = (
        rig.handle(data),
        rig.handle(path),
        [rig.cuda.stream() for _ in range(32)],
    )
    ios = [
        rig.lib.enqueue(name, handle, buffer.address, stream, size, n * size, n * size)
        for name, handle in (("ReadAsync", source), ("WriteAsync", copy))
        for n, stream in enumerate(streams)
    ]
    for stream in streams:
        rig.cuda.synchronize(stream)
    assert {io.result for io in ios} == {size}
    same(path.read_bytes(), data)


def test_a_held_stream_delays_no_other_io(rig):
    lib, data, buffer = rig.lib, noise(2 * MIB), rig.buffer(2 * MIB)
    handle, slow, quick = rig.handle(data), rig.stream(), rig.stream()
    with rig.held(slow):
        # NVIDIA's driver blocks the caller at 55.
        waiting = [lib.enqueue("ReadAsync", handle, buffer.address, slow, MIB) for _ in range(48)]
        io = lib.enqueue("ReadAsync", handle, buffer.address, quick, 2 * MIB)
        rig.cuda.synchronize(quick)
        assert io.result == lib.Read(handle, buffer.address, 2 * MIB, 0, 0) == 2 * MIB
    rig.cuda.synchronize(slow)
    assert {io.result for io in waiting} == {MIB}


def test_a_failed_operation_reports_and_the_stream_goes_on(rig):
    lib, data, buffer, stream = rig.lib, noise(100), rig.buffer(100), rig.cuda.stream()
    handle, base = rig.handle(data, os.O_RDONLY), buffer.address
    assert lib.ReadAsync(handle + 1, base, *StreamIo(1).pointers, stream) == 5027
    assert lib.ReadAsync(handle, base, *StreamIo(1).pointers[:3], 0, stream) == 5022
    assert lib.StreamRegister(stream, 16) == lib.StreamDeregister(stream) == 5022
    ios = [
        lib.enqueue("WriteAsync", handle, base, stream, 10),
        lib.enqueue("ReadAsync", handle, base, stream, 10, -1),
        lib.enqueue("ReadAsync", handle, base, stream, 10, 0, 1 << 30),
        lib.enqueue("ReadAsync", handle, base, stream, 0),
        lib.enqueue("ReadAsync", handle, base, stream, 100),
    ]
    rig.cuda.synchronize(stream)
    assert [io.result for io in ios] == [-1, -5022, -5014, 0, 100]
    buffer.holds(data)


@pytest.mark.parametrize("ending", ["HandleDeregister", "DriverClose"])
def test_a_queued_read_never_reaches_the_next_file_with_that_descriptor(rig, ending):
    lib, buffer, stream = rig.lib, rig.buffer(100), rig.stream()
    fd = rig.open(rig.file())
    handle = lib.register(fd)
    with rig.held(stream):
        io = lib.enqueue("ReadAsync", handle, buffer.address, stream, 100)
        getattr(lib, ending)(handle)
        os.dup2(rig.open(rig.file(b"secret")), fd)
    rig.cuda.synchronize(stream)
    assert io.result == -5027
    buffer.holds(b"")


@pytest.mark.parametrize("ending", ["HandleDeregister", "DriverClose"])
def test_a_handle_outlives_its_queued_writes(rig, ending):
    lib, path, stream, seen = rig.lib, rig.file(), rig.stream(), []
    handle, buffer = rig.handle(path), rig.buffer(8).put(b"precious")

    def end():
        getattr(lib, ending)(handle)
        seen.extend([io.result, path.read_bytes()])

    with rig.held(stream):
        io = lib.enqueue("WriteAsync", handle, buffer.address, stream, 8)
        (thread := threading.Thread(target=end)).start()
        thread.join(0.3)
    thread.join()
    assert seen == [8, b"precious"]


@pytest.mark.parametrize("destroyed", [False, True], ids=["live", "destroyed"])
def test_deregistering_a_stream_waits_for_its_requests_alone(rig, destroyed):
    lib, data, path = rig.lib, noise(3 * MIB), rig.file()
    buffer, fd = rig.buffer(len(data)).put(data), rig.open(path)
    handle, stream, other = lib.register(fd), rig.stream(), rig.stream()
    assert lib.StreamRegister(stream, 0) == 0
    seen = []

    def deregister():
        seen.extend([lib.StreamDeregister(stream), io.result, path.read_bytes() == data])

    with rig.held(other):
        elsewhere = lib.enqueue("ReadAsync", handle, buffer.address, other, 1)
        with rig.held(stream):
            io = lib.enqueue("WriteAsync", handle, buffer.address, stream, len(data))
            if destroyed:
                rig.cuda.call("cuStreamDestroy_v2", stream)
            (thread := threading.Thread(target=deregister)).start()
            thread.join(0.3)
        thread.join()
        assert (seen, elsewhere.result) == ([0, len(data), True], io.UNSET)
    rig.cuda.synchronize(other)


@pytest.mark.parametrize("ending", ["faults", "is destroyed"])
def test_deregistering_a_stream_returns_if_its_context(rig, ending):
    rig.needs_standin()
    cuda, handle, illegal_address = rig.cuda, rig.handle(b"data"), 700
    context, stream = cuda.result("cuCtxCreate_v2", 0, 0), cuda.stream()
    assert rig.lib.StreamRegister(stream, 0) == 0
    cuda.set("lose_kernels", 1)
    io = rig.lib.enqueue("ReadAsync", handle, cuda.alloc(4), stream, 4)
    if ending == "faults":
        cuda.fail("cuStreamQuery", times=0, status=illegal_address)
    else:
        cuda.call("cuCtxDestroy_v2", context)
    assert (rig.lib.StreamDeregister(stream), rig.lib.DriverClose(), io.result) == (0, 0, io.UNSET)


@pytest.mark.parametrize("variable", ["CUDA_LAUNCH_BLOCKING", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"])
@pytest.mark.parametrize("kind", ["device", "host"])
def test_requests_finish_where_launches_block_or_are_replayed(rig, variable, kind):
    rig.env(**{variable: "1"})
    data, handle, stream = noise(3 * MIB + 1), rig.handle(b""), rig.cuda.stream()
    source, target = rig.buffer(len(data), kind).put(data), rig.buffer(len(data), kind)
    write = rig.lib.enqueue("WriteAsync", handle, source.address, stream, len(data))
    read = rig.lib.enqueue("ReadAsync", handle, target.address, stream, len(data))
    rig.cuda.synchronize(stream)
    assert (write.result, read.result) == (len(data), len(data))
    target.holds(data)
    if rig.on_standin:
        assert rig.cuda.calls("cuLaunchKernel") == (2 if variable == "CUDA_LAUNCH_BLOCKING" else 0)


def test_a_kernel_that_failed_to_load_is_loaded_later(rig):
    rig.needs_standin()
    handle, buffer, stream = rig.handle(b"data"), rig.buffer(4), rig.cuda.stream()
    rig.cuda.fail("cuModuleLoadData", status=2)
    for launches in (0, 1):
        io = rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, 4)
        rig.cuda.synchronize(stream)
        assert (io.result, rig.cuda.calls("cuLaunchKernel")) == (4, launches)


def test_streams_that_wait_for_each_other_share_the_smallest_pool(rig):
    rig.env(GPUDIO_MAX_PINNED="4MiB")
    data, buffer, cuda = noise(4 * MIB), rig.buffer(4 * MIB), rig.cuda
    handle, streams = rig.handle(data), [rig.stream() for _ in range(4)]
    with rig.held(streams[0]), rig.held(streams[1]), rig.held(streams[2]):
        ios = [
            rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, MIB, n * MIB, n * MIB)
            for n, stream in enumerate(streams)
        ]
        # The held streams keep all three blocks.
        cuda.synchronize(streams[3])
    for stream in streams:
        cuda.synchronize(stream)
    assert {io.result for io in ios} == {MIB}
    buffer.holds(data)


def test_a_capturing_stream_is_refused(rig):
    handle, buffer, stream = rig.handle(b"data"), rig.buffer(4), rig.cuda.stream()
    rig.cuda.call("cuStreamBeginCapture_v2", stream, 2)
    assert rig.lib.ReadAsync(handle, buffer.address, *StreamIo(4).pointers, stream) == 5038


def capture_survives_a_read(rig, handle, buffer):
    stream, relaxed = rig.cuda.stream(), 2
    rig.cuda.call("cuStreamBeginCapture_v2", stream, relaxed)
    assert rig.lib.Read(handle, buffer.address, buffer.size, 0, 0) == buffer.size
    return rig.cuda.status("cuStreamEndCapture", stream, byref(c_void_p())) == 0


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_a_staged_read_leaves_a_capture_alone(rig, size):
    rig.env(GPUDIO_ROUTE="staged")
    data, buffer = noise(size), rig.buffer(size)
    assert capture_survives_a_read(rig, rig.handle(data), buffer)
    buffer.holds(data)


def test_a_large_read_on_two_cpus_leaves_a_capture_alone(rig):
    rig.env(GPUDIO_ROUTE="")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    data = noise(256 * MIB)
    buffer, handle = rig.buffer(len(data)), rig.handle(data)
    assert capture_survives_a_read(rig, handle, buffer)
    assert rig.lib.routes("read") == {"staged": len(data)}
    buffer.holds(data)


def test_mapped_cancels_one_capture_at_most_and_says_so(rig):
    log = rig.folder / "log"
    rig.env(GPUDIO_ROUTE="mapped", CUFILE_LOGFILE_PATH=log)
    data, buffer = noise(5 * MIB), rig.buffer(5 * MIB)
    handle = rig.handle(data)
    # Unpinning may come after the read has returned.
    while capture_survives_a_read(rig, handle, buffer):
        pass
    wait_until(lambda: "cancelled a graph capture" in log.read_text())
    mapped = rig.lib.routes("read")["mapped"]
    assert capture_survives_a_read(rig, handle, buffer)
    assert rig.lib.routes("read")["mapped"] == mapped
    buffer.holds(data)


@pytest.mark.xfail(strict=True, reason="loading the library's kernel waits for the context's work")
def test_the_first_request_of_a_context_does_not_block_the_host(rig):
    rig.needs_standin()
    handle, buffer, stream = rig.handle(b"data"), rig.buffer(4), rig.cuda.stream()
    io = StreamIo(4)
    call = threading.Thread(
        target=rig.lib.ReadAsync, args=(handle, buffer.address, *io.pointers, stream)
    )
    with rig.held(stream):
        call.start()
        call.join(3)
        assert not call.is_alive()
    rig.cuda.synchronize(stream)
    assert io.result == 4


def test_queued_io_survives_a_free_that_waits_for_it(rig):
    rig.configure({"profile": {"cufile_stats": 3}})
    data, buffer, spare = noise(5 * MIB), rig.buffer(5 * MIB), rig.buffer(MIB)
    handle, stream = rig.handle(data, os.O_RDONLY), rig.stream()
    # CUDA serves no other thread while a free waits, so neither success nor failure may need it.
    free = threading.Thread(target=lambda: (rig.cuda.use(0), rig.cuda.free(spare.address)))
    with rig.held(stream):
        names = ("WriteAsync", "ReadAsync")
        ios = [rig.lib.enqueue(name, handle, buffer.address, stream, len(data)) for name in names]
        free.start()
        free.join(0.1)
    free.join()
    rig.cuda.synchronize(stream)
    assert [io.result for io in ios] == [-1, len(data)]
    buffer.holds(data)


def test_memory_without_a_context_is_copied_in_that_of_the_stream(rig):
    rig.needs_standin()
    cuda, handle, buffer = rig.cuda, rig.handle(b"data"), rig.buffer(4, "virtual")
    cuda.result("cuCtxCreate_v2", 0, 0)
    stream, retains = cuda.stream(), cuda.calls("cuDevicePrimaryCtxRetain")
    cuda.call("cuCtxSetCurrent", 0)
    cuda.call("cuCtxSetCurrent", 0)
    io = rig.lib.enqueue("ReadAsync", handle, buffer.address, stream, 4)
    cuda.synchronize(stream)
    assert (io.result, cuda.calls("cuDevicePrimaryCtxRetain")) == (4, retains)


def test_a_stream_reaches_memory_on_another_gpu(rig):
    rig.needs_standin()
    data, stream = noise(3 * MIB), rig.cuda.stream()
    rig.cuda.use(1)
    buffer = rig.buffer(len(data))
    rig.cuda.use(0)
    io = rig.lib.enqueue("ReadAsync", rig.handle(data), buffer.address, stream, len(data))
    rig.cuda.synchronize(stream)
    assert io.result == len(data)
    buffer.holds(data)
