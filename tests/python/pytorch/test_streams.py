"""Order against real kernels, and GPU memory."""

import gpudio
import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpudio.torch import Shard, checkpoint, load_file, save_file
from gpudio.torch._mapped_copies import MappedCopies
from support import Moved

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU"),
]
SIZE = 4 << 20


@pytest.fixture(params=["default stream", "side stream"], autouse=True)
def stream(request):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side stream" else None):
        yield
    torch.cuda.synchronize()


def filled_late(value, tensor=None):
    """A tensor that gets its value only after about 100 ms."""
    if tensor is None:
        tensor = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(200_000_000)
    return tensor.fill_(value)


def test_saves_see_queued_kernels(tmp_path):
    save_file({"w": filled_late(7)}, tmp_path / "m")
    assert load_file(tmp_path / "m")["w"].eq(7).all()
    dcp.save({"w": filled_late(8)}, storage_writer=checkpoint.FileSystemWriter(tmp_path / "c"))
    state = {"w": filled_late(9)}
    dcp.load(state, storage_reader=checkpoint.FileSystemReader(tmp_path / "c"))
    assert state["w"].eq(8).all()


def test_a_load_waits_for_kernels_on_recycled_memory(tmp_path):
    save_file({"w": torch.ones(SIZE, dtype=torch.uint8)}, tmp_path / "m")
    address = filled_late(9).data_ptr()
    loaded = load_file(tmp_path / "m", 0)["w"]
    assert loaded.data_ptr() == address
    assert loaded.eq(1).all()


def test_a_mapped_copy_follows_kernels_and_is_complete_for_any_stream(tmp_path):
    torch.save(torch.ones(SIZE), tmp_path / "m")
    source, half = torch.load(tmp_path / "m", mmap=True), torch.zeros(SIZE, device="cuda").half()
    with MappedCopies() as mode:
        whole = filled_late(9, torch.zeros(SIZE, device="cuda")).copy_(source)
        filled_late(9, half).copy_(source)
    assert torch.cuda.current_stream().query()
    assert whole.eq(1).all() and half.eq(1).all()
    assert mode.served_bytes == 2 * source.nbytes or "overlay" in str(mode.reasons)


def test_futures_follow_kernels_without_blocking(tmp_path):
    tensor = filled_late(1)
    with gpudio.File(tmp_path / "f", "w") as file:
        file.write(tensor)
        future = file.write_async(filled_late(5, tensor), 0)
        assert not torch.cuda.current_stream().query()
        assert future.result() == SIZE
        assert file.read(filled_late(6, tensor)) == SIZE
    assert (tmp_path / "f").read_bytes() == b"\5" * SIZE
    assert tensor.eq(5).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
def test_tensors_on_a_gpu_that_is_not_current(tmp_path):
    with torch.cuda.device(1):
        tensor = filled_late(3)
    with gpudio.File(tmp_path / "f", "w") as file:
        file.write(tensor)
        file.read(tensor.zero_())
    assert tensor.eq(3).all() and torch.cuda.current_device() == 0


def test_cupy(tmp_path):
    cupy = pytest.importorskip("cupy")

    class OnlyInterface:
        def __init__(self, array):
            self.__cuda_array_interface__ = array.__cuda_array_interface__

    data = bytes(range(256)) * 100
    (tmp_path / "f").write_bytes(data)
    for wrap in (OnlyInterface, lambda array: array):
        array = cupy.empty(len(data) // 4, "f4")
        with Moved("read") as read, gpudio.File(tmp_path / "f") as file:
            file.read(wrap(array))
        assert array.get().tobytes() == data and read.gpu == len(data)


def test_column_slices_need_little_memory_beyond_the_tensors(tmp_path):
    whole = torch.randint(256, (1 << 16, 1 << 12), dtype=torch.uint8, device="cuda")
    save_file({"w": whole}, tmp_path / "m", sync=False)
    torch.cuda.reset_peak_memory_stats()
    part = load_file(tmp_path / "m", "cuda", slices={"w": Shard(1, 1, 2)})["w"]
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 128 << 20
    assert torch.equal(part, whole[:, 2048:])
    (tmp_path / "m").unlink()
