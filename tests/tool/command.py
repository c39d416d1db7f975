"""Runs the built command, on the stand-in CUDA driver."""

import json
import os
import subprocess
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
GPUDIO = BUILD / "bin/gpudio"


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GPUDIO_", "KVIKIO_"))}
    return {**inherited, "LD_LIBRARY_PATH": str(BUILD / "standin"), **variables}


def gpudio(*arguments, status=0, program=GPUDIO, user=None, **variables):
    line = [str(word) for word in (program, *arguments)]
    done = subprocess.run(
        line, capture_output=True, text=True, env=environment(**variables), user=user, timeout=600
    )
    assert done.returncode == status, f"{line}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def report(*arguments, **options):
    return json.loads(gpudio("--json", *arguments, **options).stdout)


def routes(stats, direction):
    """The bytes of each route that had any."""
    counts = stats[direction]["routes"].items()
    return {route: count["bytes"] for route, count in counts if count["bytes"]}
