#!/usr/bin/env python3
"""Times where an unchanged PyTorch program waits, first as it is and then with gpudio's switch on.

The model is a random Llama of 7.9 GB, and its files stay in the page cache. What each side has
loaded or saved is checked outside the timing. The sides are compared by their medians, which leave
out the libraries' own warm-up.

Each result is printed and saved as soon as it is known. A row that fails does not stop the others.
"""

import argparse
import contextlib
import fnmatch
import gc
import json
import shutil
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gpudio.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from gpudio.torch import load_archive, load_file, save_archive, save_file
from gpudio.torch.checkpoint import FileSystemReader, FileSystemWriter, Stager

ROWS = ["from_pretrained", "Module.to", "save_pretrained", "torch.load", "torch.save", "async_save"]


@dataclass
class Runs:
    seconds: list[float] = field(default_factory=list)
    gpu_bytes: int = 0
    """The most GPU memory that a run has taken, its result included."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Bench:
    def __init__(self, options: argparse.Namespace, disk: Path, tmpfs: Path) -> None:
        self.options, self.disk, self.tmpfs, self.device = options, disk, tmpfs, options.device
        self.is_gpu = torch.device(self.device).type == "cuda"
        width = options.hidden
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=width * 43 // 16,
            vocab_size=width * 125 // 8,
            num_attention_heads=width // 128,
            num_hidden_layers=options.layers,
        )
        with torch.device(self.device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.state = self.model.state_dict()
        self.size = sum(tensor.nbytes for tensor in self.state.values())

    def time(self, runs: Runs, work: Callable[[], Any]) -> Any:
        if self.is_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        result = work()
        if self.is_gpu:
            torch.cuda.current_stream().synchronize()
        runs.seconds.append(time.perf_counter() - start)
        runs.gpu_bytes = max(runs.gpu_bytes, torch.cuda.max_memory_allocated() - before)
        return result

    def check(self, state: dict[str, torch.Tensor]) -> None:
        if not all(torch.equal(state[name], tensor) for name, tensor in self.state.items()):
            raise RuntimeError("a load or a save has changed the model's values")

    def prepare(self, row: str) -> None:
        if row in ("from_pretrained", "Module.to"):
            self.model.config.save_pretrained(self.disk / "model")
            save_file(self.state, self.disk / "model/model.safetensors", sync=False)
        elif row == "torch.load":
            save_archive(self.state, self.disk / "model.pt", sync=False)

    def run(self, row: str, runs: Runs) -> None:
        """Runs a load or a save once. Each load has to allocate its GPU memory."""
        gc.collect()
        torch.cuda.empty_cache()
        device, load = self.device, partial(type(self.model).from_pretrained, self.disk / "model")
        if row == "from_pretrained":
            self.check(self.time(runs, lambda: load(device_map=device)).state_dict())
        elif row == "Module.to":
            self.check(self.time(runs, lambda: load().to(device)).state_dict())
        elif row == "torch.load":
            path = self.disk / "model.pt"
            self.check(self.time(runs, lambda: torch.load(path, device, mmap=self.is_gpu)))
        elif row == "save_pretrained":
            with tempfile.TemporaryDirectory(dir=self.disk) as folder:
                self.time(runs, lambda: self.model.save_pretrained(folder))
                self.check(load_file(folder, device))
        else:
            with tempfile.TemporaryDirectory(dir=self.tmpfs) as folder:
                self.time(runs, lambda: torch.save(self.state, f"{folder}/saved"))
                self.check(load_archive(f"{folder}/saved", device))

    def repeat(self, row: str, side: str) -> Runs:
        """Runs one side of a row in each round."""
        runs = Runs()
        for _ in range(self.options.rounds):
            before = served_bytes()
            self.run(row, runs)
            # `Module.to` leaves the smallest tensors to PyTorch.
            if side == "gpudio" and served_bytes() - before < 0.99 * self.size:
                calls = gpudio.torch.accelerated_calls()
                raise RuntimeError(f"it took {runs.seconds} s, and was not served: {calls}")
        return runs

    def stalls(self) -> dict[str, Runs]:
        """Times the stall of each kind of `async_save`, and the copies that they are held to."""
        runs, folder = defaultdict[str, Runs](Runs), self.tmpfs / "checkpoint"

        def save(name: str, call: Callable[..., Any], **options: Any) -> None:
            writer = FileSystemWriter(folder)
            result = self.time(
                runs[name], lambda: call(self.state, storage_writer=writer, **options)
            )
            if call is dcp.async_save:
                result.result()
            loaded = {name: torch.empty_like(one) for name, one in self.state.items()}
            dcp.load(loaded, storage_reader=FileSystemReader(folder))
            self.check(loaded)
            shutil.rmtree(folder)

        source = torch.empty(min(self.size, 1 << 28), dtype=torch.uint8, device=self.device)
        pinned = torch.zeros(len(source), dtype=torch.uint8, pin_memory=self.is_gpu)
        lengths = [min(len(source), self.size - at) for at in range(0, self.size, len(source))]
        for _ in range(self.options.rounds):
            self.time(runs["pinned copy"], lambda: [pinned[:n].copy_(source[:n]) for n in lengths])
            save("blocking save", dcp.save)
        save("first", dcp.async_save)
        time.sleep(self.options.pause)
        for _ in range(self.options.rounds):
            save("later", dcp.async_save)
        for _ in range(self.options.rounds):
            save("GPU snapshot", dcp.async_save, async_stager=Stager(on_gpu=True))
        return runs

    def stock_stalls(self) -> dict[str, Runs]:
        """Times the staging of PyTorch's writer, which is its stall. Its slow write is left out."""
        runs, folder = defaultdict[str, Runs](Runs), self.tmpfs / "checkpoint"
        for _ in range(self.options.rounds):
            self.time(runs["stock"], lambda: dcp.FileSystemWriter(folder).stage(self.state))
        # Its cache is pinned memory, which needs a GPU.
        if self.is_gpu:
            writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=True)
            for name in ["stock, cached, first"] + ["stock, cached, later"] * self.options.rounds:
                self.time(runs[name], lambda: writer.stage(self.state))
        return runs


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--disk", help="a folder for the loads and save_pretrained; the temporary one by default")
    add("--tmpfs", default="/dev/shm", help="a folder for torch.save and the checkpoints")
    add("--layers", type=int, default=17)
    add("--hidden", type=int, default=4096, help="the model's width, a multiple of 128")
    add("--rounds", type=int, default=3, help="runs of each load and save")
    add("--pause", type=float, default=4, help="seconds between the first async save and the next")
    add("--only", action="append", help=f"a pattern for the rows to run, of {', '.join(ROWS)}")
    add("--json", type=Path, help="a file for every run's time")
    options = parser.parse_args()
    options.rows = [r for r in ROWS if any(fnmatch.fnmatch(r, p) for p in options.only or "*")]
    if not options.rows or options.rounds < 1 or options.hidden < 128 or options.hidden % 128:
        parser.error(
            "--only must match a row, --rounds be positive, and --hidden a multiple of 128"
        )
    return options


