"""`gpudio.File` loses nothing in silence: as a file object, at close, at exit, or in callbacks."""

import concurrent.futures
import errno
import gzip
import io
import multiprocessing
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import gpudio
import numpy as np
import pytest
from support import in_child, make_fail, needs_call_numbers, noise, python, small_disk

DATA = noise(1 << 17)
VALUES = np.arange(50_000)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, VALUES),
        lambda file: pickle.dump(VALUES, file),
        lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
        lambda file: [file.write(part) for part in (b"head", b"body")],
        lambda file: [file.write_async(part) for part in (b"head", b"body")],
    ],
)
def test_code_that_expects_a_position_is_refused(path, save):
    with gpudio.File(path, "w") as file, pytest.raises(io.UnsupportedOperation, match="offset="):
        save(file)


def test_a_missing_offset_still_means_zero(path):
    with gpudio.File(path, "w") as file:
        file.write(b"body", 4)
        with pytest.raises(TypeError):
            file.write("not a buffer")
        file.write(b"head")
        file.write(b"H", 0)
        for _ in range(2):
            buffer = bytearray(8)
            assert file.read(buffer) == 8 and buffer == b"Headbody"
    with gpudio.File(path, "w") as file:
        pickle.dump({"step": 3}, file)  # A small pickle is one write.
    assert pickle.loads(path.read_bytes()) == {"step": 3}


@needs_call_numbers
def test_an_error_at_close_is_raised(path):
    def child():
        file = gpudio.File(path, "w")
        make_fail(["close"], errno.EDQUOT, file.fileno())
        with pytest.raises(OSError) as failure, file:
            file.write(DATA)
        assert (failure.value.errno, failure.value.filename) == (errno.EDQUOT, str(path))
        assert file.closed
        file.close()

    assert in_child(child) == 0


@pytest.mark.parametrize("end", [gpudio.File.close, gpudio.File.sync])
@pytest.mark.parametrize("done", [False, True])
def test_a_failed_write_that_nobody_asked_about_is_raised_once(tmp_path, end, done):
    with small_disk(tmp_path, 1 << 16), gpudio.File(tmp_path / "out", "w") as file:
        future = file.write_async(DATA)
        if done:
            concurrent.futures.wait([future])
        with pytest.raises(OSError, match="No space left"):
            end(file)
        assert future.exception().errno == errno.ENOSPC


WORKER = """
import multiprocessing, sys, gpudio

def work():
    file = gpudio.File(sys.argv[1], "w")
    first = file.write_async(b"a" * (32 << 20), 0)
    first.add_done_callback(lambda _: file.write_async(b"b" * (8 << 20), 32 << 20))

if sys.argv[2] == "worker":
    gpudio.File("/proc/self/exe").read_async(bytearray(1)).result()
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
else:
    work()
"""


@pytest.mark.parametrize("process", ["main", "worker"])
def test_writes_in_flight_end_before_their_process(path, process):
    result = python(WORKER, path, process)
    assert (result.returncode, result.stderr) == (0, "")
    assert path.read_bytes() == b"a" * (32 << 20) + b"b" * (8 << 20)


@pytest.mark.parametrize("process", ["main", "worker"])
def test_a_failed_write_is_reported_at_exit(tmp_path, process):
    with small_disk(tmp_path, 1 << 16):
        assert "No space left" in python(WORKER, tmp_path / "out", process).stderr


def test_a_write_from_an_exit_handler_arrives(path):
    code = (
        "import atexit, sys\n"
        "atexit.register(lambda: file.write_async(b'x' * (32 << 20)))\n"
        "import gpudio\n"
        "file = gpudio.File(sys.argv[1], 'w')\n"
    )
    assert python(code, path).stderr == ""
    assert path.read_bytes() == b"x" * (32 << 20)


def test_futures_need_no_new_thread(path):
    code = (
        "import sys, threading, gpudio\n"
        "def refuse(_): raise RuntimeError('as Python 3.12 does in exit handlers')\n"
        "threading.Thread.start = refuse\n"
        "file = gpudio.File(sys.argv[1], 'w')\n"
        "file.write_async(b'abc').add_done_callback(lambda future: print(future.result()))\n"
        "print(file.read_async(bytearray(2)).result())\n"
    )
    assert python(code, path).stdout == "3\n2\n"


def call_back(file, callback):
    """Has `callback` called for a read, and never by this thread."""
    caller, taken = threading.current_thread(), threading.Event()

    def elsewhere(future):
        if threading.current_thread() is not caller:
            taken.set()
            callback(future)
        else:
            too_late.append(True)

    while not taken.is_set():
        too_late = []
        file.read_async(bytearray(len(DATA))).add_done_callback(elsewhere)
        assert too_late or taken.wait(30)


@pytest.mark.parametrize("kind", ["exits", "blocks"])
def test_a_callback_stops_neither_futures_nor_callbacks(path, kind):
    release, later = threading.Event(), threading.Event()
    with gpudio.File(path) as file:
        call_back(file, lambda _: sys.exit(1) if kind == "exits" else release.wait())
        assert file.read_async(bytearray(7)).result(30) == 7
        call_back(file, lambda _: later.set())
        assert later.wait(30)
    release.set()


def test_a_callback_may_wait_for_another_future(path):
    count = concurrent.futures.Future()
    with gpudio.File(path) as file:
        call_back(file, lambda _: count.set_result(file.read_async(bytearray(7)).result()))
        assert count.result(30) == 7


def test_callbacks_take_turns(path):
    caller, running, crowds = threading.current_thread(), [], []

    def callback(_):
        if threading.current_thread() is not caller:
            running.append(True)
            time.sleep(0.001)
            crowds.append(len(running))
            running.pop()

    with gpudio.File(path) as file:
        for _ in range(50):
            file.read_async(bytearray(len(DATA))).add_done_callback(callback)
        call_back(file, callback)
    assert set(crowds) == {1}


def test_a_spawned_worker_gets_the_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with gpudio.File(Path("new"), "x") as file:
        file.write(b"head")
        monkeypatch.chdir("/")
        worker = multiprocessing.get_context("spawn").Process(target=file.write, args=(b"body", 4))
        worker.start()
        worker.join()
        with pickle.loads(pickle.dumps(file)) as copy, pytest.raises(io.UnsupportedOperation):
            copy.write(b"head")
    assert worker.exitcode == 0 and path.with_name("new").read_bytes() == b"headbody"
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(file)


@pytest.mark.parametrize("mode", ["r", "r+", "w"])
def test_a_pickled_file_keeps_its_mode_and_data(path, mode):
    with gpudio.File(path, mode) as file:
        os.truncate(path, 9)
        with pickle.loads(pickle.dumps(file)) as copy:
            assert (copy.mode, copy.read(bytearray(99))) == (mode, 9)
