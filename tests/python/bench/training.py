#!/usr/bin/env python3
"""Times scattered samples, small files, model slices and training, each beside its peer.

The sides of a row take turns, and the data that each has read is checked outside the timing.
"""

import argparse
import fnmatch
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gpudio
import numpy as np
import torch
import workloads as w
from gpudio.torch import Loader, NpyArrays, Shard, load_file, save_file
from torch.utils.data import DataLoader

Options = argparse.Namespace
FILE_BYTES, IMAGE = 110_000, (3, 224, 224)
STEPS = 32  # of training, in an epoch


@dataclass
class Side:
    name: str
    run: Callable[[], Any]
    units: float
    """How much one run does: GB, or images."""
    check: Callable[[Any], bool]


@dataclass
class Row:
    name: str
    ours: Side
    peers: list[Side]
    unit: str = "GB/s"
    before_each_run: Callable[[], None] = lambda: None


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def samples(folder: Path, options: Options) -> Iterator[Row]:
    """Batches of random samples from one cached file. Each call has offsets of its own."""
    path, calls = folder / "samples", 20
    noise((2 << 30) // options.shrink // 4096, 4096).tofile(path)
    for size, count in (512, 4096), (4096, 4096), (512, 40_960):
        table = np.memmap(path, mode="r").reshape(-1, size)
        buffer = torch.empty(count, size, dtype=torch.uint8, device=options.device)
        pinned = torch.empty(count, size, dtype=torch.uint8, pin_memory=buffer.is_cuda)
        dice = np.random.default_rng(1)

        def batches(read, table=table, dice=dice, count=count, buffer=buffer):
            for rows in dice.integers(0, len(table), (calls, count)):
                read(rows)
            return buffer, table, rows

        with gpudio.File(path) as file:

            def ours(rows, buffer=buffer, size=size, file=file):
                file.read_batch(buffer, rows * size, size).result()

            def indexed(rows, buffer=buffer, table=table):
                buffer.copy_(torch.from_numpy(table[rows]))

            def into_pinned(rows, buffer=buffer, table=table, pinned=pinned):
                np.take(table, rows, axis=0, out=pinned.numpy(), mode="clip")
                buffer.copy_(pinned)

            def side(name, read, gigabytes=calls * buffer.nbytes / 1e9, batches=batches):
                return Side(name, partial(batches, read), gigabytes, holds_rows)

            peers = [side("numpy.memmap", indexed), side("numpy.memmap, pinned", into_pinned)]
            yield Row(f"{count} samples of {size} B", side("read_batch", ours), peers)


def holds_rows(result: tuple[torch.Tensor, np.ndarray, np.ndarray]) -> bool:
    buffer, table, rows = result
    return np.array_equal(buffer.cpu().numpy(), table[rows])


class FileBatches(torch.utils.data.Dataset):
    """Reads each batch of files into one tensor, which spares the DataLoader a copy."""

    def __init__(self, paths: list[str]) -> None:
        self.batches = [paths[start : start + 128] for start in range(0, len(paths), 128)]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> torch.Tensor:
        batch = torch.empty(len(self.batches[index]), FILE_BYTES, dtype=torch.uint8).share_memory_()
        for path, row in zip(self.batches[index], batch.numpy(), strict=True):
            with open(path, "rb", buffering=0) as file:
                file.readinto(row)
        return batch


def data_loader(dataset: Any, options: Options, workers: int, **more: Any) -> DataLoader:
    pins = options.device != "cpu"
    return DataLoader(
        dataset, num_workers=workers, pin_memory=pins, persistent_workers=True, **more
    )


def small_files(folder: Path, options: Options) -> Iterator[Row]:
    data = noise(20_000 // options.shrink, FILE_BYTES)
    paths = [str(folder / f"{number}.bin") for number in range(len(data))]
    for path, row in zip(paths, data, strict=True):
        row.tofile(path)
    buffer = torch.empty(data.shape, dtype=torch.uint8, device=options.device)
    loader = data_loader(FileBatches(paths), options, options.workers, batch_size=None)

    def by_data_loader() -> None:
        for batch, place in zip(loader, buffer.split(128), strict=True):
            place.copy_(batch, non_blocking=True)

    def side(name: str, run: Callable[[], Any]) -> Side:
        return Side(name, run, data.nbytes / 1e9, lambda _: np.array_equal(buffer.cpu(), data))

    ours = side("read_files", partial(gpudio.read_files, buffer, paths))
    peer = side(f"DataLoader, {options.workers} workers", by_data_loader)
    yield Row(f"{len(paths)} files of 110 kB", ours, [peer], before_each_run=buffer.zero_)


def model_parts(folder: Path, options: Options) -> Iterator[Row]:
    """Parts of models, beside gpudio's own load of a whole one."""
    options.size = (4 << 30) // options.shrink
    model = dict(w.generate(options))
    values = torch.from_numpy(noise(16_000 // options.shrink, 256 << 10)).to(options.device)
    small = {str(number): row for number, row in enumerate(values)}
    columns = {name: tensor.chunk(8, -1)[3] for name, tensor in model.items()}
    save_file(model, folder / "model")
    save_file({name: row.clone() for name, row in small.items()}, folder / "small")

    def side(name: str, file: str, expected: dict[str, torch.Tensor], **more: Any) -> Side:
        def check(loaded: dict[str, torch.Tensor]) -> bool:
            pairs = ((loaded[name], tensor.contiguous()) for name, tensor in expected.items())
            return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)

        size = sum(tensor.nbytes for tensor in expected.values()) / 1e9
        return Side(name, partial(load_file, folder / file, options.device, **more), size, check)

    whole, release = [side("the whole model", "model", model)], partial(w.release, options)
    rank = side("load_file", "model", columns, slices=lambda *_: Shard(-1, 3, 8))
    yield Row("one rank of eight, by columns", rank, whole, before_each_run=release)
    many = side("load_file", "small", small)
    yield Row(f"{len(small)} tensors of 256 KiB", many, whole, before_each_run=release)


class Images(torch.utils.data.Dataset):
    def __init__(self, path: Path, labels: torch.Tensor) -> None:
        self.path, self.labels = path, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        # A mapping that was kept would keep the cold rows' pages cached.
        return torch.from_numpy(np.load(self.path, mmap_mode="r")[rows]), self.labels[rows]


def as_they_are(batch: Any) -> Any:
    return batch


def training(folder: Path, options: Options) -> Iterator[Row]:
    """One epoch of training on images in a `.npy` array, with mixed precision."""
    if options.model == "linear":
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(int(np.prod(IMAGE)), 10))
    else:
        import torchvision

        model = torchvision.models.get_model(options.model)
    model.to(options.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def epoch(make_batches: Callable[[], Any]) -> torch.Tensor:
        seen = []
        for batch in make_batches():
            images, classes = (part.to(options.device, non_blocking=True) for part in batch)
            with torch.autocast(images.device.type, enabled=images.is_cuda):
                scores = model(images.to(torch.float32, memory_format=torch.channels_last) / 255)
                loss = torch.nn.functional.cross_entropy(scores, classes % 10)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(classes)
        return torch.cat(seen)

    for size in 32, 256:
        yield from training_rows(folder / f"images-{size}.npy", size, epoch, options)


def training_rows(
    path: Path, size: int, epoch: Callable[[Any], torch.Tensor], options: Options
) -> Iterator[Row]:
    """The rows for one batch size. `epoch` trains on some batches, and returns their labels."""
    labels = torch.arange(max(STEPS * size // options.shrink, 1))
    np.save(path, noise(len(labels), *IMAGE))
    os.sync()

    def side(name: str, make_batches: Callable[[], Any]) -> Side:
        def is_whole(seen: torch.Tensor) -> bool:
            return torch.equal(seen.sort()[0].cpu(), labels)

        return Side(name, partial(epoch, make_batches), len(labels), is_whole)

    # The source is made anew for each epoch, since its mapping would keep its pages cached.
    ours = side("Loader", lambda: Loader((NpyArrays(path), labels), size, options.device))
    peers, more = [], {"batch_size": size, "shuffle": True, "collate_fn": as_they_are}
    for workers in sorted({min(2, options.workers), options.workers}):
        loader = data_loader(Images(path, labels), options, workers, **more)
        peers.append(side(f"DataLoader, {workers} workers", partial(iter, loader)))
    for state in "cached", "cold":
        prepare = partial(w.set_cache, [path], state == "cold")
        yield Row(f"{options.model}, batches of {size}, {state}", ours, peers, "images/s", prepare)


def cpu_seconds() -> float:
    """The CPU time of this process and of its living children, such as a DataLoader's workers."""
    ticks = 0
    for listing in Path("/proc/self/task").glob("*/children"):
        for child in listing.read_text().split():
            fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def measure(row: Row, options: Options) -> dict[str, Any]:
    sides = [row.ours, *row.peers]
    runs: list[list[tuple[float, float]]] = [[] for _ in sides]
    for _ in range(1 + options.rounds):  # The first round is a warm-up.
        for side, own in zip(sides, runs, strict=True):
            row.before_each_run()
            cpu = cpu_seconds()
            result, (seconds, _) = w.timed(side.run, options)
            own.append((side.units / seconds, (cpu_seconds() - cpu) / seconds))
            if not side.check(result):
                raise ValueError(f"{row.name}: {side.name} gave wrong data")
            del result
    ours, *peers = (
        {
            "name": side.name,
            "speed": statistics.median(speed for speed, _ in own[1:]),
            "cores": statistics.median(cores for _, cores in own[1:]),
        }
        for side, own in zip(sides, runs, strict=True)
    )
    for peer in peers:
        peer["ratio"] = ours["speed"] / peer["speed"]
        cells = [
            f"{one['name']}: {one['speed']:.4g} {row.unit}, {one['cores']:.2f} cores"
            for one in (ours, peer)
        ]
        print(f"| {row.name} | {' | '.join(cells)} | {peer['ratio']:.2f}× |", flush=True)
    return {"name": row.name, "unit": row.unit, "ours": ours, "peers": peers}


def main() -> None:
    groups = {group.__name__: group for group in (samples, small_files, model_parts, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=groups, help="may be repeated")
    parser.add_argument("--skip", default="", metavar="PATTERN", help="rows to leave out")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--disk", default=os.environ.get("GPUDIO_TEST_DIR", "/var/tmp"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=12, help="of the DataLoader")
    parser.add_argument("--model", default="resnet50", help="one of torchvision's, or linear")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes of the files")
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), []
    print("| work | gpudio | peer | ratio |\n|---|---|---|---|")
    for name in options.only or groups:
        with tempfile.TemporaryDirectory(dir=options.disk) as folder:
            for row in groups[name](Path(folder), options):
                if not fnmatch.fnmatch(row.name, options.skip):
                    results.append(measure(row, options))
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