class Results:
    """The runs of each row's sides, and the failures. The JSON file always has all so far."""

    def __init__(self, size: int, path: Path | None) -> None:
        self.size, self.path = size, path
        self.rows: dict[str, dict[str, Runs]] = {}
        self.failures: dict[str, str] = {}

    def add(self, row: str, side: str, runs: Runs) -> None:
        self.rows.setdefault(row, {})[side] = runs
        each = ", ".join(f"{seconds * 1e3:.0f}" for seconds in runs.seconds)
        print(f"{row}, {side}: {each} ms", flush=True)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Notes a failure of the block instead of raising it, and then saves the results."""
        try:
            yield
        except (Exception, dcp.CheckpointException):
            self.failures[name] = traceback.format_exc()
            print(f"{name} failed: {self.failures[name]}", flush=True)
        if self.path:
            rows = {
                row: {side: asdict(runs) for side, runs in sides.items()}
                for row, sides in self.rows.items()
            }
            report = {"bytes": self.size, "rows": rows, "failures": self.failures}
            self.path.write_text(json.dumps(report, indent=2) + "\n")


def measure(bench: Bench, rows: list[str], results: Results) -> None:
    # The switch cannot be turned off, so all stock runs come first.
    compared = [row for row in rows if row != ROWS[-1]]
    for row in compared:
        with results.step(f"{row}, stock"):
            bench.prepare(row)
            results.add(row, "stock", bench.repeat(row, "stock"))
    gpudio.torch.accelerate("gpu" if bench.is_gpu else "all")
    for row in compared:
        with results.step(f"{row}, gpudio"):
            results.add(row, "gpudio", bench.repeat(row, "gpudio"))
    if ROWS[-1] in rows:
        for stalls in (bench.stalls, bench.stock_stalls):
            with results.step(f"{ROWS[-1]}, {stalls.__name__}"):
                for name, runs in stalls().items():
                    results.add(ROWS[-1], name, runs)


def served_bytes() -> int:
    return sum(row["bytes"] for row in gpudio.torch.accelerated_calls())


def show(results: dict[str, dict[str, Runs]], size: int) -> None:
    print("\n| work | stock, GB/s | gpudio, GB/s | ratio | more GPU memory |")
    print("|---|---|---|---|---|")
    for row, sides in results.items():
        if sides.keys() == {"stock", "gpudio"}:
            stock, ours = sides.values()
            speeds = f"{size / stock.median / 1e9:.2f} | {size / ours.median / 1e9:.2f}"
            more = (ours.gpu_bytes - stock.gpu_bytes) / 2**20
            print(f"| {row} | {speeds} | {stock.median / ours.median:.1f}× | {more:.0f} MiB |")
    if ROWS[-1] in results:
        print("\n| async_save | stall, ms | each run |\n|---|---|---|")
        for name, runs in results[ROWS[-1]].items():
            each = ", ".join(f"{seconds * 1e3:.0f}" for seconds in runs.seconds)
            print(f"| {name} | {runs.median * 1e3:.0f} | {each} |")


def main() -> None:
    options = parse()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    transformers.logging.disable_progress_bar()
    with (
        tempfile.TemporaryDirectory(dir=options.disk) as disk,
        tempfile.TemporaryDirectory(dir=options.tmpfs) as tmpfs,
    ):
        bench = Bench(options, Path(disk), Path(tmpfs))
        print(f"{bench.size / 1e9:.2f} GB in {len(bench.state)} tensors, on {options.device}\n")
        results = Results(bench.size, options.json)
        measure(bench, options.rows, results)
        show(results.rows, bench.size)
        sys.stdout.flush()
    if results.failures:
        sys.exit(f"failed: {'; '.join(results.failures)}")


if __name__ == "__main__":
    main()
