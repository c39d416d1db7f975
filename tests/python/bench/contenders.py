"""How each library loads and saves a model: at its defaults, and at its faster settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Contender:
    library: str
    setting: str
    module: str  # imported before the clock starts
    run: Callable  # load(files, device) gives tensors; save(tensors, folder) gives nothing
    env: dict = field(default_factory=dict)


def gpudio_load(files, device):
    from gpudio.torch import load_file

    return load_file(os.path.dirname(files[0]), device)


def safetensors_load(files, device, **options):
    from safetensors.torch import load_file

    return {k: v for file in files for k, v in load_file(file, device, **options).items()}


def fastsafetensors_load(files, device, block=16 << 30, **options):
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, device, **options)
    loader.add_filenames({0: files})
    buffers = loader.copy_files_to_device(max_copy_block_size=block)
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    buffers.close()
    loader.close()
    return tensors


def instanttensor_load(files, device, **options):
    from instanttensor import safe_open

    with safe_open(files, framework="pt", device=device, **options) as model:
        return dict(model.tensors())


def runai_load(files, device):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files, device=device)
        return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}


def gpudio_save(tensors, folder):
    from gpudio.torch import save_file

    save_file(tensors, folder / "model.safetensors")


def gpudio_save_sharded(tensors, folder):
    from gpudio.torch import save_sharded

    size = sum(tensor.nbytes for tensor in tensors.values())
    save_sharded(tensors, folder, max_shard_size=size // 14)


def safetensors_save(tensors, folder):
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors")


def fastsafetensors_save(tensors, folder):
    from fastsafetensors import ParallelSaver

    ParallelSaver(num_threads=CORES).save(tensors, str(folder / "model"))


def checkpoint_save(tensors, folder, ours=False, **options):
    import torch.distributed.checkpoint as dcp
    from gpudio.torch import checkpoint

    writer = (checkpoint if ours else dcp).FileSystemWriter(folder, **options)
    dcp.save(tensors, storage_writer=writer)


def read_back(folder, like):
    """What a contender saved."""
    import torch.distributed.checkpoint as dcp
    from gpudio.torch import checkpoint, load_file

    if (folder / ".metadata").exists():
        tensors = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
        dcp.load(tensors, storage_reader=checkpoint.FileSystemReader(folder))
        return tensors
    device = next(iter(like.values())).device
    return {k: v for f in folder.glob("*.safetensors") for k, v in load_file(f, device).items()}


_safetensors = partial(Contender, "safetensors", module="safetensors.torch")
_fast = partial(Contender, "fastsafetensors", module="fastsafetensors")
_instant = partial(Contender, "InstantTensor", module="instanttensor")
_runai = partial(Contender, "Run:ai", module="runai_model_streamer", run=runai_load)
_ours = partial(Contender, "gpudio", module="gpudio.torch.checkpoint")
_pytorch = partial(Contender, "PyTorch", module="torch.distributed.checkpoint")
_BUFFERED = {"FASTSAFETENSORS_ODIRECT": "0"}

OUR_LOAD = _ours("default", run=gpudio_load)
SAFETENSORS_LOAD = _safetensors("default", run=safetensors_load)
# By default these three bypass the page cache, except on tmpfs.
DEFAULT_LOADS = [
    _fast("default", run=fastsafetensors_load),
    _instant("default", run=instanttensor_load),
    _runai("default"),
]
TUNED_LOADS = [
    _fast("buffered", run=partial(fastsafetensors_load, nogds=True), env=_BUFFERED),
    _instant("mmap", run=instanttensor_load, env={"INSTANTTENSOR_BACKEND": "MMAP"}),
    _runai(
        f"buffered, {CORES} threads",
        env={
            "RUNAI_STREAMER_FS_STRATEGY": "sync_buffered",
            "RUNAI_STREAMER_CONCURRENCY": str(CORES),
        },
    ),
]
MORE_TUNED_LOADS = [
    _fast(
        "buffered, 64 MiB blocks",
        run=partial(fastsafetensors_load, nogds=True, block=64 << 20, bbuf_size_kb=32 << 10),
        env=_BUFFERED,
    ),
    _instant(
        f"mmap, {CORES} threads",
        run=partial(instanttensor_load, concurrency=CORES),
        env={"INSTANTTENSOR_BACKEND": "MMAP"},
    ),
    _instant("buffered", run=instanttensor_load, env={"INSTANTTENSOR_BACKEND": "BUFFERED"}),
    _safetensors("pread", run=partial(safetensors_load, backend="pread")),
]
OUR_SAVES = [
    _ours("save_file", run=gpudio_save),
    _ours("save_sharded", run=gpudio_save_sharded),
    _ours("checkpoint", run=partial(checkpoint_save, ours=True)),
]
TUNED_SAVES = [
    _pytorch(f"checkpoint, {CORES} threads", run=partial(checkpoint_save, thread_count=CORES)),
    _fast(f"16 shards, {CORES} threads", run=fastsafetensors_save),
]
DEFAULT_SAVES = [
    _safetensors("save_file", run=safetensors_save),
    _pytorch("checkpoint", run=checkpoint_save),
]
