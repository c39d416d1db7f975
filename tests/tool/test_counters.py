"""`stats` and `run --report` read our own counters, and nothing that merely has their name."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from command import GPUDIO, client, environment, gpudio, report, routes

pytestmark = pytest.mark.usefixtures("settings")

IN_OPEN = 0x20
HEADER_LEN, BLOCKS = 8192, 16


def counters(fill=b"\0", **changes):
    """A file in our layout, with one route and no reason, that claims to be this process's."""
    header = {"pid": os.getpid(), "command": "x", "block_len": 128, "routes": ["staged"]}
    text = json.dumps({**header, "reasons": [], **changes}).encode()
    return text.ljust(HEADER_LEN, b"\0") + fill * (128 * BLOCKS)


@contextmanager
def nothing_is_opened_in(folder):
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(folder), IN_OPEN) > 0
        yield
        assert events.read(4096) is None


def own_counters():
    return [each for each in report("stats")["processes"] if each["pid"] == os.getpid()]


@pytest.mark.parametrize("name", ["gpudio-stats", "gpudio-stats-1-1", "memfd:gpudio-stats"])
def test_stats_opens_no_file_of_our_name(tmp_path, name):
    os.mkfifo(tmp_path / f"{name}.pipe")
    (tmp_path / name).write_bytes(counters())
    with open(tmp_path / f"{name}.pipe", "r+b", buffering=0) as pipe, open(tmp_path / name):
        pipe.write(b"waiting")
        with nothing_is_opened_in(tmp_path):
            assert own_counters() == []
        assert pipe.read(100) == b"waiting"


def test_stats_is_not_fooled_by_the_link_of_a_memfd(tmp_path):
    """After a lazy unmount, /proc shows the link of a memfd for a pipe."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    script = f"""
        mount -t tmpfs none {tmp_path} && cd {tmp_path} && mkfifo memfd:gpudio-stats
        exec 3<>memfd:gpudio-stats && rm memfd:gpudio-stats && cd / && umount -l {tmp_path}
        echo waiting >&3; readlink /proc/$$/fd/3; {GPUDIO} stats >/dev/null; timeout 5 head -1 <&3
    """
    shown = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script], text=True)
    assert shown == "/memfd:gpudio-stats (deleted)\nwaiting\n"


@contextmanager
def memfd(contents, size=None):
    with open(os.memfd_create("gpudio-stats"), "wb", buffering=0) as file:
        file.write(contents)
        file.truncate(size)
        yield file


@pytest.mark.parametrize(
    ("contents", "size"),
    [
        (b"", None),
        (b"[" * 9000, None),
        (counters(), 1 << 40),
        (counters(), HEADER_LEN + 8),
        (counters(block_len=0), HEADER_LEN),
        (counters(block_len=1 << 63), None),
        (counters(routes=["staged"] * 500), None),
        (counters(command="x" * 5000), None),
        (counters(pid=1), None),
    ],
    ids=range(9),
)
def test_stats_passes_over_a_memfd_of_another_layout(contents, size):
    with memfd(contents, size):
        assert own_counters() == []


def test_stats_adds_up_the_copies_of_the_engine_in_a_process():
    one = counters(fill=(1).to_bytes(8, "little"))[: HEADER_LEN + 128 * BLOCKS]
    with memfd(one) as first, memfd(one), open(os.dup(first.fileno()), "wb"):
        (own,) = own_counters()
    assert routes(own["stats"], "read") == {"staged": 2 * BLOCKS}


def test_counters_that_overflow_stop_nothing():
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(memfd(counters(fill=b"\xff")))
        assert (
            "16.0 EiB" in gpudio("stats", "-p", os.getpid(), "--watch", 0.01, "--count", 2).stdout
        )


def test_a_report_opens_only_regular_files_in_its_folder(tmp_path):
    (tmp_path / "secret").write_bytes(counters())
    os.mkfifo(tmp_path / "pipe")
    script = f"""if 1:
        import os
        os.chdir(os.environ["GPUDIO_REPORT_DIR"])
        os.symlink("{tmp_path}/secret", "gpudio-stats-1")
        os.symlink("{tmp_path}/pipe", "gpudio-stats-2")
        os.mkfifo("gpudio-stats-3")
        for name in "45":
            open("gpudio-stats-" + name, "wb").write({counters(fill=bytes([255]))!r})
    """
    with nothing_is_opened_in(tmp_path):
        done = gpudio("run", "--report", "--", sys.executable, "-c", script)
    assert "of 2 processes" in done.stderr


def test_a_report_adds_up_the_switchs_calls_and_passes_over_other_files(tmp_path):
    row = json.dumps({"call": "a\nb", "passed_by": None, "count": 2, "bytes": 2**64 - 1})
    (tmp_path / "secret").write_text(row)
    script = f"""if 1:
        import os
        os.chdir(os.environ["GPUDIO_REPORT_DIR"])
        os.symlink("{tmp_path}/secret", "gpudio-calls-1")
        os.mkfifo("gpudio-calls-2")
        for name, text in zip("345", [{row!r}, {row!r}, "{{"]):
            open("gpudio-calls-" + name, "w").write(text)
    """
    with nothing_is_opened_in(tmp_path):
        done = gpudio("run", "--report", "--", sys.executable, "-c", script)
    assert done.stderr.splitlines()[-1].split()[1:] == ["4", "16.0", "EiB", "served"]


def test_a_process_under_a_report_shows_in_stats_too(data):
    line = [GPUDIO, "--json", "run", "--report", "--"]
    line += client(data, "print(os.getpid(), flush=True); sys.stdin.read()")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(line, env=environment(), **pipes) as process:
        _, pid = process.stdout.readline(), int(process.stdout.readline())
        live = report("stats", "-p", pid)["processes"]
        assert json.loads(process.communicate()[1])["processes"] == live
    assert sum(routes(live[0]["stats"], "read").values()) == data.stat().st_size
