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
from wording import comparison, duration, figure, headline, routes, spread
from workloads import GROUPS, MIB, ROWS

FIGURES = re.compile(r"(<!-- figures: .*? -->\n).*(<!-- end of figures -->)", re.DOTALL)
KEY = """![Throughput of gpudio and NVIDIA's cuFile](performance.svg)

Each figure is a median, ± half the range of its samples; "(once)" marks a single sample. Where a
cell has two figures, ours comes first and that of NVIDIA's fastest set-up second. Ratios are of
speed, so more is better, unless they say CPU. GB is 10⁹ bytes.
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


def _verdicts(row: Json) -> str:
    judged = [target for target in row["targets"] if target["met"] is not None]
    return "<br>".join(
        f"{comparison(target)}: {'met' if target['met'] else '**missed**'}" for target in judged
    )


def _cells(row: Json) -> dict[str, str]:
    """A column that is empty in every row of a table is left out."""
    if "skipped" in row:
        return {"workload": row["title"], "targets": f"not run: {row['skipped']}"}
    ours, nvidia = _fastest(row, "ours"), _fastest(row, "nvidia")
    cells = {"workload": row["title"], "gpudio": _speed(row, ours), "route": routes(ours)}
    for label, result in row["results"].items():
        if result["kind"] == "forced":
            cells[f"forced `{label}`"] = _speed(row, result)
    if row["group"] == "main":
        cells["NVIDIA, defaults"] = _speed(row, row["results"].get("nvidia", {}))
    cells["NVIDIA, best"] = _speed(row, nvidia)
    cells["ceiling"] = _speed(row, _fastest(row, "link", "disk"))
    if row["group"] == "main" and "speed" in ours and "speed" in nvidia:
        if not row["latency"]:
            cells["CPU s/GB"] = " / ".join(figure(one["cpu_per_gb"]) for one in (ours, nvidia))
        cells["p99 of a call"] = " / ".join(duration(one["p99_us"]) for one in (ours, nvidia))
    if row["group"] == "scale" and "heap_bytes" in ours:
        cells["process heap"] = f"{ours['heap_bytes'] / MIB:.0f} MiB"
    return cells | {"targets": _verdicts(row)}


def _table(rows: list[Json]) -> str:
    cells = [_cells(row) for row in rows]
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
            sections.append(f"## {title}\n\n{_table(rows)}")
    ran = {row["group"] for row in report["rows"]}
    if missing := [f"`{group}`" for group in GROUPS if group not in ran]:
        sections.append(f"These groups of rows were not run: {', '.join(missing)}.\n")
    return "\n".join(sections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files, oldest first")
    parser.add_argument("--docs", type=Path, default=CHECKOUT / "docs", help="the folder to update")
    options = parser.parse_args()
    report = merge(options.results)
    page, drawing = options.docs / "performance.md", chart.draw(report)
    text, found = FIGURES.subn(lambda old: old[1] + figures(report) + old[2], page.read_text())
    if not found:
        raise ValueError(f"{page} has lost the comments that mark its figures")
    page.write_text(text)
    page.with_suffix(".svg").write_text(drawing)
    print(f"wrote {page} and {page.with_suffix('.svg')}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"publish: {problem}")
