"""`gpudio.File` with host buffers."""

import array
import asyncio
import concurrent.futures
import contextlib
import errno
import fcntl
import io
import mmap
import os
import resource
import threading

import gpudio
import numpy as np
import pytest
from support import Moved, by_route, in_child, make_fail, noise, python, small_disk

DATA = noise(300_001)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with gpudio.File(tmp_path / "data", "r+") as opened:
        yield opened


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


class OldDLPack:
    def __init__(self, values):
        self.__dlpack__ = lambda stream: values.__dlpack__(stream=stream)
        self.__dlpack_device__ = values.__dlpack_device__


def test_importing_needs_neither_pytorch_nor_numpy_and_starts_nothing():
    result = python(
        "import gpudio, os, sys\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)\n"
        "assert len(os.listdir('/proc/self/task')) == 1\n"
        "assert 'libcuda' not in open('/proc/self/maps').read()"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(4000),
        lambda: array.array("i", bytes(4000)),
        lambda: mmap.mmap(-1, 4000),
        lambda: np.zeros((10, 50), np.float64),
        lambda: np.zeros(500, np.complex64),
        lambda: np.zeros(500, [("Offset", "<u4"), ("b", "<f4")]),
    ],
)
def test_buffer_protocol(file, make):
    buffer = make()
    assert file.read(buffer, 7) == 4000
    assert bytes(buffer) == DATA[7:4007]
    assert by_route(file.stats(), "read")["host"] == 4000


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack(file, wrap):
    values = np.zeros((4, 3, 5), np.float32)
    assert file.read(wrap(values[1:3]), 1) == 120
    assert values.tobytes() == bytes(60) + DATA[1:121] + bytes(60)
    with pytest.raises(ValueError, match="contiguous"):
        file.read(wrap(values[:, 1]))


def test_a_read_is_short_only_at_the_end_and_leaves_the_rest(file):
    buffer = bytearray(b"x" * 100)
    assert file.read(buffer, len(DATA) - 10, buffer_offset=5) == 10
    assert buffer == b"x" * 5 + DATA[-10:] + b"x" * 85
    assert file.read(buffer, len(DATA) + 1) == 0
    assert file.read(bytearray()) == 0


def test_writes(tmp_path):
    path = tmp_path / "new"
    with Moved("write") as moved, gpudio.File(path, "x") as file:
        assert file.write(b"abcdef", 3, size=2, buffer_offset=1) == 2
        file.write_async(DATA, 5)  # Closing waits for it.
    assert path.read_bytes() == b"\0\0\0bc" + DATA
    assert moved.host == 2 + len(DATA)
    with pytest.raises(FileExistsError):
        gpudio.File(path, "x")
    with gpudio.File(path, "w") as file:
        file.sync()
    assert path.read_bytes() == b""


def test_batches(file):
    buffer = bytearray(30)
    offsets = np.array([200, 5, len(DATA) - 4])
    assert file.read_batch(buffer, offsets, 10).result() == [10, 10, 4]
    assert buffer == DATA[200:210] + DATA[5:15] + DATA[-4:] + bytes(6)
    assert file.read_batch(buffer, [], 10).result() == []
    assert file.write_batch(b"aabbb", [4, 0], [2, 3]).result() == [2, 3]
    assert os.pread(file.fileno(), 6, 0) == b"bbb" + DATA[3:4] + b"aa"


@pytest.mark.parametrize("dtype", [None, "int64", ">i4", "uint16", "uint64", "object"])
def test_a_batch_takes_lists_and_arrays(file, dtype):
    offsets, sizes = [(n * 7919) % 60_000 for n in range(2000)], [n % 90 for n in range(2000)]
    given = [np.array(values * 2, dtype)[:2000] if dtype else values for values in (offsets, sizes)]
    buffer = bytearray(sum(sizes))
    assert file.read_batch(buffer, *given).result() == sizes
    assert buffer == b"".join(DATA[at : at + n] for at, n in zip(offsets, sizes, strict=True))


