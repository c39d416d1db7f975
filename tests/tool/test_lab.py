"""Boots each topology for the tests in guest/."""

import os
import subprocess

import pytest
from command import BUILD

STACKS = os.environ.get("TOOL_STACKS", "")
MORE_DISKS = ["c", "d", "big,sector=4096", "virtio,virtio"] * (STACKS == "all")
DISKS = {
    "root-ports": ["a"],
    "switch": ["a", "b", "far,far", "multi,paths=2", *MORE_DISKS],
    "unreachable": [],
    "lost-dma": ["a", "far,far", "split,paths=2,far"],
}


@pytest.mark.parametrize("topology", DISKS)
def test_verdicts(topology):
    options = ["--no-build", "--no-enable", "--gpus=1", f"--topology={topology}"]
    options += [f"--env=TOOL_STACKS={STACKS}", *[f"--disk={disk}" for disk in DISKS[topology]]]
    command = ["python3", "-m", "pytest", "-q", "-rfE", "tests/tool/guest/test_verdicts.py"]
    subprocess.run([BUILD.parent / "scripts/vm", *options, "--", *command], check=True)
