"""killed_training.py FOLDER DEVICE: two ranks save at every step, are killed, and resume.

Each run must start from a whole checkpoint, no older than the last save that has returned, and
must pass through the very states of a run that nobody has killed. The ranks are forked from this
process, which has imported PyTorch but has not used it.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpudio.torch.checkpoint import FileSystemReader, FileSystemWriter, Stager
from support import exit_code, fork
from tensors import bits
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
STEPS, KILLS = 40, 6


def train(rank, run, checkpoint, log):
    """Each rank owns half of a layer's rows, with their momentum, and draws random inputs."""
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    store = f"file://{FOLDER}/store-{run}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    mesh, saving = DeviceMesh.from_group(dist.group.WORLD, DEVICE), dist.new_group()
    dice = torch.Generator().manual_seed(0)
    weight = torch.randn(2, 512, 512, generator=dice)[rank].to(DEVICE).requires_grad_()
    momentum = torch.zeros_like(weight)
    state = {"step": 0, "dice": dice.get_state()}
    for name, local in (("weight", weight.detach()), ("momentum", momentum)):
        state[name] = DTensor.from_local(local, mesh, [Shard(0)])
    if (checkpoint / ".metadata").exists():
        dcp.load(state, storage_reader=FileSystemReader(checkpoint))
        dice.set_state(state["dice"])
    os.write(log, f"start {rank} {state['step']} -\n".encode())

    future = None
    for step in range(state["step"] + 1, STEPS + 1):
        loss = (torch.randn(8, 512, generator=dice).to(DEVICE) @ weight.T).tanh().square().mean()
        dist.all_reduce(both := loss.detach().cpu().clone())
        (gradient,) = torch.autograd.grad(loss * both.item(), weight)
        weight.data -= momentum.mul_(0.9).add_(gradient)
        digest = hashlib.sha256(bits(torch.cat([weight, momentum])).numpy()).hexdigest()
        os.write(log, f"step {rank} {step} {digest}\n".encode())
        if future is not None:
            future.result()
            os.write(log, f"saved {rank} {step - 1} -\n".encode())
        state |= {"step": step, "dice": dice.get_state()}
        with torch.inference_mode(step % 4 == 0):  # As in a save from an evaluation loop.
            future = dcp.async_save(
                state,
                storage_writer=FileSystemWriter(checkpoint),
                process_group=saving,
                async_stager=Stager(on_gpu=True) if step % 3 == 0 else None,
            )
    if future is not None:
        future.result()
    dist.barrier()


def events(run, checkpoint, dice=None):
    """Runs both ranks, with `dice` until a random moment, and returns the lines of their log."""
    reading, log = os.pipe()
    ranks = [fork(lambda rank=rank: train(rank, run, checkpoint, log)) for rank in range(2)]
    os.close(log)
    with open(reading) as pipe:
        lines = [pipe.readline() for _ in range(dice.randint(4, 16) if dice else 0)]
        if dice:
            time.sleep(dice.random() * 0.03)
            for pid in dice.sample(ranks, 2):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(dice.random() * 0.005)
            for pid in ranks:
                os.kill(pid, signal.SIGKILL)
        lines += pipe
    assert set(map(exit_code, ranks)) <= ({0, -signal.SIGKILL} if dice else {0})
    fields = (line.split() for line in lines if line)
    return [(kind, int(rank), int(step), digest) for kind, rank, step, digest in fields]


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
undisturbed = {event for event in events("whole", FOLDER / "whole") if event[0] == "step"}
assert len({digest for *_, digest in undisturbed}) == 2 * STEPS
seen, starts, saved, dice = set(), set(), 0, Random(1)
for run in range(KILLS + 1):
    log = events(run, FOLDER / "killed", dice if run < KILLS else None)
    (start,) = {step for kind, _, step, _ in log if kind == "start"}
    assert start >= saved, f"run {run} has lost step {saved}"
    starts.add(start)
    saved = max([start, *(step for kind, _, step, _ in log if kind == "saved")])
    seen |= {event for event in log if event[0] == "step"}
assert seen == undisturbed
assert len(starts - {0, STEPS}) >= 2, f"the runs have started from {starts}"
assert len(os.listdir(FOLDER / "killed")) == 3, os.listdir(FOLDER / "killed")
