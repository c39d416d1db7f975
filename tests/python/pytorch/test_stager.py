"""The copy that `async_save` makes: it is private, and its memory is reused and freed."""

import collections
import contextlib
import gc
import io
import mmap
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpudio.torch import _memory, _stager, _staging_memory
from gpudio.torch.checkpoint import FileSystemWriter, Stager
from objects import DTYPES
from support import Moved, in_child, python
from tensors import assert_same, random, total

MIB = 1 << 20
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def empty_pool():
    """The garbage collector is off, because memory must come back without it."""
    _staging_memory.pool.reset()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def blocks(monkeypatch):
    """Weak references to the blocks of staging memory that are made."""
    made, init = [], _staging_memory._Block.__init__

    def record(block, size):
        init(block, size)
        made.append(weakref.ref(block))

    monkeypatch.setattr(_staging_memory._Block, "__init__", record)
    return made


def weights(device, seed=0):
    made = {str(kind): random(33, 7, dtype=kind, device=device, seed=seed) for kind in DTYPES}
    return made | {
        "large": random(5 * MIB + 3, device=device, seed=seed),
        "turned": random(40, 50, device=device, seed=seed).t(),
        "scalar": torch.tensor(seed, device=device),
        "empty": torch.empty(0, 4, device=device),
        "host": random(1001, seed=seed),
    }


def loaded(folder, like):
    state = {name: torch.zeros_like(one, device="cpu") for name, one in like.items()}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    return state


class HeldPlanner(dcp.DefaultSavePlanner):
    """Keeps a save from looking at its state until `go` is set."""

    def __init__(self):
        super().__init__()
        self.go = threading.Event()

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        assert self.go.wait(60)
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


@pytest.fixture
def cuda(monkeypatch):
    """A mock of CUDA that pins `room` steps of 1 MiB, while another stream is being captured."""
    cuda, thread = SimpleNamespace(pinned={}, room=100, unpin_status=0), threading.local()

    def exchange(mode):
        mode[0], thread.mode = getattr(thread, "mode", 0), mode[0]
        return 0

    def register(address, size, _flags):
        if getattr(thread, "mode", 0) != 2:
            return 900
        return 2 if len(cuda.pinned) == cuda.room else cuda.pinned.update({address: size}) or 0

    def unregister(address):
        if getattr(thread, "mode", 0) != 2:
            return 900
        return cuda.unpin_status or cuda.pinned.pop(address) * 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    monkeypatch.setattr(_memory, "_capture_mode_exchange", lambda: exchange)
    monkeypatch.setattr(_staging_memory, "_PIN_STEP", MIB)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    yield cuda
    assert getattr(thread, "mode", 0) == 0


def wait_for_pinning():
    for thread in threading.enumerate():
        if thread.name == "gpudio-pin":
            thread.join()


