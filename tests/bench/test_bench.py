"""The benchmark's own logic, on the stand-in driver. The speeds here mean nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from contenders import Process
from machine import BUILD, CHECKOUT
from publish_waits import STALLS, TITLES
from wording import figure
from workers import Worker, WorkerError
from workloads import KIB, MIB, Job

OURS = BUILD / "lib/libcufile.so.0"


@pytest.fixture(autouse=True)
def standin(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "standin"))


@pytest.fixture
def worker(tmp_path):
    started = Worker(Process(OURS, watch_pins=True), tmp_path)
    started.run(Job(4 * MIB, "create"), tmp_path / "data", 60)
    yield started
    started.stop()


def tool(name, *arguments):
    command = [sys.executable, CHECKOUT / "tests/bench" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("api", "batch"), [("blocking", 1), ("batch", 4), ("stream", 1)])
def test_one_wrong_byte_is_found(worker, tmp_path, api, batch):
    job = Job(MIB, api, batch=batch, window=4 * MIB, millis=0, min_calls=4)
    answer = worker.run(job, tmp_path / "data", 60)
    assert answer["bytes"] == 4 * batch * MIB
    assert answer["pinned_bytes"] >= 64 * KIB

    with open(tmp_path / "data", "r+b") as file:
        os.pwrite(file.fileno(), b"?", 4 * MIB - 1)
    with pytest.raises(WorkerError, match=f"wrong data .* offset {3 * MIB}"):
        worker.run(job, tmp_path / "data", 60)


def test_a_paced_caller_sleeps_and_a_training_loop_is_counted(worker, tmp_path):
    job = Job(MIB, window=4 * MIB, millis=0, min_calls=5, pace=10, trains=True)
    answer = worker.run(job, tmp_path / "data", 60)
    assert answer["seconds"] >= 4 * MIB / 10e6 and answer["steps_kept"] > 0


def test_a_worker_that_does_not_answer_is_ended(worker, tmp_path):
    with pytest.raises(WorkerError, match="no answer"):
        worker.run(Job(0, "idle", millis=60_000), tmp_path, 0.1)
    assert not worker.alive


def test_from_samples_to_the_docs(tmp_path):
    """Our library plays NVIDIA's part too, and a library that does not exist fails alone."""
    rows = ["first-read", "read-2g", "threads-64k", "write-1g", "routes-read-16m", "pinned-2g"]
    results = tmp_path / "results.json"
    options = ["--shrink=256", "--rounds=2", f"--json={results}", "--nvidia-setup=nvidia"]
    run = tool("bench.py", *rows, *options, f"--nvidia={OURS}", "--with=LIBRARY=/missing")
    assert run.returncode == 1, run.stderr

    report = {row["name"]: row for row in json.loads(results.read_text())["rows"]}
    assert list(report) == rows
    for row in report.values():
        assert "/missing" in row["results"]["LIBRARY=/missing"]["error"]
        assert all(target["met"] is not None for target in row["targets"]), row
    read = report["read-2g"]
    ratio = read["results"]["gpudio"]["speed"] / read["results"]["nvidia"]["speed"]
    assert (read["targets"][0]["value"], read["targets"][0]["met"]) == (ratio, ratio >= 3)
    assert report["routes-read-16m"]["results"]["mapped"]["routes"] == ["mapped"]

    shutil.copy(CHECKOUT / "docs/performance.md", tmp_path)
    assert tool("publish.py", results, f"--docs={tmp_path}").returncode == 0
    page = (tmp_path / "performance.md").read_text()
    assert "divided by 256" in page
    speed, costs, pinned = (line for line in page.splitlines() if f"| {read['title']} |" in line)
    assert f"| {figure(ratio)}× |" in speed
    assert f"| {figure(read['results']['gpudio']['cpu_per_gb'])} |" in costs
    assert pinned.endswith(" MiB |")
    assert not re.search("goal|target|missed", page)
    assert read["title"] in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()


def test_from_waits_to_the_docs(tmp_path):
    def runs(*seconds):
        return {"seconds": seconds, "gpu_bytes": 0}

    sides = {"stock": runs(4), "gpudio": runs(9, 0.5, 0.1)}
    rows = dict.fromkeys(TITLES, sides) | {"async_save": dict.fromkeys(STALLS, runs(0.25))}
    results = tmp_path / "waits.json"
    results.write_text(json.dumps({"bytes": 8e9, "rows": rows, "failures": {}}))
    shutil.copy(CHECKOUT / "docs/performance.md", tmp_path)
    assert tool("publish_waits.py", results, f"--docs={tmp_path}").returncode == 0
    page = (tmp_path / "performance.md").read_text()
    assert "| save_pretrained | 2.00 (once) | 16.0 (3 runs) | 8.00× | 0 MiB |" in page
    assert "| gpudio, later saves | 250 (once) |" in page
    assert "0.50 s (8.0×)" in ElementTree.parse(tmp_path / "waits.svg").getroot().itertext()

    results.write_text(json.dumps({"bytes": 8e9, "rows": rows, "failures": {"torch.save": ""}}))
    assert "lacks some rows" in tool("publish_waits.py", results, f"--docs={tmp_path}").stderr
