#!/usr/bin/env python3
"""Times where an unchanged PyTorch program waits, first as it is and then with gpudio's switch on.

The model is a random Llama of 7.9 GB, and its files stay in the page cache. What each side has
loaded or saved is checked outside the timing.
"""

import argparse
import fnmatch
import gc
import json
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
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
        if not all(torch.equal(state[name], one) for name, one in self.state.items()):
            raise SystemExit("a load or a save has changed the model's values")

    def prepare(self, row: str) -> None:
        if row == "from_pretrained":
            self.model.config.save_pretrained(self.disk / "model")
            save_file(self.state, self.disk / "model/model.safetensors", sync=False)
        elif row == "torch.load":
            save_archive(self.state, self.disk / "model.pt", sync=False)

    def run(self, row: str, runs: Runs) -> None:
        """Runs one of the first four rows once. Each load has to allocate its GPU memory."""
        gc.collect()
        torch.cuda.empty_cache()
        device, saved = self.device, self.tmpfs / "saved"
        if row == "from_pretrained":
            load = type(self.model).from_pretrained
            model = self.time(runs, lambda: load(self.disk / "model", device_map=device))
            self.check(model.state_dict())
        elif row == "torch.load":
            path = self.disk / "model.pt"
            self.check(self.time(runs, lambda: torch.load(path, device, mmap=self.is_gpu)))
        elif row == "save_pretrained":
            self.time(runs, lambda: self.model.save_pretrained(self.disk / "saved"))
            self.check(load_file(self.disk / "saved", device))
            shutil.rmtree(self.disk / "saved")
        else:
            self.time(runs, lambda: torch.save(self.state, saved))
            self.check(load_archive(saved, device))
            saved.unlink()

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
    add("--rounds", type=int, default=3, help="runs of each row; stock saves run only once")
    add("--pause", type=float, default=2, help="seconds between the first async save and the next")
    add("--only", action="append", help=f"a pattern for the rows to run, of {', '.join(ROWS)}")
    add("--json", type=Path, help="a file for every run's time")
    options = parser.parse_args()
    options.rows = [r for r in ROWS if any(fnmatch.fnmatch(r, p) for p in options.only or "*")]
    if not options.rows or options.rounds < 1 or options.hidden < 128 or options.hidden % 128:
        parser.error(
            "--only must match a row, --rounds be positive, and --hidden a multiple of 128"
        )
    return options


def measure(bench: Bench, options: argparse.Namespace) -> dict[str, dict[str, Runs]]:
    results = {row: {"stock": Runs(), "gpudio": Runs()} for row in options.rows if row != ROWS[-1]}
    for row, sides in results.items():
        bench.prepare(row)
        for _ in range(1 if "save" in row else options.rounds):
            bench.run(row, sides["stock"])
    gpudio.torch.accelerate("gpu" if bench.is_gpu else "all")
    for row, sides in results.items():
        for _ in range(options.rounds):
            before = served_bytes()
            bench.run(row, sides["gpudio"])
            if served_bytes() - before != bench.size:
                raise SystemExit(f"{row} was not served: {gpudio.torch.accelerated_calls()}")
    if ROWS[-1] in options.rows:
        results[ROWS[-1]] = bench.stalls()
    return results


def served_bytes() -> int:
    return sum(row["bytes"] for row in gpudio.torch.accelerated_calls())


def show(results: dict[str, dict[str, Runs]], size: int) -> None:
    print("| work | stock, GB/s | gpudio, GB/s | ratio | more GPU memory |\n|---|---|---|---|---|")
    for row, sides in results.items():
        if row != ROWS[-1]:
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
        results = measure(bench, options)
    show(results, bench.size)
    if options.json:
        rows = {row: {n: asdict(runs) for n, runs in one.items()} for row, one in results.items()}
        options.json.write_text(json.dumps({"bytes": bench.size, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
