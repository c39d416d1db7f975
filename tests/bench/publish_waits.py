#!/usr/bin/env python3
"""Rewrites the waits in docs/performance.md, and their chart, from the JSON of waits.py."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from chart import BAR, GAP, LEFT, RIGHT, SERIES, TOP, WIDTH, bar, frame, legend, text
from machine import CHECKOUT
from publish import rewrite
from results import Json
from wording import figure

TITLES = {
    "from_pretrained": "from_pretrained, with device_map",
    "Module.to": "from_pretrained, then to the GPU",
    "torch.load": "torch.load, with mmap",
    "save_pretrained": "save_pretrained",
    "torch.save": "torch.save, to tmpfs",
}
STALLS = {
    "stock": "PyTorch's writer",
    "stock, cached, first": "the same with `cache_staged_state_dict`, the first save",
    "stock, cached, later": "the same, later saves",
    "first": "gpudio, the first save",
    "later": "gpudio, later saves",
    "GPU snapshot": "gpudio, with a snapshot on the GPU",
    "pinned copy": "for comparison: a bare copy to pinned memory",
    "blocking save": "for comparison: gpudio's blocking save to tmpfs",
}


@dataclass
class Wait:
    """The seconds that one call takes for the whole model."""

    title: str
    stock: float
    ours: float


def seconds(runs: Json) -> float:
    return float(median(runs["seconds"]))


def with_count(value: float, runs: Json) -> str:
    count = len(runs["seconds"])
    return f"{figure(value)} ({'once' if count == 1 else f'{count} runs'})"


def tables(report: Json) -> str:
    size, rows = report["bytes"], report["rows"]
    lines = ["| call | stock, GB/s | with the switch, GB/s | ratio | more GPU memory |"]
    lines.append("|---|---|---|---|---|")
    for name, title in TITLES.items():
        stock, ours = sides = rows[name]["stock"], rows[name]["gpudio"]
        speeds = [with_count(size / seconds(side) / 1e9, side) for side in sides]
        ratio = figure(seconds(stock) / seconds(ours))
        more = (ours["gpu_bytes"] - stock["gpu_bytes"]) / 2**20
        lines.append(f"| {title} | {' | '.join(speeds)} | {ratio}× | {more:.0f} MiB |")
    lines += ["", "| async_save | stall, ms |", "|---|---|"]
    for name, title in STALLS.items():
        runs = rows["async_save"][name]
        lines.append(f"| {title} | {with_count(seconds(runs) * 1e3, runs)} |")
    return "".join(f"{line}\n" for line in lines)


def draw(report: Json) -> str:
    size, rows = report["bytes"], report["rows"]
    pairs = [(title, rows[name]["stock"], rows[name]["gpudio"]) for name, title in TITLES.items()]
    stalls = rows["async_save"]
    pairs.append(("the first async_save's stall", stalls["stock"], stalls["first"]))
    waits = [Wait(title, seconds(stock), seconds(ours)) for title, stock, ours in pairs]
    scale = (WIDTH - LEFT - RIGHT) / max(max(wait.stock, wait.ours) for wait in waits)
    (_, blue), (_, grey), _ = SERIES
    parts = legend([("stock PyTorch", grey), ("gpudio run --accelerate", blue)], [0, 120])
    for index, wait in enumerate(waits):
        y = TOP + index * (2 * BAR + 2 * GAP)
        parts.append(text(LEFT - 10, y + BAR + 4, wait.title, 'text-anchor="end" font-size="13"'))
        gain = f" ({wait.stock / wait.ours:.1f}×)"
        for value, colour, suffix in (wait.stock, grey, ""), (wait.ours, blue, gain):
            label, style = f"{figure(value)} s{suffix}", f'font-size="12" fill="{colour}"'
            parts.append(bar(LEFT, y, value * scale, colour))
            parts.append(text(LEFT + value * scale + 5, y + 9.5, label, style))
            y += BAR + 2
    note = "The files are in the page cache."
    heading = f"How long a program waits for a model of {size / 1e9:.1f} GB"
    return frame(heading, heading, note, TOP + len(waits) * (2 * BAR + 2 * GAP), parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("--docs", type=Path, default=CHECKOUT / "docs", help="the folder to update")
    options = parser.parse_args()
    report, page = json.loads(options.results.read_text()), options.docs / "performance.md"
    if report["failures"] or report["rows"].keys() != {*TITLES, "async_save"}:
        raise ValueError(f"{options.results} lacks some rows: run all of waits.py")
    rewrite(page, "waits", tables(report))
    (options.docs / "waits.svg").write_text(draw(report))
    print(f"wrote {page} and {options.docs / 'waits.svg'}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"publish_waits: {problem}")