@pytest.mark.parametrize("writer", [FileSystemWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_later_changes_never_reach_the_checkpoint(tmp_path, device, writer, on_gpu):
    stager = Stager(on_gpu=on_gpu) if on_gpu or writer is not FileSystemWriter else None
    for round in range(2):  # The second reuses the memory, which is then pinned for a GPU.
        saves = []
        for seed in (2 * round, 2 * round + 1):
            state, planner = weights(device, seed), HeldPlanner()
            options = {"planner": planner, "async_stager": stager}
            future = dcp.async_save(state, storage_writer=writer(tmp_path / str(seed)), **options)
            saves.append((seed, planner, future))
            for tensor in state.values():
                tensor.zero_()
        for seed, planner, future in saves:
            planner.go.set()
            metadata = future.result().state_dict_metadata
            assert_same(loaded(tmp_path / str(seed), state), weights(device, seed))
            assert writer is not FileSystemWriter or not metadata["large"].properties.pin_memory
        wait_for_pinning()


def test_other_values_are_copied_and_keep_their_types(device):
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    inner = collections.OrderedDict(weight=weight, pair=Pair(weight, [1]), size=torch.Size([2]))
    state = {"inner": inner, "bytes": io.BytesIO(b"old"), "other": SimpleNamespace(step=1)}
    state |= {"sparse": torch.eye(3, device=device).to_sparse()}
    state |= {"view": torch.full((2,), 1j, device=device).conj()}
    staged = Stager().stage(state)
    weight.data.zero_(), inner["pair"].right.clear(), state["bytes"].write(b"new")
    state["other"].step = 2
    state["sparse"].values().zero_()
    copy = staged["inner"]
    assert [type(one) for one in (copy, copy["pair"], copy["size"])] == [
        type(inner),
        Pair,
        torch.Size,
    ]
    assert copy["weight"].tolist() == [1, 1, 1] and copy["weight"].requires_grad
    assert copy["pair"].left is copy["weight"] and copy["pair"].right == [1]
    assert (staged["bytes"].getvalue(), staged["other"].step) == (b"old", 1)
    assert torch.equal(staged["sparse"].to_dense(), torch.eye(3))
    assert staged["view"].tolist() == [-1j, -1j]


@pytest.mark.parametrize("kind", [FileSystemWriter, dcp.FileSystemWriter])
def test_saves_in_turn_share_one_block_until_it_is_released(tmp_path, device, blocks, kind):
    planners = [dcp.DefaultSavePlanner() for _ in range(4)]  # Each holds on to its state.
    for seed, planner in enumerate(planners):
        writer = kind(tmp_path, sync_files=False)
        stager = writer if kind is FileSystemWriter else Stager()
        options = {"storage_writer": writer, "planner": planner, "async_stager": stager}
        with torch.inference_mode(seed == 2):
            dcp.async_save(weights(device, seed), **options).result()
        assert_same(loaded(tmp_path, weights("cpu")), weights("cpu", seed))
    wait_for_pinning()
    (block,) = blocks
    assert block().pinned == (block().size if device == "cuda" else 0)
    address = f"{block().address:x}-"
    stager.close()
    assert block() is None and f"\n{address}" not in Path("/proc/self/maps").read_text()


def test_a_failed_save_gives_its_block_back(tmp_path, blocks):
    (tmp_path / "file").touch()
    futures = []
    for _ in range(3):
        futures.append(
            dcp.async_save(weights("cpu"), storage_writer=FileSystemWriter(tmp_path / "file"))
        )
        with pytest.raises(dcp.CheckpointException, match="file"):
            futures[-1].result()
    assert len(blocks) == 1


def test_a_copy_that_the_program_holds_is_never_reused(tmp_path, blocks):
    kept = []

    class Keeper(Stager):
        def stage(self, state_dict):
            kept.append(super().stage(state_dict)["large"][5:])
            return super().stage(state_dict)

    for seed in range(2):
        options = {"storage_writer": FileSystemWriter(tmp_path), "async_stager": Keeper()}
        dcp.async_save(weights("cpu", seed), **options).result()
    Stager().close()
    for seed in range(2):
        assert_same({"": kept[seed]}, {"": weights("cpu", seed)["large"][5:]})


def test_the_pool_keeps_one_block_for_each_kind_of_state(blocks):
    def stage(size):
        return Stager().stage({"a": torch.zeros(size, dtype=torch.uint8)})

    def sizes():
        return sorted(block().size for block in blocks if block())

    overlapping = [stage(MIB) for _ in range(4)]
    assert sizes() == [MIB] * 4
    del overlapping
    stage(MIB)
    assert sizes() == [MIB]
    stage(8 * MIB)
    assert sizes() == [8 * MIB]
    made = len(blocks)
    for size in (MIB, 8 * MIB, MIB, 7 * MIB):
        stage(size)
    assert sizes() == [MIB, 8 * MIB] and len(blocks) == made + 1


def test_a_state_that_is_too_large():
    with pytest.raises(MemoryError, match="use dcp.save"):
        Stager().stage({"a": torch.zeros(1).expand(1 << 55)})


def test_a_forked_child_stages_by_itself():
    staged = Stager().stage(weights("cpu"))

    def child():
        assert_same(Stager().stage(weights("cpu", 1)), weights("cpu", 1))
        assert_same(staged, weights("cpu"))

    assert in_child(child) == 0


@pytest.mark.parametrize("steps", [100, 2])
def test_pinning_in_steps_on_a_mock_of_cuda(monkeypatch, blocks, cuda, steps):
    """No copy spans two steps, a refusal costs only speed, and each step is unpinned."""
    pinned, cuda.room, copies, copy = cuda.pinned, steps, [], torch.Tensor.copy_

    def record(target, source, non_blocking=False):
        copies.extend([(target.data_ptr(), target.nbytes)] * non_blocking)
        return copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", record)
    state = {str(n): random(n) for n in (5, 300_001, 7, 900_000)}
    Stager().stage(state)
    blocks[0]().start_pinning(0)
    wait_for_pinning()
    takes_dma, as_gpu = _staging_memory._takes_dma, SimpleNamespace(is_cuda=True)
    monkeypatch.setattr(_staging_memory, "_takes_dma", lambda _, *rest: takes_dma(as_gpu, *rest))
    state = {name: random(len(one), seed=1) for name, one in state.items()}
    assert_same(Stager().stage(state), state)
    assert sum(size for _, size in copies) == total(state) - (steps == 2) * 3_600_000
    for start, size in copies:
        assert any(at <= start and start + size <= at + n for at, n in pinned.items())
    Stager().close()
    assert not pinned


def test_memory_that_stays_pinned_stays_mapped(blocks, cuda):
    Stager().stage({"a": random(1000)})
    blocks[0]().start_pinning(0)
    wait_for_pinning()
    cuda.unpin_status = 1
    Stager().close()
    ((address, size),) = cuda.pinned.items()
    assert blocks[0]() is None
    assert _staging_memory._libc.madvise(address, size, mmap.MADV_NORMAL) == 0


def test_a_thread_that_outlasts_an_interrupt_keeps_its_block(monkeypatch, blocks):
    visits = []

    def interrupted(_tensors, visit):
        visits.append(visit)
        raise KeyboardInterrupt

    monkeypatch.setattr(_staging_memory, "visit_pieces", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        Stager().stage({"a": random(1000)})
    Stager().close()
    assert blocks[0]() is not None
    visits.clear()
    Stager().close()
    assert blocks[0]() is None


def test_staging_waits_for_the_clones_within_other_objects(monkeypatch, device):
    awaited = []
    monkeypatch.setattr(_stager, "synchronize_streams", awaited.extend)
    staged = Stager().stage({"other": SimpleNamespace(mean=torch.ones(3, device=device))})
    assert any(one is staged["other"].mean for one in awaited)


BESIDE_A_CAPTURE = """
import threading, torch, zlib
from concurrent.futures import ThreadPoolExecutor
from gpudio.torch import _memory, _pieces, _staging_memory
from gpudio.torch.checkpoint import Stager

count, data = torch.zeros(1, device="cuda").add_(1), torch.arange(5 << 20, device="cuda")
crc, go, pin = zlib.crc32(data.cpu().numpy()), threading.Event(), _staging_memory._pin
_staging_memory._pin = lambda *arguments: go.wait(60) and pin(*arguments)
Stager().stage({"data": data})
block = _staging_memory.pool._leases[0].block
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), ThreadPoolExecutor() as saver:
    count.add_(1)
    go.set()
    block._pinning.join()
    assert block.pinned == block.size
    saver.submit(_memory.synchronize_streams, [data]).result()
    for _ in range(8):  # The threads go through all the streams of PyTorch's pool.
        assert saver.submit(_pieces.crc32s, [data]).result() == [crc]
graph.replay()
assert count.item() == 2
"""


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_pinning_and_crcs_spare_a_graph_capture(device):
    """It has a process of its own, since a cancelled capture would fail the later tests too."""
    done = python(BESIDE_A_CAPTURE, PYTHONPATH=os.pathsep.join(sys.path))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_snapshot_stays_on_the_gpu_only_as_long_as_its_save(tmp_path, device, monkeypatch):
    state, stager = {"a": random(5 * MIB, device=device)}, Stager(on_gpu=True)
    before = torch.cuda.memory_allocated()
    with Moved("write") as written:
        dcp.async_save(
            state, storage_writer=FileSystemWriter(tmp_path), async_stager=stager
        ).result()
    stager.close()
    assert written.gpu == total(state) and torch.cuda.memory_allocated() == before
    monkeypatch.setattr(_stager, "addressable_copy", lambda _: torch.empty(1 << 45, device=device))
    with pytest.warns(UserWarning, match="no room for a snapshot"):
        assert stager.stage(state)["a"].is_cpu


def test_two_ranks_are_killed_and_resume_bit_for_bit(tmp_path, device):
    script = Path(__file__).with_name("killed_training.py")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script, tmp_path, device], env=env, check=True, timeout=300)
