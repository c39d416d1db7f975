"""Who runs a row: our library in each set-up, NVIDIA's in each of its own, and the ceilings."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from workloads import MIB, Job, Row

OURS = "gpudio"
_THREADED = {"max_io_threads": 16, "max_request_parallelism": 8, "parallel_io": True}
_NO_TOPOLOGY = {"skip_topology_detection": True}

# NVIDIA's library is judged by the best of these in each row. 8 is its highest parallelism.
NVIDIA_SETUPS: dict[str, dict[str, object]] = {
    "nvidia": {},
    "nvidia-tuned": {
        "execution": {**_THREADED, "min_io_threshold_size_kb": 2048},
        "miscellaneous": _NO_TOPOLOGY,
    },
    "nvidia-posix": {
        "execution": {**_THREADED, "min_io_threshold_size_kb": 256},
        "properties": {"vanilla_posix_io_mode": True, "max_direct_io_size_kb": 1024},
        "miscellaneous": _NO_TOPOLOGY,
    },
}


@dataclass(frozen=True)
class Process:
    """How a worker is started. Contenders with equal ones share the worker."""

    library: Path | None = None
    variables: tuple[tuple[str, str], ...] = ()
    cufile_json: str = ""
    cores: int = 0
    watch_pins: bool = False


@dataclass(frozen=True)
class Contender:
    label: str
    kind: str  # ours, variant, forced, nvidia, link or disk
    process: Process
    job: Job


def assignments(text: str) -> tuple[tuple[str, str], ...]:
    """Parses "A=1,B=2"."""
    pairs = [item.partition("=") for item in text.split(",") if item]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError(f"expected NAME=VALUE,NAME=VALUE.., not {text!r}")
    return tuple((name, value) for name, _, value in pairs)


@dataclass(frozen=True)
class Field:
    """Everyone who takes part in a run."""

    ours: Path
    variants: list[str]
    nvidia: Path | None
    nvidia_setups: dict[str, dict[str, object]]

    def contenders(self, row: Row) -> list[Contender]:
        found = [self._ours(row, OURS, "ours", "")]
        found += [self._ours(row, text, "variant", text) for text in self.variants]
        if "forced" in row.rivals:
            peer_routes = ["direct", "relay"] if os.path.exists("/dev/gpudio") else []
            for route in ["staged", "mapped", *peer_routes]:
                found.append(self._ours(row, route, "forced", f"GPUDIO_ROUTE={route}"))
        if "nvidia" in row.rivals and self.nvidia:
            for label, setup in self.nvidia_setups.items():
                process = Process(self.nvidia, (), json.dumps(setup), row.cores)
                found.append(Contender(label, "nvidia", process, row.job))
        return found + _ceilings(row)

    def _ours(self, row: Row, label: str, kind: str, settings: str) -> Contender:
        variables = dict(assignments(f"{row.setting},{settings}"))
        library = Path(variables.pop("LIBRARY", self.ours)).resolve()
        watch_pins = any(target.metric == "pinned_bytes" for target in row.targets)
        process = Process(library, tuple(variables.items()), "", row.cores, watch_pins)
        return Contender(label, kind, process, row.job)


def _ceilings(row: Row) -> list[Contender]:
    job, found = row.job, []
    if "link" in row.rivals:
        found.append(Contender("pinned copy", "link", Process(), replace(job, api="pinned")))
    if "disk" in row.rivals:
        for threads, size in [(32, MIB), (8, 16 * MIB)]:
            size = min(size, job.size)
            calls = max(job.size // (threads * size), 1)
            raw = replace(
                job, api="posix", size=size, threads=threads, window=job.size, min_calls=calls
            )
            label = f"raw disk, {threads} × {size // MIB} MiB"
            found.append(Contender(label, "disk", Process(), raw))
    return found
