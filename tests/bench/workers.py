"""Starts worker processes and talks to them. No answer is awaited without a time limit."""

import json
import os
import select
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from contenders import Process
from machine import BUILD
from workloads import Job

WORKER = BUILD / "bench" / "bench-worker"
PINWATCH = BUILD / "bench" / "pinwatch.so"
START_SECONDS = 60


class WorkerError(Exception):
    """A worker reported an error, died or hung. It is gone."""


class Worker:
    def __init__(self, process: Process, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._greeting: dict[str, Any] = {}
        environment = {**os.environ, **dict(process.variables)}
        if process.cufile_json:
            (self._folder / "cufile.json").write_text(process.cufile_json)
            environment["CUFILE_ENV_PATH_JSON"] = str(self._folder / "cufile.json")
        if process.watch_pins:
            environment["LD_PRELOAD"] = str(PINWATCH)
        self._cores = cores = sorted(os.sched_getaffinity(0))[: process.cores or None]
        with open(self._folder / "stderr.log", "wb") as log:
            self._child = subprocess.Popen(
                [WORKER, process.library] if process.library else [WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self._folder,
                env=environment,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ready(self) -> dict[str, Any]:
        """Waits until CUDA is up, and returns what the worker found."""
        self._greeting = self._greeting or self._answer(START_SECONDS)
        return self._greeting

    def run(self, job: Job, path: Path, seconds: float) -> dict[str, Any]:
        self.ready()
        self._confine()
        fields = {key: int(v) if isinstance(v, bool) else v for key, v in asdict(job).items()}
        line = "\t".join(f"{key}={value}" for key, value in {**fields, "path": path}.items())
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(f"{line}\n".encode())
        return self._answer(seconds)

    def kill(self) -> None:
        self._child.kill()

    def stop(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(10)

    def _confine(self) -> None:
        """NVIDIA's library moves threads to cores that were not allowed, as no cpuset would."""
        for task in Path(f"/proc/{self._child.pid}/task").glob("*"):
            with suppress(OSError):
                if not os.sched_getaffinity(int(task.name)) <= set(self._cores):
                    os.sched_setaffinity(int(task.name), self._cores)

    def _answer(self, seconds: float) -> dict[str, Any]:
        assert self._child.stdout
        if not select.select([self._child.stdout], [], [], seconds)[0]:
            raise self._failure(f"no answer in {seconds:.0f} s; threads wait in {self._waits()}")
        line = self._child.stdout.readline()
        if not line:
            raise self._failure(f"died with status {self._child.wait()}")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise self._failure(answer["error"])
        return answer

    def _waits(self) -> str:
        places = set()
        for wchan in Path(f"/proc/{self._child.pid}/task").glob("*/wchan"):
            with suppress(OSError):
                places.add(f"{(wchan.parent / 'comm').read_text().strip()}:{wchan.read_text()}")
        return " ".join(sorted(places))

    def _failure(self, cause: str) -> WorkerError:
        self.stop()
        logs = [log.read_text(errors="replace")[-300:] for log in self._folder.glob("*.log")]
        return WorkerError(" | ".join(" ".join(text.split()) for text in [cause, *logs] if text))


class Pool:
    """One worker for each way of starting one, kept between samples."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.hangs: Counter[tuple[Process, str]] = Counter()  # in a row, for each API
        self.workers: dict[Process, Worker] = {}

    def get(self, process: Process) -> Worker:
        if process not in self.workers or not self.workers[process].alive:
            self.workers[process] = Worker(process, self._scratch)
        return self.workers[process]

    def start(self, processes: list[Process]) -> None:
        """Starts them side by side and waits, so that none starts during another's sample."""
        for worker in [self.get(process) for process in processes]:
            with suppress(WorkerError):  # It is tried again, and reported, when its turn comes.
                worker.ready()

    def stop(self, processes: list[Process]) -> None:
        leaving = [self.workers.pop(process) for process in set(processes) & set(self.workers)]
        for worker in leaving:
            worker.kill()
        for worker in leaving:
            worker.stop()