@pytest.mark.parametrize(
    ("offsets", "sizes", "error", "text"),
    [
        (np.array([1, -2]), 1, ValueError, "offset is -2"),
        (np.array([2**63], "uint64"), 1, ValueError, "between 0 and"),
        ([1], np.int64(-1), ValueError, "size is -1"),
        ([1, 2], [1], ValueError, "2 offsets but 1 sizes"),
        ([1, 2], 6, ValueError, "6 bytes at 6 do not fit"),
        ([1, 2], [1, 2**63 - 1], ValueError, "do not fit"),
        ([2**63 - 1], 2, gpudio.Error, "invalid"),
        (np.array([1.0]), 1, TypeError, "integer"),
        (np.zeros((2, 2), int), 1, TypeError, "integer"),
    ],
)
def test_a_bad_batch_is_refused_at_once(file, offsets, sizes, error, text):
    buffer = bytearray(10)
    with pytest.raises(error, match=text):
        file.read_batch(buffer, offsets, sizes)
    assert buffer == bytes(10)


def test_a_forked_child_gathers_from_its_parents_file(file):
    def gather():
        buffer = bytearray(1000)
        file.read_batch(buffer, range(0, 100_000, 1000), 10).result()
        assert buffer == b"".join(DATA[at : at + 10] for at in range(0, 100_000, 1000))

    def where_the_kernel_may_not_copy():
        make_fail(["process_vm"], errno.EPERM)
        gather()
        gather()
        file.close()

    gather()
    assert in_child(gather) == in_child(where_the_kernel_may_not_copy) == 0


def test_closing_after_a_batch_gives_up_the_lock(file):
    fcntl.flock(file.fileno(), fcntl.LOCK_EX)
    file.read_batch(bytearray(1000), range(0, 100_000, 1000), 10).result()
    file.close()
    with open(file.path) as again:
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_many_files(tmp_path):
    contents = {"empty": b"", "naïve name": DATA, os.fsdecode(b"\xff"): DATA[:5]}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / name for name in ["missing", *contents, "pipe", "."]]
    assert gpudio.file_sizes(paths)[1:4] == [0, len(DATA), 5]
    buffer = bytearray(len(DATA) + 8)
    missing, *places, pipe, folder = gpudio.read_files(buffer, paths, align=4)
    assert places == [(0, 0), (0, len(DATA)), (len(DATA) + 3, 5)]
    assert buffer == DATA + bytes(3) + DATA[:5]
    assert (type(missing), missing.filename) == (FileNotFoundError, str(paths[0]))
    assert type(folder) is IsADirectoryError and "not a regular file" in str(pipe)
    with pytest.raises(ValueError, match="do not fit in the buffer"):
        gpudio.read_files(bytearray(len(DATA)), paths)
    with pytest.raises(TypeError, match="pass a list"):
        gpudio.read_files(buffer, paths[1])
    with pytest.raises(ValueError, match="URL"):
        gpudio.file_sizes(["s3://bucket/key"])


def test_many_files_need_few_descriptors(tmp_path):
    paths = [tmp_path / str(number) for number in range(3000)]
    for number, path in enumerate(paths):
        path.write_bytes(DATA[number * 100 :][:100])

    def read():
        spare = 2 * min(len(os.sched_getaffinity(0)), 16)
        os.closerange(3, 1024)
        resource.setrlimit(resource.RLIMIT_NOFILE, (4 * spare + 8,) * 2)
        _held = [os.dup(0) for _ in range(3 * spare)]
        buffer = bytearray(300_000)
        assert gpudio.read_files(buffer, paths) == [(at, 100) for at in range(0, 300_000, 100)]
        assert buffer == DATA[:300_000]

    assert in_child(read) == 0


def test_a_future_completes_although_its_waiter_was_interrupted(file, monkeypatch):
    succeed, interrupted = gpudio._futures.BatchFuture._succeed, []

    def succeed_unless_waiting(future, result):
        if threading.current_thread() is threading.main_thread():
            interrupted.append(future)
            raise KeyboardInterrupt
        succeed(future, result)

    monkeypatch.setattr(gpudio._futures.BatchFuture, "_succeed", succeed_unless_waiting)
    for _ in range(200):
        future = file.read_async(bytearray(len(DATA)))
        with contextlib.suppress(KeyboardInterrupt):
            future.result()
        assert future.result(timeout=60) == len(DATA)
    if not interrupted:
        pytest.skip("no read was quick enough for its waiter to complete it")


