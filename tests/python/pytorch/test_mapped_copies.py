"""Copies out of mapped tensors, as vLLM and `Module.to` make them, beside PyTorch's own copies."""

import contextlib
import ctypes
import gc
import math
import mmap
import os
import subprocess
import time
import weakref
from random import Random

import pytest
import safetensors.torch
import torch
from gpudio.torch import _mappings, _pagemap
from gpudio.torch._mapped_copies import MappedCopies
from support import Moved, in_child, python
from tensors import assert_same, random

READ = {
    "whole": lambda weight: weight,
    "rows": lambda weight: weight.narrow(0, 10, 20),
    "columns": lambda weight: weight.chunk(2, 1)[1],
    "turned": lambda weight: weight.view(4, 10, 200)[2].t(),
    "bytes": lambda weight: weight[3:].view(torch.uint8),
}
COPIED = {
    "computed": lambda weight: weight * 2,
    "changed": lambda weight: (weight[0].zero_(), weight)[1],
    "changed as bytes": lambda weight: (weight.view(torch.uint8).zero_(), weight)[1],
    "changed through data": lambda weight: (weight.data.zero_(), weight)[1],
    "changed through NumPy": lambda weight: (weight.numpy().fill(0), weight)[1],
    "changed by address": lambda weight: (ctypes.memset(weight[-1, -1].data_ptr(), 1, 1), weight)[
        1
    ],
    "negated": lambda weight: weight._neg_view(),
}


@pytest.fixture(autouse=True)
def files_are_old(monkeypatch):
    """The tests' own files are read on an overlay too."""
    monkeypatch.setattr(_mappings, "_program_start", lambda: math.inf)


@pytest.mark.parametrize("case", READ | COPIED)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_copy_gives_what_it_gave(tmp_path, device, case, dtype):
    path, results = tmp_path / "file", []
    stored = {"a": torch.ones(6), "weight": torch.linspace(-9, 9, 8000).view(40, 200)}
    safetensors.torch.save_file(stored, path)
    for mode in (None, MappedCopies()):
        with mode or contextlib.nullcontext(), Moved("read") as read:
            weight = safetensors.torch.load_file(path)["weight"]
            view = (READ | COPIED)[case](weight)
            target = torch.zeros(2, *view.shape, dtype=dtype or view.dtype, device=device)
            part = target[1]
            assert part.copy_(view) is part
        results.append({"": target})
    assert_same(*results)
    is_read = case in READ and dtype != torch.float64 and not (case == "bytes" and dtype)
    assert read.on(device) == (view.nbytes if is_read else 0)


def mapped(path, tensor):
    safetensors.torch.save_file({"": tensor}, path)
    return safetensors.torch.load_file(path)[""]


def copied(source, mode=None):
    """Copies a tensor under the mode, checks the copy, and returns whether it was a read."""
    with mode or MappedCopies(), Moved("read") as read:
        target = torch.empty_like(source).copy_(source)
    assert torch.equal(target, source)
    return read.host > 0


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("case", READ | COPIED)
def test_a_move_gives_what_it_gave(tmp_path, device, case, dtype):
    view = (READ | COPIED)[case](mapped(tmp_path / "file", torch.rand(40, 200)))
    expected = view.to(torch.device(device), dtype, False)
    with MappedCopies(), Moved("read") as read:
        actual = view.to(torch.device(device), dtype, False)
    assert_same({"": actual.resolve_neg()}, {"": expected.resolve_neg()})
    assert (actual is view, actual.stride()) == (expected is view, expected.stride())
    is_read = case in READ and view.is_contiguous() and actual is not view
    is_read &= dtype != torch.float64 and not (case == "bytes" and dtype)
    assert read.on(device) == (view.nbytes if is_read else 0)


