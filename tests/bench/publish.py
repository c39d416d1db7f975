#!/usr/bin/env python3
"""Rewrites the figures of docs/performance.md, and the chart, from the JSON of bench.py."""

import argparse
import json
import re
import sys
from pathlib import Path

import chart
from machine import CHECKOUT
from results import Json
from wording import duration, figure, headline, routes, spread
from workloads import GROUPS, MIB, ROWS

# One row of a table: the text of each cell, by the heading of its column.
Cells = dict[str, str]

KEY = """![Throughput of gpudio and NVIDIA's cuFile](performance.svg)

Each figure is a median, ± half the range of its samples; "(once)" marks a single sample. A ratio is
gpudio's speed divided by the other's, so a ratio below 1 is a loss. GB is 10⁹ bytes. "Best" is the
fastest of three set-ups of NVIDIA's library, and the ceiling is a bare copy from pinned memory or
the raw disk; see [the method](#method).
"""
COSTS = """## CPU time and latency

These figures come from the samples of the main table, and less is better. A CPU ratio is gpudio's
CPU time divided by that of NVIDIA's library, at its defaults or in the set-up that used the least.
"""


def merge(paths: list[Path]) -> Json:
    """Joins runs on one kind of machine. A later run's row replaces an earlier one's, whole."""
    reports = [json.loads(path.read_text()) for path in paths]
    for path, report in zip(paths, reports, strict=True):
        if report.get("format") != 1:
            raise ValueError(f"{path} is not the output of bench.py")
        if any(report["machine"][key] != reports[0]["machine"][key] for key in ("gpu", "cores")):
            raise ValueError(f"{path} and {paths[0]} come from different machines")
    rows: Json = {}
    for row in (row for report in reports for row in report["rows"]):
        if "skipped" not in row or row["name"] not in rows:
            rows[row["name"]] = row
    merged: Json = {key: value for report in reports for key, value in report.items() if value}
    merged["shrink"] = max(report["shrink"] for report in reports)
    return {"nvidia": None, **merged, "rows": [rows[row.name] for row in ROWS if row.name in rows]}


def _fastest(row: Json, *kinds: str) -> Json:
    results = [one for one in row["results"].values() if one["kind"] in kinds]
    return max(results, key=lambda one: one.get("speed", 0), default={})


def _speed(row: Json, result: Json) -> str:
    if "speed" in result:
        return f"{headline(row, result)} {spread(result)}"
    return "failed" if result else ""


def _ratio(row: Json, *rivals: str, metric: str = "speed", key: str = "value") -> str:
    """The ratio that bench.py computed against one of the rivals, or "" if there is none."""
    for target in row["targets"]:
        rival = target["against"].partition(":")[0]
        if rival in rivals and target["metric"] == metric and target[key] is not None:
            return f"{figure(target[key])}×"
    return ""


def _mebibytes(result: Json, key: str) -> str:
    return f"{figure(result[key] / MIB)} MiB" if key in result else ""


def _speed_cells(row: Json) -> Cells:
    if "skipped" in row:
        return {"workload": row["title"], "gpudio": f"not run: {row['skipped']}"}
    ours = _fastest(row, "ours")
    cells = {"workload": row["title"], "gpudio": _speed(row, ours), "route": routes(ours)}
    for label, result in row["results"].items():
        if result["kind"] == "forced":
            cells[f"forced `{label}`"] = _speed(row, result)
    if row["group"] == "main":
        cells["NVIDIA, defaults"] = _speed(row, row["results"].get("nvidia", {}))
    cells |= {
        "NVIDIA, best": _speed(row, _fastest(row, "nvidia")),
        "ratio to defaults": _ratio(row, "nvidia", key="versus_defaults"),
        "ratio to best": _ratio(row, "nvidia"),
        "ceiling": _speed(row, _fastest(row, "link", "disk")),
        "ratio to ceiling": _ratio(row, "link", "disk"),
        "ratio to best forced": _ratio(row, "forced"),
        "ratio to the main table": _ratio(row, "row"),
        "pinned memory": _mebibytes(ours, "pinned_bytes"),
    }
    if row["group"] == "sharing":
        cells["CPU ratio to least"] = _ratio(row, "nvidia", metric="cpu_per_gb")
        for name, result in ("gpudio", ours), ("NVIDIA", _fastest(row, "nvidia")):
            if "steps_kept" in result:
                cells[f"steps kept, {name}"] = f"{result['steps_kept']:.0%}"
    if row["group"] == "scale" and "heap_bytes" in ours:
        cells["process heap"] = f"{ours['heap_bytes'] / MIB:.0f} MiB"
    return cells


