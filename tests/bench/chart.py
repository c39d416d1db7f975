"""Draws our throughput beside NVIDIA's as a self-contained SVG. Other charts share its parts."""

import math
from html import escape

from results import Json, best
from wording import figure

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 860, 262, 110, 92, 11, 11
SERIES = [("gpudio", "#1565c0"), ("cuFile, its best set-up", "#757575"), ("defaults", "#c4c4c4")]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def legend(series: list[tuple[str, str]], places: list[int]) -> list[str]:
    """Each series' colour and name, at its place to the right of the bars' start."""
    parts = []
    for place, (name, colour) in zip(places, series, strict=True):
        x = LEFT + place
        parts += [bar(x, 62, BAR, colour), text(x + BAR + 5, 72, name, 'font-size="12"')]
    return parts


def frame(title: str, heading: str, note: str, bottom: int, parts: list[str]) -> str:
    """A whole drawing. `title` is for screen readers, and `bottom` is where the parts end."""
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" role="img"'
        ' font-family="Helvetica, Arial, sans-serif" fill="#222">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(16, 26, heading, 'font-size="17" font-weight="bold"'),
        text(16, 46, note, 'font-size="12" fill="#555"'),
    ]
    return "\n".join([*start, *parts, "</svg>\n"])


def _speeds(row: Json) -> list[float]:
    results = row["results"]
    defaults = results.get("nvidia", {}).get("speed")
    return [speed or 0 for speed in (best(results, "ours"), best(results, "nvidia"), defaults)]


def _row(row: Json, y: float, scale: float) -> list[str]:
    speeds = _speeds(row)
    parts = [text(LEFT - 10, y + BAR * 1.5 + 4, row["title"], 'text-anchor="end" font-size="13"')]
    for index, (speed, (_, colour)) in enumerate(zip(speeds, SERIES, strict=True)):
        label, style = figure(speed) if speed else "failed", 'font-size="10" fill="#555"'
        if index == 0:
            label += f" ({speed / speeds[1]:.1f}×)" if speed and speeds[1] else ""
            style = f'font-size="12" font-weight="bold" fill="{colour}"'
        parts.append(bar(LEFT, y + index * BAR, speed * scale, colour))
        parts.append(text(LEFT + speed * scale + 5, y + index * BAR + 9.5, label, style))
    return parts


def draw(report: Json) -> str:
    rows = [
        row
        for row in report["rows"]
        if row["group"] == "main" and not row["latency"] and any(_speeds(row))
    ]
    if not rows:
        raise ValueError("the results have no throughput row of the main table to draw")
    link = max(best(row["results"], "link") or 0 for row in rows)
    scale = (WIDTH - LEFT - RIGHT) / max(link, *(max(_speeds(row)) for row in rows))
    bottom = TOP + len(rows) * (3 * BAR + GAP)
    machine, version = report["machine"], (report["nvidia"] or {}).get("version", "")
    setting = f"{machine['gpu']}, {machine['cores']} cores, {machine['file_system']}"
    if not machine["module_loaded"] and not machine["nvidia_fs_loaded"]:
        setting += "; no kernel modules"

    parts = legend(SERIES, [0, 80, 250])
    if link:
        x = math.floor(LEFT + link * scale)
        parts.append(f'<path d="M{x} {TOP - 12}V{bottom}" stroke="#ccc" stroke-dasharray="4 4"/>')
        style = 'text-anchor="middle" font-size="12" fill="#555"'
        parts.append(text(x, 72, f"pinned copy: {figure(link)}", style))
    for index, row in enumerate(rows):
        parts += _row(row, TOP + index * (3 * BAR + GAP), scale)
    title = f"Throughput of gpudio and NVIDIA cuFile {version}"
    note = f"{setting}. cuFile {version}. Ratios: to its best."
    return frame(title, "Between a file and GPU memory, in GB/s", note, bottom, parts)
