"""The benchmarks work, tried on the CPU at small sizes."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_of_waits_measures_both_sides(tmp_path):
    script, report = Path(__file__).parents[1] / "bench/waits.py", tmp_path / "report"
    options = ["--device=cpu", "--layers=1", "--hidden=128", "--rounds=1", "--pause=0"]
    options += [f"--disk={tmp_path}", f"--tmpfs={tmp_path}", f"--json={report}"]
    subprocess.run([sys.executable, script, *options], check=True)
    rows = json.loads(report.read_text())["rows"]
    assert [len(sides) for sides in rows.values()] == [2, 2, 2, 2, 2, 6]
    assert all(runs["seconds"][0] > 0 for sides in rows.values() for runs in sides.values())


def test_the_benchmark_measures_ours_beside_a_peer(tmp_path):
    script, report = Path(__file__).parents[1] / "bench/model.py", tmp_path / "report"
    options = ["--device=cpu", "--gib=0.005", "--timeout=120", f"--json={report}"]
    options += [f"--disk={tmp_path}", f"--tmpfs={tmp_path}"]
    options += ["--only=gpudio * save", "--only=gpudio * cached", "--only=safetensors d* cached"]
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    rows = [row for row in json.loads(report.read_text())["results"] if row["library"] != "ceiling"]
    assert len(rows) == 7 and all(row["gbps"] > 0 for row in rows)
    assert rows[0]["routes"] == {"host": len(rows[0]["runs"]) * (5 << 20)}
    assert "| load, cached | safetensors | not measured" not in output


def test_the_training_benchmark_measures_ours_beside_a_peer(tmp_path):
    script, report = Path(__file__).parents[1] / "bench/training.py", tmp_path / "report"
    options = ["--device=cpu", "--shrink=200", "--rounds=1", "--workers=1", "--model=linear"]
    options += [f"--disk={tmp_path}", f"--json={report}", "--skip=*cold*"]
    subprocess.run([sys.executable, script, *options], check=True)
    rows = json.loads(report.read_text())
    assert len(rows) == 8 and all(peer["ratio"] > 0 for row in rows for peer in row["peers"])
