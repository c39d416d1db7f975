#!/usr/bin/env python3
"""Times gpudio's libcufile against NVIDIA's and the machine's ceilings, taking turns in one run.

Exits 1 if our library fails or gives wrong data. A missed target is a result, not a failure.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from pathlib import Path

import machine
import peers
from contenders import NVIDIA_SETUPS, Field, Process, assignments
from measure import CannotRun, Files, measure
from results import Json, heading, summarise
from wording import terminal_lines
from workers import WORKER, Pool, WorkerError
from workloads import GIB, GROUPS, ROWS, Job, Row, shortened, shrunk


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"rows, patterns, 'all' or groups: {', '.join(GROUPS)} (main)")
    add("--list", action="store_true", help="name the chosen rows, and stop")
    add("--skip", action="append", default=[], metavar="ROWS", help="leave these out")
    add("--quick", action="store_true", help="3 rounds in 50 s, not 7 in 135; shorter disk rows")
    add("--rounds", type=int, help="most samples of each contender in a row")
    add("--seconds", type=float, help="time to share among the rows; each gets at least one round")
    add("--alone", action="store_true", help="leave NVIDIA's library out")
    add("--with", dest="variants", action="append", default=[], metavar="NAME=VALUE,..",
        help="also run ours with these variables; LIBRARY=PATH picks another build")  # fmt: skip
    add("--ours", type=Path, default=machine.BUILD / "lib/libcufile.so.0", metavar="LIBRARY")
    add("--nvidia", type=Path, metavar="LIBRARY", help="default: the one in build/peers")
    add("--nvidia-setup", action="append", metavar="NAME[=JSON]",
        help=f"use only these of {', '.join(NVIDIA_SETUPS)}, or a cufile.json")  # fmt: skip
    add("--dir", type=Path, default=machine.disk_folder(), help="a folder on the disk to test")
    add("--json", type=Path, metavar="FILE", help="write the results here, after every row")
    add("--shrink", type=int, default=1, choices=[1, 16, 256], help="divide the large sizes")
    options = parser.parse_args()
    options.rounds = max(options.rounds or (3 if options.quick else 7), 1)
    options.seconds = options.seconds or (50 if options.quick else 135)
    return options


def matching(patterns: list[str]) -> list[Row]:
    chosen = set()
    for pattern in patterns:
        rows = {row for row in ROWS if pattern in ("all", row.group) or fnmatch(row.name, pattern)}
        if not rows:
            raise ValueError(f"no row matches {pattern!r}; `--list all` names them")
        chosen |= rows
    return [row for row in ROWS if row in chosen]


def choose_rows(options: argparse.Namespace) -> list[Row]:
    skipped = matching(options.skip)
    rows = [row for row in matching(options.rows or ["main"]) if row not in skipped]
    # A row that is compared with another brings that one along.
    bases = [rival[4:] for row in rows for rival in row.rivals if rival.startswith("row:")]
    rows = matching([row.name for row in rows] + bases)
    if options.quick:
        rows = [shortened(row) for row in rows]
    return rows if options.shrink == 1 else [shrunk(row, options.shrink) for row in rows]


def choose_field(options: argparse.Namespace) -> Field:
    for needed in (WORKER, options.ours):
        if not needed.exists():
            raise ValueError(f"{needed} is missing; `make gpu-binaries` builds it")
    for variant in options.variants:
        assignments(variant)
    setups = {}
    for text in options.nvidia_setup or NVIDIA_SETUPS:
        name, _, setup = text.partition("=")
        if not setup and name not in NVIDIA_SETUPS:
            raise ValueError(f"no set-up is called {name!r}")
        setups[name] = json.loads(setup) if setup else NVIDIA_SETUPS[name]
    nvidia = None if options.alone else (options.nvidia or peers.nvidia_library()).resolve()
    return Field(options.ours, options.variants, nvidia, setups)


def make_folders(stack: ExitStack, parent: Path) -> tuple[Path, Path]:
    """A scratch folder on the disk and one on tmpfs."""
    disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=parent)))
    if shutil.disk_usage("/dev/shm").free < 3 * GIB:
        with suppress(OSError):  # Without root, the tmpfs row says that it has no room.
            machine.cover_with_tmpfs(Path("/dev/shm"))
    tmpfs = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm"))
    return disk.resolve(), Path(tmpfs)


def cost(row: Row) -> float:
    """Roughly the seconds of a round, to share the time out."""
    if row.job.api == "first":
        return 2
    if row.job.size < GIB // 4:
        return 0.7
    return row.job.size / GIB * 4 if row.on_disk else 2.5


def idle_cores(pool: Pool, process: Process) -> float | None:
    """The CPU that a worker's library uses while nobody asks it for anything."""
    if process in pool.workers:
        with suppress(WorkerError):
            return float(pool.get(process).run(Job(0, "idle", millis=200), Path(), 5)["idle_cores"])
    return None


