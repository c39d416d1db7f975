"""The one speed that is a requirement: a large cached read, against NVIDIA's in the same run."""

import json
import sys

import machine
import pytest


@pytest.mark.alone
def test_cached_2_gib_read_is_2_5_times_as_fast_as_nvidia(runner):
    runner.use_peer("nvidia")
    bench = [sys.executable, machine.CHECKOUT / "tests/bench/bench.py", "read-2g", "--rounds=5"]
    assert runner.plain([*bench, "--seconds=15", "--json=speed.json"], 90).status == 0

    results = json.loads((runner.folder / "speed.json").read_text())["rows"][0]["results"]
    assert results["gpudio"]["routes"]
    assert "speed" in results["nvidia"], results["nvidia"]
    # Against its defaults. The output also has its tuned set-ups, by which `make bench` judges.
    assert results["gpudio"]["speed"] >= 2.5 * results["nvidia"]["speed"]
