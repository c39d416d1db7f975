"""Saves that overlap, fail or are killed, for every saver."""

import functools
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed.checkpoint as dcp
from gpudio.torch import _atomic_file, _markers, _transaction, checkpoint, load_file, save_sharded
from savers import SAVERS, SUCCESSIONS, assert_only, state, step_of
from support import exit_code, fork, in_child

TRANSACTIONAL = ["sharded", "collective", "per_rank"]
RIVALS = [pair for pair in SUCCESSIONS if "file" not in pair]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


class Paused:
    """A save in a thread or a process, which waits between its data and its commit."""

    def __init__(self, saver, folder, step, kind="process", system=None):
        self._waiting, self._resumed = multiprocessing.Semaphore(0), multiprocessing.Semaphore(0)

        def save():
            threading.current_thread().pause = self._pause
            if system:
                _markers.system_id = lambda: system
            saver.save(folder, step)

        if kind == "process":
            self.pid = fork(save)
            self._join = lambda: exit_code(self.pid)
        else:
            self._join = ThreadPoolExecutor().submit(save).exception
        assert self._waiting.acquire(timeout=60)

    def _pause(self):
        self._waiting.release()
        assert self._resumed.acquire(timeout=60)

    def succeeds(self):
        self._resumed.release()
        return not self._join()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert self._join() == -signal.SIGKILL


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    close = _atomic_file.AtomicFile.close

    def pausing(output, **options):
        close(output, **options)
        if output.path.name.endswith(("metadata", ".json")):
            getattr(threading.current_thread(), "pause", lambda: None)()

    monkeypatch.setattr(_atomic_file.AtomicFile, "close", pausing)


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("empty", [True, False])
@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
@pytest.mark.parametrize("names", RIVALS, ids="-".join)
def test_the_save_that_began_last_remains(tmp_path, names, order, empty, kind):
    first, second = (SAVERS[name] for name in names)
    if not empty:
        first.save(tmp_path, 0)
    saves = {1: Paused(first, tmp_path, 1, kind), 2: Paused(second, tmp_path, 2, kind)}
    for step in order:
        assert saves[step].succeeds()
        assert first.load(tmp_path) >= step
    assert_only(second, tmp_path, 2)


@pytest.mark.parametrize("name", TRANSACTIONAL)
def test_a_later_save_that_dies_does_not_take_the_earlier_with_it(tmp_path, name):
    saver = SAVERS[name]
    first, second = Paused(saver, tmp_path, 1), Paused(saver, tmp_path, 2)
    second.kill()
    assert first.succeeds()
    assert_only(saver, tmp_path, 1)


@pytest.mark.parametrize("names", [("file", "file"), *RIVALS], ids="-".join)
def test_many_saves_at_once(tmp_path, names):
    def process(number):
        saver = SAVERS[names[number % 2]]
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda step: saver.save(tmp_path, step), range(number, 18, 3)))

    children = [fork(lambda number=number: process(number)) for number in range(3)]
    assert list(map(exit_code, children)) == [0, 0, 0]
    saver = SAVERS[names[0]]
    assert saver.load(tmp_path) in range(18)
    assert len(os.listdir(tmp_path)) == saver.files, os.listdir(tmp_path)


@pytest.mark.parametrize("one_writer", [True, False])
def test_async_saves(tmp_path, device, one_writer):
    writers = (checkpoint.FileSystemWriter(tmp_path, thread_count=2) for _ in itertools.count())
    writers = itertools.repeat(next(writers)) if one_writer else writers
    futures = [dcp.async_save(state(n, device), storage_writer=next(writers)) for n in range(12)]
    for future in futures:
        future.result()
    assert_only(SAVERS["collective"], tmp_path, 11)


def slow_async_save(writer, step="set_up_planner", **options):
    """Starts a save of step 1 that waits in a step of its planner. The result finishes it."""
    planner, waiting, resumed = dcp.DefaultSavePlanner(), threading.Event(), threading.Event()
    call = getattr(planner, step)

    @functools.wraps(call)
    def slow(**arguments):
        waiting.set()
        assert resumed.wait(60)
        return call(**arguments)

    setattr(planner, step, slow)
    future = dcp.async_save(state(1), storage_writer=writer, planner=planner, **options)
    assert waiting.wait(60)
    return lambda: (resumed.set(), future.result())


