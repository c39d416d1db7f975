"""The model, and the measurements. Each generator yields results, and runs in its own process."""

import ctypes
import gc
import importlib
import mmap
import os
import shutil
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import contenders
import gpudio
import numpy as np
import torch
from gpudio.torch import save_sharded

MIB = 1 << 20
SHARDS = 4
RUNS = 3
REPEAT_UNDER = 1.0  # seconds: a slower run is not repeated


def shapes(size):
    """The layers of a Llama, in 2-byte values, and an embedding that fills up `size` bytes."""
    width = 4096 if size >= 1 << 30 else 256
    layer = {"q": (width, width), "o": (width, width), "norm1": (width,), "norm2": (width,)}
    layer |= dict.fromkeys("kv", (width // 4, width))
    layer |= dict.fromkeys(("up", "gate", "down"), (width * 7 // 2, width))
    layer_size = 2 * sum(torch.Size(shape).numel() for shape in layer.values())
    count = size * 15 // 16 // layer_size
    rest = {"embedding": ((size - count * layer_size) // (2 * width), width)}
    return rest | {f"layers.{n}.{name}": s for n in range(count) for name, s in layer.items()}


def generate(options):
    generator = torch.Generator(options.device).manual_seed(1)
    for name, shape in shapes(options.size).items():
        bits = torch.empty(shape, dtype=torch.int16, device=options.device)
        yield name, bits.random_(-(1 << 15), 1 << 15, generator=generator).view(torch.bfloat16)


def verify(tensors, options):
    for name, expected in generate(options):
        if not torch.equal(tensors[name].view(torch.int16), expected.view(torch.int16)):
            raise ValueError(f"wrong data in {name}")


def settle(options):
    """Waits for the GPU."""
    if options.device != "cpu":
        torch.cuda.synchronize()


def release(options):
    """Empties PyTorch's cache, so that every load pays for its allocations."""
    gc.collect(1)
    if options.device != "cpu":
        torch.cuda.empty_cache()


def timed(work, options):
    settle(options)
    start, cpu = time.perf_counter(), time.process_time()
    value = work()
    settle(options)
    return value, (time.perf_counter() - start, time.process_time() - cpu)


def summary(workload, size, runs):
    speeds = [size / seconds / 1e9 for seconds, _ in runs]
    cpu = statistics.median(cpu for _, cpu in runs) / size * 1e9
    return {"workload": workload, "gbps": statistics.median(speeds), "runs": speeds, "cpu": cpu}


def again(runs):
    return not runs or (len(runs) < RUNS and runs[-1][0] < REPEAT_UNDER * (2 - len(runs) / 2))


def files_in(folder):
    return sorted(map(str, folder.glob("*.safetensors")))


def cached_share(files):
    libc, pages = ctypes.CDLL(None), []
    for path in files:
        view = np.memmap(path, mode="r")
        pages.append(np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8))
        start, vector = (ctypes.c_void_p(array.ctypes.data) for array in (view, pages[-1]))
        if libc.mincore(start, ctypes.c_size_t(len(view)), vector):
            raise OSError(f"mincore failed for {path}")
    return float((np.concatenate(pages) & 1).mean())


def read_all(files, flags=0, threads=32, block=4 * MIB):
    descriptors = [os.open(path, os.O_RDONLY | flags) for path in files]
    blocks = [(fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, block)]

    def read(first):
        buffer = mmap.mmap(-1, block, mmap.MAP_PRIVATE)
        for fd, offset in blocks[first::threads]:
            os.preadv(fd, [buffer], offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    for fd in descriptors:
        os.close(fd)


def set_cache(files, cold):
    if not cold:
        if cached_share(files) < 1:
            read_all(files)
        return
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(files) > 0.01:
        raise OSError("the files stay in the page cache: is --disk a disk?")


def prepare(options):
    """Writes the model, and measures the link."""
    tensors = dict(generate(options))
    save_sharded(tensors, options.models["tmpfs"], max_shard_size=options.size // SHARDS * 21 // 20)

    def copy(source):  # As a download would write it, not through gpudio.
        with open(source, "rb") as old, open(options.models["cached"] / source.name, "wb") as new:
            shutil.copyfileobj(old, new, 8 * MIB)
            new.flush()
            os.fsync(new.fileno())

    options.models["cached"].mkdir()
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(copy, options.models["tmpfs"].iterdir()))
    if options.device == "cpu":
        return
    host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    gpu = host.to(options.device)
    for workloads, to, source in [(("cached", "tmpfs"), gpu, host), (("save",), host, gpu)]:

        def copies(to=to, source=source):
            for _ in range(4):
                to.copy_(source, non_blocking=True)

        runs = [timed(copies, options)[1] for _ in range(RUNS)]
        for workload in workloads:
            yield summary(workload, 4 * host.nbytes, runs) | {"gpu": torch.cuda.get_device_name()}


def disk(options):
    files = files_in(options.models["cold"])
    start, cpu = time.perf_counter(), time.process_time()
    read_all(files, os.O_DIRECT)
    yield summary("cold", options.size, [(time.perf_counter() - start, time.process_time() - cpu)])


def used_gpu_memory():
    free, total = torch.cuda.mem_get_info()
    return total - free


def peak_gpu_memory(work):
    """The most memory that the driver has given out while `work` runs, sampled every 2 ms."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(used_gpu_memory())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        _tensors = work()
        return max(*samples, used_gpu_memory(), 0)
    finally:
        done.set()
        thread.join()


def routes_since(before, direction):
    now = gpudio.stats()[direction]["routes"]
    moved = {
        name: n["bytes"] - before[direction]["routes"][name]["bytes"] for name, n in now.items()
    }
    return {name: size for name, size in moved.items() if size}


def load(contender, workloads, options):
    importlib.import_module(contender.module)
    on_gpu, ours = options.device != "cpu", contender.library == "gpudio"
    if on_gpu:
        verify_once = torch.empty(8, dtype=torch.int16, device=options.device).random_()
        torch.equal(verify_once, verify_once)  # Loads the kernels that `verify` needs.
        baseline = used_gpu_memory()
    for workload in workloads:
        files, runs, before = files_in(options.models[workload]), [], gpudio.stats()

        def work(files=files):
            return contender.run(files, options.device)

        while again(runs):
            set_cache(files, cold=workload == "cold")
            tensors, run = timed(work, options)
            runs.append(run)
            verify(tensors, options)
            del tensors
            release(options)
        result = summary(workload, options.size, runs)
        if ours:
            result["routes"] = routes_since(before, "read")
        if ours and on_gpu and workload != "cold":  # Sampling disturbs, so this run is not timed.
            result["extra_gpu_mib"] = (peak_gpu_memory(work) - baseline - options.size) / MIB
            release(options)
        yield result


def save(contender, options):
    importlib.import_module(contender.module)
    tensors, folder, runs = dict(generate(options)), options.models["save"], []
    while again(runs):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        runs.append(timed(lambda: contender.run(tensors, folder), options)[1])
        if sum(seconds for seconds, _ in runs) > REPEAT_UNDER:  # Removing a copy takes as long.
            break
    verify(contenders.read_back(folder, tensors), options)
    yield summary("save", options.size, runs)
