"""The checkpoint writer and reader, against PyTorch's own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpudio.torch import FormatError, _archive, _checkpoint_data, _frame, _writer, checkpoint
from support import Moved, small_disk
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


def test_planners_that_hand_over_temporaries(tmp_path, device):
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


@pytest.mark.parametrize("hook", ["resolve", "transform"])
def test_planners_that_reuse_a_buffer(tmp_path, device, monkeypatch, hook):
    monkeypatch.setattr(_writer, "_MIN_UNCOPIED_BYTES", 1000)
    buffer = torch.empty(2000, device=device)
    saver, loader = dcp.DefaultSavePlanner(), dcp.DefaultLoadPlanner()

    def staged(item, *_):
        tensor = saver.lookup_object(item.index)
        return buffer[: len(tensor)].copy_(tensor)

    setattr(saver, "resolve_data" if hook == "resolve" else "transform_object", staged)
    setattr(loader, f"{hook}_tensor", lambda item, *_: buffer[: item.lengths[0]])
    loader.commit_tensor = lambda item, tensor: loader.lookup_tensor(item.dest_index).copy_(tensor)
    tensors = {str(n): random(n, device=device) for n in (10, 20, 1500, 2000)}
    save(tensors, tmp_path, planner=saver)
    blank = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    assert_same(load(blank, tmp_path, planner=loader), tensors)


def test_planners_that_keep_the_tensor_hooks_stay_batched(tmp_path, monkeypatch):
    class Saver(dcp.DefaultSavePlanner):
        pass

    class Loader(dcp.DefaultLoadPlanner):
        pass

    class Willing(dcp.DefaultLoadPlanner):
        supports_batched_resolve = True

        def commit_tensor(self, item, tensor):
            pass

    batches, submit = [], _writer._native.Batch

    def record(write, requests, keep):
        batches.append({request[2] for request in requests})
        return submit(write, requests, keep)

    monkeypatch.setattr(_writer._native, "Batch", record)
    tensors = {str(n): random(n) for n in range(1, 9)}
    save(tensors, tmp_path, planner=Saver())
    for planner in (None, Loader(), Willing()):
        load(tensors, tmp_path, planner=planner)
    del batches[1]  # It holds what follows the CRCs.
    assert len(batches) == 4
    assert all({tensor.data_ptr() for tensor in tensors.values()} <= batch for batch in batches)


@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
def test_autograd_notices_a_load(tmp_path, device, stored):
    save({"w": torch.zeros(3, dtype=stored)}, tmp_path)
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    loss = weight.square().sum()
    load({"w": weight}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_loading_into_inference_tensors(tmp_path, device):
    save({"w": torch.ones(3)}, tmp_path)
    with torch.inference_mode():
        assert load({"w": torch.zeros(3, device=device)}, tmp_path)["w"].tolist() == [1, 1, 1]


def test_the_last_of_tied_entries_wins(tmp_path, device):
    save({"a": torch.zeros(1 << 20, dtype=torch.float64), "b": torch.ones(1 << 19)}, tmp_path)
    tied = torch.empty(1 << 20, device=device)
    load({"a": tied, "b": tied[1 << 19 :]}, tmp_path)
    assert tied.view(2, -1).mean(1).tolist() == [0, 1]


def test_a_pickled_writer_saves(tmp_path):
    writer = checkpoint.FileSystemWriter(tmp_path / "first")
    save(state(), tmp_path / "second")
    dcp.save(state(), storage_writer=writer)
    copy = pickle.loads(pickle.dumps(writer))
    dcp.save(state(seed=1), storage_writer=copy, checkpoint_id=tmp_path / "second")
    assert_same(load(state(), tmp_path / "second"), state(seed=1))
    assert_same(load(state(seed=1), tmp_path / "first"), state())


def test_a_subclass_that_plans_its_own_prefixes(tmp_path):
    class Own(checkpoint.FileSystemWriter):
        prepare_global_plan = dcp.FileSystemWriter.prepare_global_plan

    for seed in (1, 0):
        dcp.save(state(seed=seed), storage_writer=Own(tmp_path))
    assert len(os.listdir(tmp_path)) == 2
    assert_same(load(state(seed=1), tmp_path), state())


def test_pytorchs_options(tmp_path, monkeypatch):
    for options, count in [({"thread_count": 3}, 3), ({"single_file_per_rank": False}, 11)]:
        save(state(), tmp_path, sync_files=False, **options)
        assert len(data_files(tmp_path)) == count
        assert_same(load(state(seed=1), tmp_path, dcp), state())
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        save(state(), tmp_path, overwrite=False)
    monkeypatch.setattr(_checkpoint_data, "_BYTES_PER_FILE", 200_000)
    save(state(), tmp_path)
    assert len(data_files(tmp_path)) == 2


@pytest.mark.parametrize("first", [dcp, checkpoint])
def test_switching_collectives_on_and_off(tmp_path, first):
    save(state(seed=9), tmp_path, first)
    for seed, collective in enumerate([False, False, True, False, True]):
        careful = checkpoint.FileSystemWriter(tmp_path, overwrite=False)
        with pytest.raises((dcp.CheckpointException, RuntimeError), match="already exists"):
            dcp.save(state(), storage_writer=careful, use_collectives=collective)
        writer = checkpoint.FileSystemWriter(tmp_path)
        dcp.save(state(seed=seed), storage_writer=writer, use_collectives=collective)
        assert len(os.listdir(tmp_path)) == 2
        for reader in (dcp, checkpoint):
            assert_same(load(state(seed=9), tmp_path, reader), state(seed=seed))


def test_an_archive_beyond_4_gib(tmp_path):
    shape = torch.Size([5, 1 << 28])
    frame = _frame.frame_of_tensor(torch.float32, shape)
    head, tail = frame.head, frame.gap(0, 0) + frame.end([0])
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


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    with small_disk(tmp_path, 2 << 20):
        save(state(), tmp_path)
        with pytest.raises(dcp.CheckpointException, match="No space left"):
            save({"big": torch.ones(1 << 20)}, tmp_path)
        assert len(data_files(tmp_path)) == 1
        assert_same(load(state(seed=1), tmp_path), state())
