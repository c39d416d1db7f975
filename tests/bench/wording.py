"""Figures in words, for the terminal and the docs. Only the terminal shows the goals."""

from results import Json
from workloads import MIB

RIVALS = {
    "nvidia": "NVIDIA's best",
    "link": "the pinned copy",
    "disk": "the raw disk",
    "forced": "the best forced route",
}


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def duration(microseconds: float) -> str:
    if microseconds >= 1000:
        return f"{figure(microseconds / 1000)} ms"
    return f"{figure(microseconds)} µs"


def headline(row: Json, result: Json) -> str:
    if "speed" not in result:
        return "failed"
    return duration(result["call_us"]) if row["latency"] else f"{figure(result['speed'])} GB/s"


def spread(result: Json) -> str:
    """Half the range of the samples' times, as a share of their median."""
    times = [1 / speed for speed in result["speeds"]]
    if len(times) == 1:
        return "(once)"
    return f"±{(max(times) - min(times)) / 2 * result['speed']:.0%}"


def routes(result: Json) -> str:
    """The routes that carried our last sample, by the library's own counters."""
    return "+".join(result.get("routes", []))


def comparison(target: Json) -> str:
    """For example "3.10× NVIDIA's best, 4.20× its defaults (goal 3×)"."""
    value, goal = target["value"], target["goal"]
    if target["metric"] == "steps_kept":
        return f"{value:.0%} of the training steps kept (goal {goal:.0%})"
    if target["metric"] == "pinned_bytes":
        return f"{figure(value / MIB)} MiB pinned (at most {goal // MIB})"
    rival = RIVALS.get(target["against"], "its row in the main table")
    # Rounding must not make a miss look like the goal.
    ratio = f"{value:.3f}" if figure(value) == figure(goal) else figure(value)
    if target["metric"] == "cpu_per_gb":
        rival = "NVIDIA's thriftiest"
    if target["versus_defaults"]:
        rival += f", {figure(target['versus_defaults'])}× its defaults"
    if target["metric"] == "cpu_per_gb":
        return f"{ratio}× the CPU of {rival} (at most {goal:g}×)"
    return f"{ratio}× {rival} (goal {goal:g}×)"


def terminal_lines(row: Json) -> list[str]:
    lines = [f"{row['name']}: {row['title']}"]
    if "skipped" in row:
        return [f"{lines[0]}: skipped, {row['skipped']}"]
    for label, result in row["results"].items():
        line = f"  {label:<24} {headline(row, result):>10}"
        if "speed" in result:
            line += f" {spread(result):<6} n={len(result['speeds'])}"
            line += f"  cpu {figure(result['cpu_per_gb'])} s/GB  p99 {duration(result['p99_us'])}"
            if result.get("steps_kept"):
                line += f"  {result['steps_kept']:.0%} of steps"
            line += f"  {routes(result)}"
        lines.append(f"{line}  {result.get('error', '')}".rstrip())
    for target in row["targets"]:
        if target["met"] is not None:
            lines.append(f"  {'met' if target['met'] else 'MISSED'}: {comparison(target)}")
    return lines
