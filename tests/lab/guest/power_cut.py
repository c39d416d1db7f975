"""power_cut.py write|check: writes by every route before the power is cut, and checks after."""

import os
import random
import sys
from pathlib import Path

from client import KIB, MIB, Session, cold_file
from stacks import need, run

DATA = random.Random(0).randbytes(MIB)
# The route, the offset, the size and how the write is made to last.
WRITES = [
    ("direct", 0, MIB, "fsync"),
    ("direct", 199, 300_001, "fsync"),
    ("direct", 0, MIB, "O_DSYNC"),
    ("relay", 0, MIB, "fsync"),
    ("relay", 199, 300_001, "O_DSYNC"),
    ("staged", 199, 300_001, "fsync"),
    ("staged", 0, MIB, "O_DSYNC"),
]
OLD = b"\xee" * 128 * KIB
FOLDERS = [Path("/mnt/nvme"), Path("/mnt/xfs")]


def write():
    for folder in FOLDERS:
        for index, (route, offset, size, lasting) in enumerate(WRITES):
            with Session(route=route) as session:
                flags = os.O_WRONLY | (os.O_DSYNC if lasting == "O_DSYNC" else 0)
                file = session.open(cold_file(folder / f"file{index}", OLD), flags)
                buffer = session.buffer(MIB)
                session.cuda.upload(buffer, DATA)
                assert file.write(buffer, size, offset, offset) == size
                assert file.routes("write")[route] > size / 2
                if lasting == "fsync":
                    os.fsync(file.fd)
    for folder in FOLDERS:
        (folder / "unsynced").write_bytes(DATA)


def check():
    for folder in FOLDERS:
        for index, (_, offset, size, _) in enumerate(WRITES):
            expected = OLD[:offset] + DATA[offset : offset + size]
            assert (folder / f"file{index}").read_bytes() == expected, (folder, WRITES[index])
        control = folder / "unsynced"
        assert not control.exists() or control.read_bytes() != DATA, "the cut was no real one"


need("xfs")
if sys.argv[1] == "write":
    run("mkfs.xfs", "-qfK", "/dev/lab/xfs")
run("mount", "-m", "-txfs", "/dev/lab/xfs", FOLDERS[1])
if sys.argv[1] == "write":
    run("gpudio", "enable", "--gpu", 0, FOLDERS[1])
    write()
else:
    check()
