"""The checkpoint writer and reader, against PyTorch's own."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpudio.torch import FormatError, _archive, checkpoint
from support import Moved, in_child, small_disk
from tensors import assert_same, random, total
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

DTYPES = [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.bool, torch.uint16, torch.cdouble]


def state(device="cpu", seed=0):
    tensors = {str(d): random(33, 65, dtype=d, device=device, seed=seed) for d in DTYPES}
    return tensors | {
        "large": random(300, 400, device=device, seed=seed),
        "transposed": random(30, 50, device=device, seed=seed).T,
        "view": random(40, 40, device=device, seed=seed)[5:9, 3:],
        "scalar": random(device=device, seed=seed),
        "empty": random(0, 4, device=device),
    }


def save(tensors, folder, module=checkpoint, planner=None, **options):
    dcp.save(tensors, storage_writer=module.FileSystemWriter(folder, **options), planner=planner)


def load(tensors, folder, module=checkpoint, planner=None):
    dcp.load(tensors, storage_reader=module.FileSystemReader(folder), planner=planner)
    return tensors


def data_files(folder):
    return list(folder.glob("*.distcp"))


def test_four_ranks_save_and_two_load(tmp_path, device):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, here / "ranks.py", tmp_path, device]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=600)
    assert len(data_files(tmp_path / "ours")) == 4


@pytest.mark.parametrize(
    ("writer", "reader"), [(checkpoint, checkpoint), (checkpoint, dcp), (dcp, checkpoint)]
)
def test_each_reads_the_other(tmp_path, device, writer, reader):
    expected = state(device)
    with Moved("write") as written:
        save(expected | {"notes": {"step": 3}}, tmp_path, writer)
    with Moved("read") as read:
        loaded = load(state(device, seed=1) | {"notes": {"step": 0}}, tmp_path, reader)
    assert loaded.pop("notes") == {"step": 3}
    assert_same(loaded, expected)
    assert (written.on(device) >= total(expected)) == (writer is checkpoint)
    assert read.on(device) == (total(expected) if reader is checkpoint else 0)


def test_pytorchs_converter_reads_ours(tmp_path):
    save(state(), tmp_path / "c")
    dcp_to_torch_save(tmp_path / "c", tmp_path / "pt")
    assert_same(torch.load(tmp_path / "pt"), state())


def test_loading_converts_the_dtype(tmp_path, device):
    values = torch.linspace(-3, 3, 1000)
    save({"w": values}, tmp_path)
    loaded = load({"w": torch.zeros(1000, dtype=torch.bfloat16, device=device)}, tmp_path)
    assert_same(loaded, {"w": values.bfloat16()})


def test_what_is_no_plain_tensor_is_left_to_pytorch(tmp_path):
    values = torch.arange(6) * (1 + 2j)
    for writer in (dcp, checkpoint):
        save({"w": values.conj()}, tmp_path, writer)
        assert_same(load({"w": torch.zeros_like(values)}, tmp_path), {"w": values.conj_physical()})


def test_planners_that_hand_over_temporaries(tmp_path, device, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAX_UNCOMMITTED", 100)

    class Doubling(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item) * 2

    class Incrementing(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty_like(super().resolve_tensor(item))

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor + 1)

    tensors = {str(n): torch.arange(n * 5, device=device) for n in range(1, 9)}
    save(tensors, tmp_path, planner=Doubling())
    blank = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    expected = {name: tensor * 2 + 1 for name, tensor in tensors.items()}
    assert_same(load(blank, tmp_path, planner=Incrementing()), expected)


def test_pytorchs_options(tmp_path, monkeypatch):
    for options, count in [({"thread_count": 3}, 3), ({"single_file_per_rank": False}, 11)]:
        save(state(), tmp_path, sync_files=False, **options)
        assert len(data_files(tmp_path)) == count
        assert_same(load(state(seed=1), tmp_path, dcp), state())
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        save(state(), tmp_path, overwrite=False)
    monkeypatch.setattr(checkpoint, "_BYTES_PER_FILE", 200_000)
    save(state(), tmp_path)
    assert len(data_files(tmp_path)) == 2
    pickle.dumps(checkpoint.FileSystemWriter(tmp_path))  # An async save may run in a process.


def test_a_save_without_collectives(tmp_path):
    for seed in (1, 0):
        writer = checkpoint.FileSystemWriter(tmp_path)
        dcp.save(state(seed=seed), storage_writer=writer, use_collectives=False)
    assert len(data_files(tmp_path)) == 1
    for reader in (dcp, checkpoint):
        assert_same(load(state(seed=1), tmp_path, reader), state())


def test_an_archive_beyond_4_gib(tmp_path):
    shape = torch.Size([5, 1 << 28])
    head, tail = _archive.envelope(torch.float32, shape)
    with open(tmp_path / "sparse", "wb+") as file:
        file.write(head)
        file.seek(4 * shape.numel(), os.SEEK_CUR)
        file.write(tail)
        file.flush()
        offset, layout = _archive.locate(file.fileno(), 0, file.tell())
    assert (offset, layout.shape, layout.dtype) == (len(head), shape, torch.float32)
    assert torch.load(tmp_path / "sparse", mmap=True).shape == shape


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda data: data[:-9000], "truncated"), (lambda data: bytes(len(data)), "damaged")],
)
def test_a_damaged_checkpoint(tmp_path, damage, words):
    save(state(), tmp_path)
    (file,) = data_files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(dcp.CheckpointException, match=words) as failure:
        load(state(), tmp_path)
    assert isinstance(failure.value.failures[0][0], FormatError)


def test_a_kill_before_the_commit_leaves_the_old_checkpoint(tmp_path):
    save(state(), tmp_path, dcp)

    def child():
        checkpoint.replace_file = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        save(state(seed=1), tmp_path)

    assert in_child(child) == -signal.SIGKILL
    assert_same(load(state(seed=2), tmp_path), state())
    save(state(seed=1), tmp_path)
    assert len(data_files(tmp_path)) == 1


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    with small_disk(tmp_path, 2 << 20):
        save(state(), tmp_path)
        with pytest.raises(dcp.CheckpointException, match="No space left"):
            save({"big": torch.ones(1 << 20)}, tmp_path)
        assert len(data_files(tmp_path)) == 1
        assert_same(load(state(seed=1), tmp_path), state())