def run(options: argparse.Namespace, rows: list[Row], field: Field, files: Files) -> Json:
    pool, end = files.pool, time.monotonic() + options.seconds
    done: list[Json] = []
    report = {
        "format": 1,
        "date": time.strftime("%Y-%m-%d"),
        "machine": machine.describe(files.disk) | pool.get(Process()).ready(),
        "nvidia": field.nvidia
        and {"version": peers.version_of(field.nvidia), **field.nvidia_setups},
        "settings": {key: value for key, value in os.environ.items() if key.startswith("GPUDIO_")},
        "shrink": options.shrink,
        "rows": done,
    }
    print(json.dumps(report["machine"]), flush=True)
    for index, row in enumerate(rows):
        start, contenders = time.monotonic(), field.contenders(row)
        try:
            if start > end + 0.15 * options.seconds:
                raise CannotRun("out of time; raise --seconds")
            path = files.prepare(row)
            share = cost(row) / sum(map(cost, rows[index:]))
            deadline = time.monotonic() + (end - time.monotonic()) * share
            rounds = 1 if row.group == "memory" else options.rounds
            samples = measure(pool, row, contenders, path, rounds, deadline)
            done.append(summarise(row, contenders, samples, done))
        except CannotRun as reason:
            done.append({**heading(row), "skipped": str(reason), "results": {}, "targets": []})
        if row.name == "batch-64k":
            report["idle_cores"] = idle_cores(pool, contenders[0].process)
        done[-1]["wall_seconds"] = time.monotonic() - start
        print("\n".join(terminal_lines(done[-1])), flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1, ensure_ascii=False))
        needed = {one.process for later in rows[index + 1 :] for one in field.contenders(later)}
        pool.stop([process for process in pool.workers if process not in needed | {Process()}])
    return report


def conclude(rows: list[Json]) -> int:
    verdicts = [target["met"] for row in rows for target in row["targets"]]
    missed = [row["name"] for row in rows if any(t["met"] is False for t in row["targets"])]
    failed = [
        row["name"]
        for row in rows
        if any("error" in one and one["kind"] != "nvidia" for one in row["results"].values())
    ]
    seconds = sum(row["wall_seconds"] for row in rows)
    print(f"\n{verdicts.count(True)} of {len(verdicts)} targets met, in {seconds:.0f} s")
    skipped = [row["name"] for row in rows if "skipped" in row]
    for label, names in [("missed", missed), ("skipped", skipped), ("FAILED", failed)]:
        if names:
            print(f"{label}: {' '.join(names)}")
    return 1 if failed else 0


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the files are removed.
    rows = choose_rows(options)
    if options.list:
        print("\n".join(f"{row.name:<28} {row.group:<11} {row.title}" for row in rows))
        return 0
    field = choose_field(options)
    machine.allow_many_descriptors()
    if field.nvidia:
        if not os.path.exists("/proc/modules"):
            print("NVIDIA's library hangs on a kernel without /proc/modules; consider --alone")
        try:
            machine.provide_udev_record(options.dir)
        except OSError as error:
            print(f"NVIDIA's library may refuse this volume (try as root): {error}")
    with ExitStack() as stack:
        disk, tmpfs = make_folders(stack, options.dir)
        pool = Pool(disk)
        stack.callback(lambda: pool.stop(list(pool.workers)))
        return conclude(run(options, rows, field, Files(pool, disk, tmpfs, options.shrink))["rows"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ValueError, OSError, WorkerError, peers.MissingPeer) as problem:
        sys.exit(f"bench: {problem}")
