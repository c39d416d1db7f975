#!/usr/bin/env python3
"""Times where an unchanged PyTorch program waits, first as it is and then with gpudio's switch on.

The model is a random Llama of 7.9 GB, and its files stay in the page cache. What each side has
loaded or saved is checked outside the timing. The stock saves are slow, so by default they write
only a quarter of the model, and the sides are compared by the speed of their best runs.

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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import gpudio.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from gpudio.torch import load_archive, load_file, save_archive, save_file
from gpudio.torch.checkpoint import FileSystemReader, FileSystemWriter, Stager

ROWS = ["from_pretrained", "save_pretrained", "torch.load", "torch.save", "async_save"]
MAX_RUNS = 5


@dataclass
class Runs:
    seconds: list[float] = field(default_factory=list)
    gpu_bytes: int = 0
    """The most GPU memory that a run has taken, its result included."""
    size: int = 0
    """The bytes that each run has loaded or saved. The stalls leave it at 0."""

    @property
    def best_gbps(self) -> float:
        return self.size / min(self.seconds) / 1e9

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

    def check(self, state: dict[str, torch.Tensor], names: Iterable[str] = ()) -> None:
        if not all(torch.equal(state[name], self.state[name]) for name in names or self.state):
            raise RuntimeError("a load or a save has changed the model's values")

    def prepare(self, row: str) -> None:
        if row == "from_pretrained":
            self.model.config.save_pretrained(self.disk / "model")
            save_file(self.state, self.disk / "model/model.safetensors", sync=False)
        elif row == "torch.load":
            save_archive(self.state, self.disk / "model.pt", sync=False)

    def part(self, share: float) -> dict[str, torch.Tensor]:
        """Returns the first tensors, which hold at least this share of the model's bytes."""
        tensors, size = {}, 0
        for name, tensor in self.state.items():
            if size < share * self.size:
                tensors[name], size = tensor, size + tensor.nbytes
        return tensors

    def run(self, row: str, runs: Runs, share: float) -> None:
        """Runs one of the first four rows once. Each load has to allocate its GPU memory."""
        gc.collect()
        torch.cuda.empty_cache()
        device, state = self.device, self.part(share if "save" in row else 1)
        runs.size = sum(tensor.nbytes for tensor in state.values())
        if row == "from_pretrained":
            load = type(self.model).from_pretrained
            model = self.time(runs, lambda: load(self.disk / "model", device_map=device))
            self.check(model.state_dict())
        elif row == "torch.load":
            path = self.disk / "model.pt"
            self.check(self.time(runs, lambda: torch.load(path, device, mmap=self.is_gpu)))
        elif row == "save_pretrained":
            with tempfile.TemporaryDirectory(dir=self.disk) as folder:
                # `save_pretrained` empties the dictionary that it is given.
                self.time(runs, lambda: self.model.save_pretrained(folder, state_dict=dict(state)))
                self.check(load_file(folder, device), state)
        else:
            with tempfile.TemporaryDirectory(dir=self.tmpfs) as folder:
                self.time(runs, lambda: torch.save(state, f"{folder}/saved"))
                self.check(load_archive(f"{folder}/saved", device), state)

    def repeat(self, row: str, side: str) -> Runs:
        """Runs one side of a row until its time is up."""
        runs, end = Runs(), time.perf_counter() + self.options.seconds
        while not runs.seconds or (len(runs.seconds) < MAX_RUNS and time.perf_counter() < end):
            before = served_bytes()
            self.run(row, runs, self.options.stock_share if side == "stock" else 1)
            if side == "gpudio" and served_bytes() - before != self.size:
                calls = gpudio.torch.accelerated_calls()
                raise RuntimeError(f"it took {runs.seconds} s, and was not served: {calls}")
        return runs

    def stalls(self) -> dict[str, Runs]:
        """Times the stall of each kind of `async_save`, and the copies that they are held to."""
        names = ["stock", "blocking save", "pinned copy", "first", "later", "GPU snapshot"]
        runs, folder = {name: Runs() for name in names}, self.tmpfs / "checkpoint"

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

        # The stall of PyTorch's writer is its staging. Its slow write is left out.
        self.time(runs["stock"], lambda: dcp.FileSystemWriter(folder).stage(self.state))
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


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--disk", help="a folder for the loads and save_pretrained; the temporary one by default")
    add("--tmpfs", default="/dev/shm", help="a folder for torch.save and the checkpoints")
    add("--layers", type=int, default=17)
    add("--hidden", type=int, default=4096, help="the model's width, a multiple of 128")
    add("--seconds", type=float, default=2.5, help="for how long to repeat a side's load or save")
    add("--stock-share", type=float, default=0.25, help="the part of the model that stock saves")
    add("--rounds", type=int, default=2, help="runs of each kind of async_save")
    add("--pause", type=float, default=2, help="seconds between the first async save and the next")
    add("--only", action="append", help=f"a pattern for the rows to run, of {', '.join(ROWS)}")
    add("--json", type=Path, help="a file for every run's time")
    options = parser.parse_args()
    options.rows = [r for r in ROWS if any(fnmatch.fnmatch(r, p) for p in options.only or "*")]
    if not options.rows or options.rounds < 1 or options.hidden < 128 or options.hidden % 128:
        parser.error(
            "--only must match a row, --rounds be positive, and --hidden a multiple of 128"
        )
    if not 0 < options.stock_share <= 1:
        parser.error("--stock-share must be above 0, and at most 1")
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
        size = f" for {runs.size / 1e9:.2f} GB" if runs.size else ""
        print(f"{row}, {side}: {each} ms{size}", flush=True)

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
        with results.step(ROWS[-1]):
            for name, runs in bench.stalls().items():
                results.add(ROWS[-1], name, runs)


def served_bytes() -> int:
    return sum(row["bytes"] for row in gpudio.torch.accelerated_calls())


def show(results: dict[str, dict[str, Runs]]) -> None:
    print("\n| work | stock, GB/s | gpudio, GB/s | ratio | more GPU memory |")
    print("|---|---|---|---|---|")
    for row, sides in results.items():
        if sides.keys() == {"stock", "gpudio"}:
            stock, ours = sides.values()
            speeds = f"{stock.best_gbps:.2f} | {ours.best_gbps:.2f}"
            more = (ours.gpu_bytes - stock.gpu_bytes) / 2**20
            print(
                f"| {row} | {speeds} | {ours.best_gbps / stock.best_gbps:.1f}× | {more:.0f} MiB |"
            )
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
        show(results.rows)
        sys.stdout.flush()
    if results.failures:
        sys.exit(f"failed: {'; '.join(results.failures)}")


if __name__ == "__main__":
    main()