def _cost_cells(row: Json) -> Cells:
    """The row's CPU time and latency; empty unless both libraries have samples."""
    ours, nvidia = _fastest(row, "ours"), _fastest(row, "nvidia")
    if "speed" not in ours or "speed" not in nvidia:
        return {}
    cells = {"workload": row["title"]}
    if not row["latency"]:
        cells["CPU s/GB, gpudio"] = figure(ours["cpu_per_gb"])
        cells["CPU s/GB, NVIDIA's best"] = figure(nvidia["cpu_per_gb"])
    return cells | {
        "CPU ratio to defaults": _ratio(row, "nvidia", metric="cpu_per_gb", key="versus_defaults"),
        "CPU ratio to least": _ratio(row, "nvidia", metric="cpu_per_gb"),
        "p99 of a call, gpudio": duration(ours["p99_us"]),
        "p99, NVIDIA's best": duration(nvidia["p99_us"]),
    }


def _table(cells: list[Cells]) -> str:
    """A column that is empty in every row is left out."""
    order = [name for one in sorted(cells, key=len, reverse=True) for name in one]
    columns = [name for name in dict.fromkeys(order) if any(one.get(name) for one in cells)]
    lines = [columns, ["---"] * len(columns)]
    lines += [[one.get(name, "").replace("|", "\\|") for name in columns] for one in cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _hardware(report: Json) -> str:
    machine = report["machine"]
    loaded = {True: "loaded", False: "not loaded"}
    sentences = [
        f"Measured on {report['date']}: {machine['gpu']} with driver {machine['driver']};",
        f"{machine['cores']} cores of {machine['cpu']}; {machine['memory_gib']} GiB;",
        f"Linux {machine['kernel']}; {machine['file_system']} on `{machine['disk']}`.",
        f"gpudio.ko was {loaded[machine['module_loaded']]},",
        f"and nvidia-fs was {loaded[machine['nvidia_fs_loaded']]}.",
    ]
    if report["nvidia"]:
        sentences.append(f"NVIDIA's library is cuFile {report['nvidia']['version']}.")
    if report["shrink"] != 1:
        sentences.append(f"**The large sizes were divided by {report['shrink']}.**")
    return "\n".join(sentences) + "\n"


def figures(report: Json) -> str:
    sections = [KEY, _hardware(report)]
    for group, title in GROUPS.items():
        if rows := [row for row in report["rows"] if row["group"] == group]:
            sections.append(f"## {title}\n\n{_table([_speed_cells(row) for row in rows])}")
        if group == "main" and (costs := list(filter(None, map(_cost_cells, rows)))):
            sections.append(f"{COSTS}\n{_table(costs)}")
    ran = {row["group"] for row in report["rows"]}
    if missing := [f"`{group}`" for group in GROUPS if group not in ran]:
        sections.append(f"These groups of rows were not run: {', '.join(missing)}.\n")
    return "\n".join(sections)


def rewrite(page: Path, name: str, words: str) -> None:
    """Replaces what stands between the two comments that mark a part of a page."""
    marked = re.compile(rf"(<!-- {name}: .*? -->\n).*(<!-- end of {name} -->)", re.DOTALL)
    text, found = marked.subn(lambda old: old[1] + words + old[2], page.read_text())
    if not found:
        raise ValueError(f"{page} has lost the comments that mark its {name}")
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files, oldest first")
    parser.add_argument("--docs", type=Path, default=CHECKOUT / "docs", help="the folder to update")
    options = parser.parse_args()
    report = merge(options.results)
    page, drawing = options.docs / "performance.md", chart.draw(report)
    rewrite(page, "figures", figures(report))
    page.with_suffix(".svg").write_text(drawing)
    print(f"wrote {page} and {page.with_suffix('.svg')}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"publish: {problem}")
