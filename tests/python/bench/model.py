#!/usr/bin/env python3
"""Loads and saves one model with gpudio and with its peers, beside the machine's ceilings.

Each contender has a process of its own, with CUDA up before the clock starts. All data is verified.
"""

import argparse
import fnmatch
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import contenders as c
import torch.distributed.checkpoint  # noqa: F401  (once here, not in every child)
import workloads as w

TITLES = {
    "cached": "load, cached",
    "tmpfs": "load, tmpfs",
    "cold": "load, cold",
    "save": "save, tmpfs",
}
WARM = ("cached", "tmpfs")


@dataclass(frozen=True)
class Job:
    library: str
    setting: str
    workloads: tuple
    measure: object
    env: dict
    needed: bool  # by a target, so it runs even when the budget is spent


def jobs():
    def loads(contenders, workloads, needed):
        for each in contenders:
            measure = partial(w.load, each, workloads)
            yield Job(each.library, each.setting, workloads, measure, each.env, needed)

    def saves(contenders, needed):
        for each in contenders:
            yield Job(each.library, each.setting, ("save",), partial(w.save, each), {}, needed)

    yield Job("ceiling", "pinned copy", (*WARM, "save"), w.prepare, {}, True)
    yield from loads([c.OUR_LOAD, c.SAFETENSORS_LOAD, *c.TUNED_LOADS], WARM, True)
    yield from saves(c.OUR_SAVES + c.TUNED_SAVES, True)
    yield from loads(c.MORE_TUNED_LOADS, WARM, False)
    yield from saves(c.DEFAULT_SAVES, False)
    yield from loads(c.DEFAULT_LOADS, WARM[::-1], False)
    yield from loads([c.OUR_LOAD], ("cold",), True)
    yield Job("ceiling", "O_DIRECT, 32 x 4 MiB", ("cold",), w.disk, {}, True)
    yield from loads([*c.DEFAULT_LOADS, c.SAFETENSORS_LOAD], ("cold",), False)


def work(job, options, pipe):
    os.environ.update(job.env)
    warnings.simplefilter("ignore")
    try:
        for result in job.measure(options):
            pipe.send(result)
    except BaseException as error:
        pipe.send({"error": f"{type(error).__name__}: {error}"[:300]})
    pipe.close()


def run(job, options):
    """The job's results, with an error for each workload that it did not finish."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    # This process never touches CUDA, so its children can, and need not import PyTorch again.
    process = multiprocessing.get_context("fork").Process(target=work, args=(job, options, writer))
    process.start()
    writer.close()
    limit = options.timeout * (4 if job.library == "ceiling" else 1)
    deadline, results, error = time.monotonic() + limit, [], f"took over {limit:g} s"
    try:
        while reader.poll(max(deadline - time.monotonic(), 0)):
            result = reader.recv()
            if "error" in result:
                error = result["error"]
                break
            results.append(result)
    except EOFError:
        error = "no result"
    process.kill()
    process.join()
    missing = set(job.workloads) - {result["workload"] for result in results}
    return results + [{"workload": workload, "error": error} for workload in sorted(missing)]


def table(results):
    print(
        "\n| workload | library | setting | GB/s | each run | CPU s/GB |\n|---|---|---|---|---|---|"
    )
    for workload, title in TITLES.items():
        rows = [row for row in results if row["workload"] == workload]
        for row in sorted(rows, key=lambda row: -row.get("gbps", 0)):
            figures = f"| {row.get('error')} |"
            if "gbps" in row:
                runs = ", ".join(f"{speed:.1f}" for speed in row["runs"])
                figures = f"{row['gbps']:.2f} | {runs} | {row['cpu']:.2f}"
            print(f"| {title} | {row['library']} | {row['setting']} | {figures} |")


def ratios(results):
    def best(workload, *libraries, setting="*"):
        speeds = [
            row["gbps"]
            for row in results
            if row["workload"] == workload and "gbps" in row and row["library"] in libraries
            if fnmatch.fnmatch(row["setting"], setting)
        ]
        return max(speeds, default=math.nan)

    peers = {row["library"] for row in results} - {"gpudio", "ceiling"}
    print("\n| gpudio | against | ratio | target |\n|---|---|---|---|")
    for workload, setting, against, libraries, target in [
        ("cached", "*", "safetensors", ["safetensors"], "5"),
        ("cached", "*", "the best peer", peers, "over 1"),
        ("tmpfs", "*", "the best peer", peers, "1.2, or the next"),
        ("tmpfs", "*", "the pinned copy", ["ceiling"], "0.9"),
        ("cold", "*", "the disk", ["ceiling"], "0.95"),
        *[("save", each.setting, "the best peer", peers, "4") for each in c.OUR_SAVES],
    ]:
        ratio = best(workload, "gpudio", setting=setting) / best(workload, *libraries)
        name = TITLES[workload] + ("" if setting == "*" else f", {setting}")
        figure = "not measured" if math.isnan(ratio) else f"{ratio:.2f}"
        print(f"| {name} | {against} | {figure} | {target} |")
    extra = [row["extra_gpu_mib"] for row in results if "extra_gpu_mib" in row]
    if extra:
        print(f"\nGPU memory beyond the tensors: {max(extra):.0f} MiB (target: at most 256)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="/var/tmp", help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", default="/dev/shm", help="one on a tmpfs, for twice the model")
    parser.add_argument("--gib", type=float, default=8, help="the model's size")
    parser.add_argument("--device", default="cuda:0", help="cpu only tries the script out")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each contender")
    parser.add_argument(
        "--budget",
        type=float,
        default=math.inf,
        help="seconds after which only the contenders that a target needs are started",
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="run only what matches 'LIBRARY SETTING WORKLOAD', such as 'gpudio*' or '* save'",
    )
    parser.add_argument("--json", type=Path, help="also write the results there")
    options = parser.parse_args()
    options.size = int(options.gib * 1024) * w.MIB

    start, results = time.monotonic(), []
    with (
        tempfile.TemporaryDirectory(prefix="gpudio-", dir=options.disk) as disk,
        tempfile.TemporaryDirectory(prefix="gpudio-", dir=options.tmpfs) as tmpfs,
    ):
        options.models = dict.fromkeys(("cached", "cold"), Path(disk, "model"))
        options.models |= {"tmpfs": Path(tmpfs, "model"), "save": Path(tmpfs, "saved")}
        for job in jobs():
            names = [f"{job.library} {job.setting} {workload}" for workload in job.workloads]
            chosen = any(fnmatch.filter(names, pattern) for pattern in options.only or ["*"])
            if not chosen and job.measure is not w.prepare:
                continue
            if job.needed or time.monotonic() - start < options.budget:
                rows = run(job, options)
            else:
                rows = [{"workload": each, "error": "not run: no time"} for each in job.workloads]
            for row in rows:
                results.append({"library": job.library, "setting": job.setting} | row)
                print(f"{time.monotonic() - start:5.1f} s", results[-1], file=sys.stderr)
            if options.json:
                report = {"bytes": options.size, "cores": c.CORES, "results": results}
                options.json.write_text(json.dumps(report, indent=1))
    table(results)
    ratios(results)
    return any("error" in row for row in results if row["library"] == "gpudio")


if __name__ == "__main__":
    sys.exit(main())
