"""The groups in which the switch reads the tensors of `from_pretrained`."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpudio._switch import _read_groups
from gpudio._switch._reads import Read
from gpudio.torch import FormatError, safe_open, save_file
from tensors import assert_same, random


@pytest.fixture
def tensors(tmp_path):
    saved = {str(number): random(1000, seed=number) for number in range(10)}
    save_file(saved, tmp_path / "file", sync=False)
    return saved


@pytest.fixture
def busy_pool():
    """A pool whose only thread waits until its event is set."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit((free := threading.Event()).wait)
        yield pool, free
        free.set()


def submit_all(pool, path, device="cpu"):
    with safe_open(path) as file:
        places = {name: file.get_slice(name)._stored for name in file.offset_keys()}
    reads = {name: Read.of([one], torch.device(device), None) for name, one in places.items()}
    return {name: _read_groups.submit(pool, "test", read) for name, read in reads.items()}


@pytest.mark.parametrize(("limit", "value"), [("MAX_GROUP_BYTES", 13_000), ("MAX_GROUP_READS", 4)])
def test_reads_join_until_a_group_is_full(
    tmp_path, tensors, busy_pool, monkeypatch, device, limit, value
):
    (pool, free), sizes, run = busy_pool, [], _read_groups.read_together
    monkeypatch.setattr(_read_groups, limit, value)
    monkeypatch.setattr(
        _read_groups, "read_together", lambda *a: sizes.append(len(a[1])) or run(*a)
    )
    futures = submit_all(pool, tmp_path / "file", device)
    free.set()
    assert_same({name: future.result().cpu() for name, future in futures.items()}, tensors)
    assert sizes == [4, 4, 2]


def test_only_its_future_holds_a_tensor(tmp_path, tensors, busy_pool):
    pool, free = busy_pool
    futures = submit_all(pool, tmp_path / "file")
    free.set()
    pool.submit(gc.collect).result()
    tensor = weakref.ref(futures.pop("3").result())
    assert tensor() is None


def test_a_failure_reaches_each_future_and_names_the_file(tmp_path, tensors, busy_pool):
    pool, free = busy_pool
    futures = submit_all(pool, tmp_path / "file")
    os.truncate(tmp_path / "file", 9000)
    free.set()
    for future in futures.values():
        with pytest.raises(FormatError, match=str(tmp_path / "file")):
            future.result(60)


def test_a_cancelled_read_leaves_the_others(tmp_path, tensors, busy_pool):
    pool, free = busy_pool
    futures = submit_all(pool, tmp_path / "file")
    assert futures["0"].cancel()
    free.set()
    assert_same({"": futures["9"].result(60)}, {"": tensors["9"]})


def test_a_pool_that_shuts_down_cancels_the_reads(tmp_path, tensors, busy_pool):
    pool, _ = busy_pool
    futures = submit_all(pool, tmp_path / "file")
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in futures.values())