@pytest.mark.parametrize("empty", [True, False])
@pytest.mark.parametrize("collective", [True, False])
@pytest.mark.parametrize("step", ["set_up_planner", "create_local_plan"])
def test_an_async_save_that_is_slow_to_start_hides_no_later_one(tmp_path, step, collective, empty):
    saver = SAVERS["collective" if collective else "per_rank"]
    if not empty:
        saver.save(tmp_path, 0)
    writer = checkpoint.FileSystemWriter(tmp_path)
    finish = slow_async_save(writer, step, use_collectives=collective)
    saver.save(tmp_path, 2)
    finish()
    assert_only(saver, tmp_path, 2)


def test_an_async_save_keeps_its_folder_when_the_writer_is_reset(tmp_path):
    writer = checkpoint.FileSystemWriter(tmp_path / "1", thread_count=2)
    finish = slow_async_save(writer)
    writer.reset(tmp_path / "2")
    dcp.save(state(2), storage_writer=writer)
    finish()
    for step in (1, 2):
        assert_only(SAVERS["collective"], tmp_path / str(step), step)


def test_a_state_that_the_program_staged_itself_has_the_turn_of_its_save(tmp_path):
    writer = checkpoint.FileSystemWriter(tmp_path, thread_count=2)
    staged = writer.stage(state(2))
    assert type(pickle.loads(pickle.dumps(staged))) is dict
    dcp.save(state(1), storage_writer=writer)
    dcp.save(staged, storage_writer=writer)
    assert_only(SAVERS["collective"], tmp_path, 2)


def test_names_that_came_free_during_the_planning_stay_under_the_lease(tmp_path):
    (tmp_path / "__0_0.distcp").touch()

    class Planner(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            (tmp_path / "__0_0.distcp").unlink()  # A failed save cleans up.
            return super().create_global_plan(plans)

    dcp.save(state(1), storage_writer=checkpoint.FileSystemWriter(tmp_path), planner=Planner())
    assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp"]


def test_an_exit_during_a_daemon_threads_commit_spares_its_files(tmp_path, monkeypatch):
    saver, threads = SAVERS["sharded"], []
    saver.save(tmp_path, 1)
    precedes = _transaction.Transaction.precedes

    def exit_meanwhile(transaction, names):
        threads.append(threading.Thread(target=transaction.close))
        threads[0].start()
        threads[0].join(0.5)
        return precedes(transaction, names)

    monkeypatch.setattr(_transaction.Transaction, "precedes", exit_meanwhile)
    saver.save(tmp_path, 2)
    threads[0].join()
    assert_only(saver, tmp_path, 2)


def test_one_writer_saves_to_several_folders_at_once(tmp_path):
    writer = checkpoint.FileSystemWriter(tmp_path, thread_count=2)
    futures = [
        dcp.async_save(state(step), storage_writer=writer, checkpoint_id=tmp_path / str(step))
        for step in range(8)
    ]
    for step, future in enumerate(futures):
        future.result()
        assert_only(SAVERS["collective"], tmp_path / str(step), step)


def test_only_one_of_two_saves_that_must_not_overwrite_succeeds(tmp_path):
    class Careful:
        def save(self, folder, step):
            writer = checkpoint.FileSystemWriter(folder, thread_count=2, overwrite=False)
            dcp.save(state(step), storage_writer=writer)

    first, second = (Paused(Careful(), tmp_path, step, "thread") for step in (1, 2))
    assert first.succeeds() and not second.succeeds()
    assert_only(SAVERS["collective"], tmp_path, 1)


def test_models_of_different_names_share_a_folder(tmp_path):
    paused = Paused(SAVERS["sharded"], tmp_path, 1)
    others = [save_sharded(state(2), tmp_path, name=n) for n in ("vae", "model-0123456789ab")]
    assert paused.succeeds()
    assert [step_of(load_file(path)) for path in (tmp_path, *others)] == [1, 2, 2]
    assert (tmp_path / "vae-00001-of-00001.safetensors").exists()


def test_a_load_during_saves_gives_one_model(tmp_path):
    saver, steps = SAVERS["sharded"], iter([1, 2])
    saver.save(tmp_path, 0)

    def save_twice(*_):  # The second save takes the first model's file names again.
        for step in steps:
            saver.save(tmp_path, step)

    assert step_of(load_file(tmp_path, slices=save_twice)) == 2


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("names", SUCCESSIONS, ids="-".join)
def test_a_kill_at_any_step_leaves_one_whole_save_and_hinders_no_other(
    tmp_path, monkeypatch, names, nameless
):
    old, new = (SAVERS[name] for name in names)
    if not nameless:
        monkeypatch.setattr(_atomic_file, "_open_tmpfile", lambda *_: None)
    outcomes = []

    def child():
        calls = iter(range(len(outcomes)))

        def doomed(call):
            def counted(*arguments, **options):
                if next(calls, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments, **options)

            return counted

        for name in ("replace", "rename", "unlink"):
            setattr(os, name, doomed(getattr(os, name)))
        new.save(folder, 2)

    status = None
    while status != 0:
        folder = tmp_path / str(len(outcomes))
        folder.mkdir()
        old.save(folder, 1)
        status = in_child(child)
        assert status in (0, -signal.SIGKILL)
        outcomes.append(new.load(folder))
        _atomic_file._cached_temp_files.cache_clear()  # The next save is as by a restarted job.
        new.save(folder, 3)
        assert_only(new, folder, 3)
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}