def test_futures_work_with_the_standard_library(file):
    buffers = [bytearray(1000) for _ in range(200)]
    futures = [file.read_async(buffer, 1000 * n) for n, buffer in enumerate(buffers)]
    assert not concurrent.futures.wait(futures, 60).not_done
    assert b"".join(buffers) == DATA[:200_000]

    async def read():
        return await asyncio.wrap_future(file.read_async(bytearray(9)))

    assert asyncio.run(read()) == 9


def test_a_buffer_is_free_once_its_future_is_done(file):
    buffer = bytearray(1)
    for _ in range(200):
        file.read_async(buffer).result()
        buffer.append(0)  # Raises BufferError while anything holds the memory.


def test_a_write_that_nobody_waits_for_ends_before_the_process(tmp_path):
    code = "import gpudio, sys; gpudio.File(sys.argv[1], 'w').write_async(b'x' * (32 << 20))"
    result = python(code, tmp_path / "out")
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "out").read_bytes() == b"x" * (32 << 20)


def test_a_forked_child_can_use_the_file(file):
    assert file.read_async(bytearray(5)).result() == 5

    def child():
        buffer = bytearray(5)
        assert file.read_async(buffer, 1).result(60) == 5 and buffer == DATA[1:6]

    assert in_child(child) == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda f: f.read(b"abc"), ValueError, "read-only"),
        (lambda f: f.read(OnlyDLPack(np.frombuffer(b"abc", "u1"))), ValueError, "read-only"),
        (lambda f: f.read([1, 2]), TypeError, "not a buffer"),
        (lambda f: f.read(np.array([None, 1])), TypeError, "Python objects"),
        (lambda f: f.read(np.zeros((3, 4)).T), ValueError, "contiguous"),
        (lambda f: f.read(bytearray(4), -1), ValueError, "offset is -1"),
        (lambda f: f.read(bytearray(4), 2**64), ValueError, "offset"),
        (lambda f: f.read(bytearray(4), 1.5), TypeError, "integer"),
        (lambda f: f.read(bytearray(4), size=5), ValueError, "do not fit"),
        (lambda f: f.read(bytearray(4), buffer_offset=5), ValueError, "do not fit"),
        (lambda f: f.read_batch(bytearray(4), [0, 0], 3), ValueError, "do not fit"),
        (lambda f: f.read_batch(bytearray(4), [0, 0], [1]), ValueError, "2 offsets but 1"),
        (lambda f: gpudio.File(f.path).write(b"a"), io.UnsupportedOperation, "for reading"),
        (lambda f: gpudio.File(f.path, "a"), ValueError, "invalid mode"),
        (lambda f: gpudio.File("memory://b/x", "w"), ValueError, "is a URL"),
        (lambda f: gpudio.File(f.path + "x"), FileNotFoundError, "datax"),
        (lambda f: gpudio.File(os.path.dirname(f.path)), IsADirectoryError, "regular file"),
        (lambda f: (f.close(), f.read(bytearray(1))), ValueError, "closed"),
    ],
)
def test_bad_arguments(file, call, error, words):
    with pytest.raises(error, match=words):
        call(file)


def test_a_pipe_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="regular file"):
        gpudio.File(tmp_path / "pipe")


def test_a_full_disk_is_an_oserror(tmp_path):
    with small_disk(tmp_path, 1 << 16), gpudio.File(tmp_path / "out", "w") as file:
        for write in (file.write, lambda data: file.write_async(data).result()):
            with pytest.raises(OSError) as failure:
                write(DATA)
            assert (failure.value.errno, failure.value.filename) == (errno.ENOSPC, file.path)


def test_a_bad_setting_is_named():
    result = python("import gpudio; gpudio.stats()", GPUDIO_ROUTE="scenic")
    assert "gpudio.Error" in result.stderr and "GPUDIO_ROUTE" in result.stderr


def test_closing_leaks_no_descriptor(file):
    file.read_async(bytearray(9)).result()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(100):
        with gpudio.File(file.path) as again:
            again.read_async(bytearray(9)).result()
    assert len(os.listdir("/proc/self/fd")) <= before + 1  # The last one may still be closing.
