"""Runs a row: prepares its file, and lets the contenders take turns."""

import os
import shutil
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from contenders import Contender, Process
from workers import Pool, WorkerError
from workloads import GIB, MIB, Job, Row


class CannotRun(Exception):
    """The machine lacks what a row needs."""


@dataclass
class Files:
    """The test files, each made when a row first needs it."""

    pool: Pool
    disk: Path
    tmpfs: Path
    shrink: int

    def prepare(self, row: Row) -> Path:
        folder = self.tmpfs if row.file == "tmpfs" else self.disk
        path = folder / row.file
        if path.exists():
            return path
        size = (20 * GIB if row.file == "huge" else 2 * GIB) // self.shrink
        size = row.job.size if row.file == "new" else size
        if shutil.disk_usage(folder).free < size * 1.1:
            raise CannotRun(f"needs {size / GIB:.1f} GiB free in {folder.parent}")
        if row.file != "new":
            try:
                self.pool.get(Process()).run(Job(size, "create"), path, 30 + size / 100e6)
            except WorkerError as error:
                path.unlink(missing_ok=True)
                raise CannotRun(str(error)) from error
        return path


@dataclass
class Samples:
    answers: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    errors: dict[str, str] = field(default_factory=dict)


def _evict(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sample(pool: Pool, row: Row, process: Process, job: Job, path: Path) -> dict[str, Any]:
    if row.file == "cold":
        _evict(path)
    least = job.size * job.batch * job.threads * job.min_calls
    limit, key = 5 + least / (100e6 if row.on_disk else 500e6), (process, job.api)
    if pool.hangs[key] >= 2:
        raise WorkerError("not tried: it hung in each of its last two rows of this kind")
    try:
        answer = pool.get(process).run(job, path, limit)
        pool.hangs[key] = 0
        return answer
    except WorkerError as error:
        pool.hangs[key] += str(error).startswith("no answer")
        raise
    finally:
        if row.file == "new":
            path.unlink(missing_ok=True)


def _warm_up(row: Row, job: Job) -> Job:
    """A short sample that is thrown away: it lets a library grow its pools and threads."""
    size = min(job.size, (64 if row.on_disk else 512) * MIB)
    return replace(job, size=size, millis=job.millis // 3, min_calls=1, check_every=16)


def measure(
    pool: Pool, row: Row, contenders: list[Contender], path: Path, rounds: int, deadline: float
) -> Samples:
    """Takes up to `rounds`, for as long as they end before `deadline`. Short rows get three."""
    samples = Samples()
    processes = [contender.process for contender in contenders]
    first_use = row.job.api == "first"

    def attempt(contender: Contender, job: Job) -> list[dict[str, Any]]:
        if contender.label not in samples.errors:
            try:
                return [_sample(pool, row, contender.process, job, path)]
            except WorkerError as error:
                samples.errors[contender.label] = str(error)
        return []

    if not first_use:
        if row.group == "memory":
            pool.stop(processes)  # A peak lasts as long as its process.
        pool.start(processes)
        for contender in contenders:
            attempt(contender, _warm_up(row, contender.job))

    for number in range(rounds):
        start = time.monotonic()
        if first_use:
            pool.stop(processes)
            pool.start(processes)
        # The order rotates, so that nobody always follows the same neighbour.
        shift = number % len(contenders)
        for contender in contenders[shift:] + contenders[:shift]:
            # Reading a large direct write back costs as much as writing it.
            check_every = 16 if number and row.on_disk and row.job.size > MIB else 1
            job = replace(contender.job, seed=number + 1, check_every=check_every)
            samples.answers[contender.label] += attempt(contender, job)
        if 2 * time.monotonic() - start > deadline and (number >= 2 or row.job.size >= 256 * MIB):
            break
    return samples