@pytest.mark.parametrize("name", TRANSACTIONAL)
def test_killed_saves_do_not_pile_up(tmp_path, name):
    saver = SAVERS[name]
    saver.save(tmp_path, 0)
    counts = []
    for step in (1, 2, 3):
        Paused(saver, tmp_path, step).kill()
        counts.append(len(os.listdir(tmp_path)))
    assert len(set(counts)) == 1 and saver.load(tmp_path) == 0


def age_markers(folder):
    for path in folder.glob(".gpudio-*"):
        os.utime(path, (0, 0))


@pytest.mark.parametrize("name", TRANSACTIONAL)
def test_another_machines_save_is_spared_until_its_heartbeat_stops(tmp_path, name):
    saver = SAVERS[name]
    remote = Paused(saver, tmp_path, 1, system="abc")
    written = set(os.listdir(tmp_path))
    saver.save(tmp_path, 2)
    assert written <= set(os.listdir(tmp_path))
    age_markers(tmp_path)
    saver.save(tmp_path, 3)
    assert_only(saver, tmp_path, 3)
    assert not remote.succeeds()
    assert_only(saver, tmp_path, 3)


def test_another_machines_temp_file_goes_once_its_heartbeat_has_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(_atomic_file, "_open_tmpfile", lambda *_: None)
    temp_file = _markers.Marker(tmp_path, _markers.WHOLE_FOLDER, "1", "abc", 1, "tmp").create()
    SAVERS["file"].save(tmp_path, 1)
    assert temp_file.path.exists()
    age_markers(tmp_path)
    SAVERS["file"].save(tmp_path, 2)
    assert_only(SAVERS["file"], tmp_path, 2)


def test_a_long_save_keeps_its_markers_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(_markers, "_HEARTBEAT_SECONDS", 0.01)
    saver = SAVERS["sharded"]
    remote = Paused(saver, tmp_path, 1, system="abc")
    age_markers(tmp_path)
    deadline = time.monotonic() + 60
    while not all(path.stat().st_mtime for path in tmp_path.glob(".gpudio-*")):
        assert time.monotonic() < deadline
    saver.save(tmp_path, 2)
    assert remote.succeeds()
    assert_only(saver, tmp_path, 2)


def test_the_lock_of_a_machine_that_died_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(_markers, "_LOCK_TIMEOUT_SECONDS", 0.1)
    _markers.Marker(tmp_path, _markers.WHOLE_FOLDER, "1", "abc", 1, "lock").create()
    SAVERS["collective"].save(tmp_path, 1)
    assert_only(SAVERS["collective"], tmp_path, 1)


@pytest.mark.parametrize("name", TRANSACTIONAL)
def test_a_save_whose_folder_was_cleared_fails(tmp_path, name):
    paused = Paused(SAVERS[name], tmp_path, 1, "thread")
    for path in tmp_path.iterdir():
        path.unlink()
    assert not paused.succeeds() and not os.listdir(tmp_path)
