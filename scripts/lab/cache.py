"""The cache outside the checkout, which any number of checkouts and guests may use at once."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

CHECKOUT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent
CACHE = Path(
    os.environ.get("GPUDIO_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpudio"
).resolve()

Command = Sequence[str | Path]


class LabError(Exception):
    """The lab itself failed; the message is for the user."""


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def as_root(command: Command) -> Command:
    return command if os.geteuid() == 0 else ["sudo", *command]


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]


def scratch_folder(size: int) -> "tempfile.TemporaryDirectory[str]":
    """Returns a temporary folder for `size` bytes of disk images, in memory if they fit."""
    memory = "/dev/shm"
    fits = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > size
    return tempfile.TemporaryDirectory(prefix="gpudio-lab-", dir=memory if fits else None)


class Stage:
    """A folder of the cache while it is being built, and the log of its commands."""

    def __init__(self, path: Path, log: IO[str]) -> None:
        self.path = path
        self._log = log

    def run(self, command: Command, cwd: Path | None = None) -> None:
        print("+", shlex.join(map(str, command)), file=self._log, flush=True)
        status = subprocess.call(
            command,
            cwd=cwd or self.path,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        if status != 0:
            tail = Path(self._log.name).read_text(errors="replace").splitlines()[-25:]
            raise LabError("\n".join([f"a step failed; the end of {self._log.name}:", *tail]))


def cached(name: str, what: str, build: Callable[[Stage], None]) -> Path:
    """Returns the cache's folder `name`, calling `build` first if it does not exist yet.

    `what` describes the folder in messages. A folder is missing, being built under its lock, or
    finished, and a finished one never changes. Callers may race: one builds, and the others wait.
    If a build fails or is killed, the next caller starts it afresh.
    """
    path = CACHE / "lab" / name
    finished = path / ".finished"
    if finished.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process, which is building {what}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            say(f"building {what}, once, in {path}")
            if path.exists():
                subprocess.run(as_root(["rm", "-rf", "--one-file-system", path]), check=True)
            path.mkdir()
            with open(f"{path}.log", "w") as log:
                build(Stage(path, log))
            finished.touch()
    return path
