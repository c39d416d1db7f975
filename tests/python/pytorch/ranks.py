"""ranks.py FOLDER DEVICE: saves on four ranks and loads on two, with each writer and reader."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from gpudio.torch import checkpoint
from support import Moved
from tensors import assert_same, random, total
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
WHOLE = {"rows": (1003, 130), "columns": (257, 514), "turned": (64, 96), "tiny": (3, 2)}


def state(dims, mesh):
    """The distributed tensors, and this rank's part of each."""
    shared, local = {}, {}
    for (name, shape), dim in zip(WHOLE.items(), dims, strict=True):
        whole = random(*shape, dtype=torch.bfloat16, device=DEVICE)
        part = [*whole.chunk(mesh.size(), dim), whole.narrow(dim, 0, 0)][dist.get_rank()]
        local[name] = part.clone(memory_format=torch.contiguous_format)
        shared[name] = DTensor.from_local(
            local[name], mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride()
        )
    shared["replicated"] = local["replicated"] = random(77, device=DEVICE)
    return shared, local


def save(mesh):
    shared, local = state((0, 1, 0, 0), mesh)
    shared["step"] = 12
    with Moved("write") as written:
        dcp.save(shared, storage_writer=checkpoint.FileSystemWriter(FOLDER / "ours"))
    assert written.on(DEVICE) >= total(local) - local["replicated"].nbytes
    dcp.save(shared, storage_writer=dcp.FileSystemWriter(FOLDER / "theirs"))
    future = dcp.async_save(shared, storage_writer=checkpoint.FileSystemWriter(FOLDER / "async"))
    local["rows"].zero_()  # Training goes on meanwhile.
    future.result()
    rows = torch.full((2, 3), float(dist.get_rank()))
    shard = sharded_tensor.Shard.from_tensor_and_offsets(
        rows, [2 * dist.get_rank(), 0], dist.get_rank()
    )
    older_kind = {"rows": sharded_tensor.init_from_local_shards([shard], 8, 3)}
    future = dcp.async_save(older_kind, storage_writer=checkpoint.FileSystemWriter(FOLDER / "old"))
    rows.fill_(-1)
    future.result()
    dcp.load(older_kind, storage_reader=checkpoint.FileSystemReader(FOLDER / "old"))
    assert rows.unique().tolist() == [dist.get_rank()]


def load(mesh):
    _, expected = state((0, 1, 1, 0), mesh)
    for name in ("ours", "theirs", "async"):
        for module in (checkpoint, dcp):
            shared, local = state((0, 1, 1, 0), mesh)
            for tensor in local.values():
                tensor.zero_()
            shared["step"] = 0
            with Moved("read") as read:
                dcp.load(shared, storage_reader=module.FileSystemReader(FOLDER / name))
            assert_same(local, expected)
            assert shared["step"] == 12
            if module is checkpoint:
                assert total(local) <= read.on(DEVICE) < 1.5 * total(local)


def rank(number, work, world):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    store = f"file://{FOLDER}/store-{world}"
    dist.init_process_group("gloo", init_method=store, rank=number, world_size=world)
    work(DeviceMesh.from_group(dist.group.WORLD, DEVICE))
    dist.barrier()
    dist.destroy_process_group()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for work, world in ((save, 4), (load, 2)):
    torch.multiprocessing.start_processes(rank, (work, world), world, start_method="fork")