@pytest.mark.parametrize("seed", range(10))
def test_a_view_is_read_unless_one_of_its_pages_was_written(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_pagemap, "_PAGES_PER_READ", 3)
    dice, whole = Random(seed), mapped(tmp_path / "file", random(1 << 19, dtype=torch.uint8))
    whole[: dice.randrange(len(whole))].sum()
    written = dice.sample(range(len(whole)), 3)
    whole.numpy()[written] += 1
    pages, mode = {whole[at].data_ptr() // mmap.PAGESIZE for at in written}, MappedCopies()
    starts = [dice.randrange(len(whole)) for _ in range(30)] + [max(at - 1, 0) for at in written]
    for start in starts:
        view = whole[start : start + dice.choice([1, 2, 5000, 100_000])]
        first, last = (one.data_ptr() // mmap.PAGESIZE for one in (view[0], view[-1]))
        assert copied(view, mode) == pages.isdisjoint(range(first, last + 1))


@pytest.mark.parametrize("name", ["with two  spaces ", "modèle", "ends in (deleted)"])
def test_a_file_may_have_any_name(tmp_path, name):
    assert copied(mapped(tmp_path / name, torch.rand(9000)))


@pytest.mark.parametrize("fate", ["removed", "replaced", "replaced by a lookalike", "renamed"])
def test_only_the_mapped_file_is_read(tmp_path, fate):
    tensor = mapped(path := tmp_path / "file", torch.rand(9000))
    path.rename(tmp_path / "other") if fate == "renamed" else path.unlink()
    if fate != "removed":
        # The list of mappings gives a removed file's name with this ending.
        ending = " (deleted)" if "lookalike" in fate else ""
        safetensors.torch.save_file({"": torch.rand(9000)}, f"{path}{ending}")
    assert copied(tensor) == (fate == "renamed")


def test_a_refusal_keeps_no_caller_alive(tmp_path):
    def load():
        tensor = mapped(tmp_path / "file", torch.rand(9000))
        (tmp_path / "file").unlink()
        assert not copied(tensor)
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert load()() is None
    finally:
        gc.enable()


def test_files_that_are_mapped_in_turn_are_told_apart_and_closed(tmp_path):
    copied(mapped(tmp_path / "first", torch.rand(9000)))
    gc.collect()
    descriptors, mode = len(os.listdir("/proc/self/fd")), MappedCopies()
    for number in range(200):
        assert copied(mapped(tmp_path / str(number), torch.rand(9000)), mode)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 64
    del mode
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_forked_child_sees_what_its_parent_has_changed(tmp_path):
    tensor = mapped(tmp_path / "file", torch.rand(9000))
    tensor[0] = 7
    assert in_child(lambda: copied(tensor) or not copied(tensor[5000:])) == 0


def test_memory_that_is_no_private_mapping_of_a_file_is_copied(tmp_path):
    untouched = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
    shared = torch.from_file(str(tmp_path / "file"), shared=True, size=9000).fill_(3)
    sources = [torch.frombuffer(untouched, dtype=torch.uint8), shared]
    sources += [torch.from_numpy(torch.rand(9000).numpy()), torch.rand(9000).share_memory_()]
    assert not any(map(copied, sources))


def test_a_pagemap_that_shows_nothing_is_not_believed(tmp_path, monkeypatch):
    tensor = mapped(tmp_path / "file", torch.rand(9000)).add_(1)
    monkeypatch.setattr(_pagemap.os, "pread", lambda _fd, size, _offset: bytes(size))
    assert not copied(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_read_counts_as_the_same_changes(tmp_path, device, dtype):
    source, versions = mapped(tmp_path / "file", torch.rand(9000)), []
    for mode in (contextlib.nullcontext(), MappedCopies()):
        with mode:
            target = torch.empty(9000, dtype=dtype, device=device).copy_(source)
            versions.append([target._version, source.to(target.device, dtype, False)._version])
    assert versions[0] == versions[1] and mode.served_bytes


@pytest.mark.filterwarnings("ignore:Named tensors")
def test_a_copy_keeps_the_names_of_dimensions(tmp_path):
    source = mapped(tmp_path / "file", torch.rand(9000))
    if not hasattr(source, "refine_names"):
        pytest.skip("this PyTorch has no named tensors")
    with MappedCopies():
        assert torch.empty(9000).copy_(source.refine_names("rows")).names == ("rows",)


def test_autograd_sees_a_copy(tmp_path):
    source, weight = mapped(tmp_path / "file", torch.rand(9000)), torch.ones(9000).requires_grad_()
    loss = (weight * weight).sum()
    with MappedCopies() as mode:
        with pytest.raises(RuntimeError, match="leaf Variable"):
            weight.copy_(source)
        with torch.no_grad():
            weight.copy_(source)
        assert source.requires_grad_().to(None, torch.float16, False).grad_fn
    assert mode.served_bytes == source.nbytes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("change", ["another file", "replaced file", "another part"])
def test_what_is_mapped_at_the_same_address_later_is_told_apart(tmp_path, change):
    mode, size, addresses = MappedCopies(), 1 << 16, []
    (tmp_path / "parts").write_bytes(b"".join(bytes([number]) * size for number in range(4)))
    for number in range(4):
        path, offset = tmp_path / "parts", number * size
        if change != "another part":
            path, offset = tmp_path / (str(number) if change == "another file" else "file"), 0
            path.unlink(missing_ok=True)
            path.write_bytes(bytes([number]) * size)
        with open(path, "rb") as file:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
        with memory:
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            addresses.append(tensor.data_ptr())
            assert copied(tensor, mode) == (change != "another part")
    assert len(set(addresses)) < len(addresses)


def test_a_mapping_from_before_an_overlays_copy_keeps_its_values(tmp_path):
    for name in ("lower", "upper", "work", "merged"):
        (tmp_path / name).mkdir()
    for name in ("kept", "rewritten"):
        torch.save(torch.ones(9000), tmp_path / "lower" / name)
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    merged = tmp_path / "merged"
    if subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", merged]).returncode:
        pytest.skip("cannot mount an overlay")
    program = """if 1:
        import os, sys, time, torch
        from gpudio.torch._mapped_copies import MappedCopies

        os.chdir(sys.argv[1])
        tensors = [torch.load(name, mmap=True) for name in ("kept", "rewritten")]
        torch.save(torch.zeros(9000), "rewritten")
        time.sleep(0.05)
        if os.fork():
            os.wait()
        with MappedCopies() as mode:
            sums = [int(torch.empty(9000).copy_(tensor).sum()) for tensor in tensors]
        print(*sums, mode.served_bytes)
    """
    try:
        # A process's start is known only to a hundredth of a second.
        time.sleep(0.05)
        done = python(program, merged)
    finally:
        subprocess.run(["umount", merged], check=True)
    assert done.stdout.splitlines() == ["9000 9000 36000"] * 2, done.stderr


def test_a_copy_onto_itself_is_left_to_pytorch(tmp_path):
    tensor = mapped(tmp_path / "file", torch.rand(9000))
    with MappedCopies() as mode:
        tensor.copy_(tensor)
    assert mode.served_bytes == 0 and copied(tensor)


def test_targets_that_a_read_must_not_fill(tmp_path):
    class Own(torch.Tensor):
        pass

    source = mapped(tmp_path / "file", torch.rand(9000))
    with torch.inference_mode():
        frozen = torch.empty(9000)
    with MappedCopies() as mode, pytest.raises(RuntimeError, match="inference tensor"):
        frozen.copy_(source)
    with mode:
        assert torch.equal(torch.empty(9000).as_subclass(Own).copy_(source), source)
        assert torch.equal(torch.empty(9000)._neg_view().copy_(source), source)
    assert mode.served_bytes == 0 and not copied(source, MappedCopies(takes_cpu=False))


def test_an_alarm_is_not_taken_for_a_failure(tmp_path, monkeypatch):
    def alarm(*_):
        raise TimeoutError

    source = mapped(tmp_path / "file", torch.rand(9000))
    monkeypatch.setattr(_mappings, "region_at", alarm)
    with pytest.raises(TimeoutError):
        copied(source)
