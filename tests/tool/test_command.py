"""The command as a user meets it on a host without the module, with the stand-in driver."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from command import BUILD, GPUDIO, MIB, client, environment, gpudio, on_a_terminal, report, routes

pytestmark = pytest.mark.usefixtures("settings")


def test_cp_copies_through_the_gpu_in_pieces(data, tmp_path):
    (tmp_path / "to").mkdir()
    data.chmod(0o640)
    copied = report("cp", "--buffer", "1M", "--route", "staged", data, tmp_path / "to")
    assert (tmp_path / "to/data").read_bytes() == data.read_bytes()
    assert (tmp_path / "to/data").stat().st_mode & 0o777 == 0o640
    for direction in ("read", "write"):
        assert routes(copied["stats"], direction) == {"staged": 2 * MIB + 77}
    assert all(leg["bytes_per_second"] > 0 for leg in copied["routes"])


def test_cp_of_an_empty_file(tmp_path):
    (tmp_path / "empty").touch()
    assert "all 0 bytes match" in gpudio("cp", tmp_path / "empty", tmp_path / "copy").stdout
    assert (tmp_path / "copy").read_bytes() == b""


def test_a_failed_cp_loses_nothing(data, tmp_path):
    old, original = tmp_path / "old", data.read_bytes()
    old.write_bytes(b"precious")
    os.mkfifo(tmp_path / "pipe")
    os.link(data, tmp_path / "link")
    gpudio("cp", data, old, status=3, CUDA_STANDIN_FAIL="cuMemcpyDtoHAsync,cuMemcpyBatchAsync")
    assert "same file" in gpudio("cp", data, tmp_path / "link", status=3).stderr
    assert "neither a regular file" in gpudio("cp", tmp_path / "pipe", old, status=3).stderr
    assert "not a regular file" in gpudio("cp", data, tmp_path / "pipe", status=3).stderr
    assert "no GPU" in gpudio("cp", "--gpu", 9, data, old, status=2).stderr
    assert (old.read_bytes(), data.read_bytes()) == (b"precious", original)
    assert sorted(os.listdir(tmp_path)) == ["data", "link", "old", "pipe"]


def test_run_reports_children_even_if_they_are_killed(data, tmp_path):
    killed = client(data, "os.kill(os.getpid(), 9)")
    script = f"import subprocess as s; s.run({client(data)!r}); s.run({killed!r}); exit(7)"
    saved = tmp_path / "report.json"
    options = ["--report", "--report-json", saved]
    done = gpudio("run", *options, "--", sys.executable, "-c", script, status=7)
    summary = json.loads(saved.read_text())
    assert len(summary["processes"]) == 2
    assert sum(routes(summary["total"], "read").values()) == 2 * data.stat().st_size
    assert done.stdout == "read\nread\n"
    assert "2 processes" in done.stderr and "not direct" in done.stderr


def test_a_report_counts_what_a_nested_run_reports(data, tmp_path):
    outer, inner = tmp_path / "outer", tmp_path / "inner"
    gpudio("run", "--report-json", outer, GPUDIO, "run", "--report-json", inner, *client(data))
    for saved in outer, inner:
        total = json.loads(saved.read_text())["total"]
        assert sum(routes(total, "read").values()) == data.stat().st_size


def test_check_fails_a_host_where_the_settings_leave_no_route(settings):
    assert f"{settings}, which does not exist" in " ".join(gpudio("check").stdout.split())
    strict = {"CUFILE_ALLOW_COMPAT_MODE": "false"}
    assert report("check", "--require", "staged", status=1, **strict)["verdict"] == "broken"


def test_flags_that_cannot_be_followed_are_named(data, tmp_path):
    gpudio("cp", "--route", "host", data, tmp_path / "copy", status=2)
    gpudio("stats", "--prometheus", "--json", status=2)
    assert "cut to that" in gpudio("bench", "--sweep", "-f", data, "-w", 1, "-T", 0.001).stderr


def test_run_passes_on_status_and_signals(tmp_path):
    assert "no I/O went through" in gpudio("run", "--report", "true").stderr
    gpudio("run", "--", tmp_path / "missing", status=127)
    gpudio("run", "--report", "--", tmp_path, status=126)
    gpudio("run", "--library", sys.executable, "true", status=125)
    line = [GPUDIO, "run", "--report", "--", "sh", "-c", "echo up; exec sleep 600"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_an_older_report_stays_until_the_program_has_run(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("older" * 10_000)
    done = gpudio("run", "--report-json", path, "--accelerate", "all", "true", status=127)
    assert "--accelerate=all" in done.stderr and path.read_text() == "older" * 10_000
    gpudio("run", "--report-json", path, "true")
    assert json.loads(path.read_text())["processes"] == []


def test_run_finds_our_library_beside_nvidias_under_a_path_with_a_space(data, tmp_path):
    prefix = tmp_path / "my env"
    (prefix / "lib/gpudio").mkdir(parents=True)
    (prefix / "bin").mkdir()
    program = shutil.copy(GPUDIO, prefix / "bin")
    (prefix / "lib/libcufile.so.0").write_bytes(b"someone else's")
    assert "--library" in gpudio("run", "true", program=program, status=125).stderr
    shutil.copy(BUILD / "lib/libcufile.so.0", prefix / "lib/gpudio")
    done = gpudio("run", "--report", "--", *client(data), program=program)
    assert done.stderr.startswith("gpudio: cuFile I/O of 1 process")


def test_stats_shows_a_live_process(data, tmp_path):
    line = [GPUDIO, "run", "--", *client(data, "sys.stdin.read()")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, env=environment(GPUDIO_ROUTE="staged"), **pipes) as process:
        assert process.stdout.readline() == b"read\n"
        pid, size = process.pid, data.stat().st_size
        (own,) = report("stats", "--pid", pid)["processes"]
        assert routes(own["stats"], "read") == {"staged": size}
        assert own["stats"]["reasons"]["forced"]["bytes"] == size
        metric = rf'^gpudio_process_bytes_total{{pid="{pid}",.*"read",route="staged"}} {size}$'
        assert re.search(metric, gpudio("stats", "--prometheus").stdout, re.MULTILINE)
        watched = gpudio("stats", "-p", pid, "--watch", 0.01, "--count", 2).stdout
        assert watched.count(f"Process {pid}") == 2 and "0.0 kB/s" in watched
        (tmp_path / "gds_stats").symlink_to(GPUDIO)
        assert "staged" in gpudio("-p", pid, "-l", 3, program=tmp_path / "gds_stats").stdout
    assert "shows no counters" in gpudio("stats", "--pid", pid, status=3).stderr


@pytest.mark.parametrize("way", range(8))
def test_bench_writes_and_verifies_by_each_way(tmp_path, way):
    flags = ["-f", tmp_path / "file", "-s", "1M", "-i", "16K:64K:16K", "-w", 3, "-V"]
    write, read = report("bench", *flags, "-x", way, "-I", 1)["passes"]
    assert write["total"]["bytes"] == read["total"]["bytes"] == MIB
    expected = MIB if way in (0, 5, 6, 7) else 0
    assert sum(routes(write["stats"], "write").values()) == expected
    assert sum(routes(read["stats"], "read").values()) == expected
    # Plain system calls must find the same pattern, and each transfer type must find a wrong byte.
    gpudio("bench", *flags, "-x", 1)
    with open(tmp_path / "file", "r+b") as file:
        file.seek(700_001)
        file.write(bytes([file.peek(1)[0] ^ 1]))
    assert "at byte 700001" in gpudio("bench", *flags, "-x", way, status=1).stderr


@pytest.mark.parametrize(("memory", "route"), list(enumerate(["staged"] * 2 + ["host"] * 3)))
def test_bench_random_unaligned_io_in_each_kind_of_memory(tmp_path, memory, route):
    flags = ["-D", tmp_path, "-w", 2, "-s", "256K", "-i", 5000, "-U", "-k", 3, "-V", "-b"]
    write, _ = report("bench", *flags, "-I", 3, "-m", memory)["passes"]
    assert routes(write["stats"], "write") == {route: MIB // 2}
    assert sorted(os.listdir(tmp_path)) == ["gdsio.0", "gdsio.1"]
    gpudio("bench", *flags, "-I", 2, "-m", memory)


def test_bench_changes_no_file_unless_told_to_write(data, tmp_path):
    original = data.read_bytes()
    (timed,) = report("bench", "-f", data, "-T", 0.2, "-x", 6, "-w", 2, "-B", 4, "-I", 2)["passes"]
    assert timed["total"]["seconds"] >= 0.2
    assert (timed["total"]["threads"], timed["io_depth"]) == (2, 4)
    gpudio("bench", "-f", data, "-x", 6, "-M", 50, status=2)
    gpudio("bench", "-f", data, "-s", "1G", status=3)
    gpudio("bench", "--sweep", "-f", data, "--svg", data, status=2)
    gpudio("bench", "-f", tmp_path / "new", "-I", 1, "-s", "1M", "-d", 9, status=2)
    assert "-I 1" in gpudio("bench", "-f", tmp_path / "new", "-s", "1M", status=3).stderr
    assert "name it with -f" in gpudio("bench", data, status=2).stderr
    assert (data.read_bytes(), os.listdir(tmp_path)) == (original, ["data"])


def test_a_sweep_gives_a_table_and_a_chart(tmp_path):
    folder, chart = tmp_path / "a<b>&", tmp_path / "chart.svg"
    folder.mkdir()
    flags = ["-D", folder, "-s", "1M", "-w", 2, "-T", 0.005, "--svg", chart]
    points = report("bench", "--sweep", *flags)["points"]
    assert len({(p["cache"], p["threads"], p["io_size"]) for p in points}) == 2 * 2 * 7
    assert all(p["route"] and p["cpu_gpu"]["bytes_per_second"] > 0 for p in points)
    lines = ElementTree.parse(chart).findall("{*}polyline")
    assert sum(len(line.get("points").split()) == 7 for line in lines) == 2 * 2 * 2
    assert os.listdir(folder) == []


@pytest.mark.parametrize("route", ["auto", "staged", "mapped"])
def test_explain_agrees_with_the_route_taken(data, tmp_path, route):
    explained = report("explain", data, GPUDIO_ROUTE=route)
    assert explained["cached"]
    plan = explained["gpus"][0]
    taken = report("cp", data, tmp_path / "copy", GPUDIO_ROUTE=route)["stats"]
    assert plan["route"] == max(routes(taken, "read").items(), key=lambda item: item[1])[0]
    assert plan["reason"] in taken["reasons"] and plan["fix"]


def test_check_proves_each_route_that_is_open(tmp_path):
    proof = ["check", "--prove", tmp_path, "--size", "1M", "--gpu", 1]
    checked = report(*proof, "--require", "direct", status=1)
    assert (checked["verdict"], checked["requirement_met"]) == ("host_routes", False)
    (gpu,) = checked["round_trips"]["gpus"]
    intact = {trip["route"] for trip in gpu["trips"] if trip["result"] == "intact"}
    assert intact == {"mapped", "staged", "host"}
    assert "Every byte arrived" in gpudio(*proof, "--require", "staged").stdout
    assert os.listdir(tmp_path) == []


def test_a_host_without_a_gpu_or_with_broken_settings_is_told_so(data, settings):
    assert report("check", CUDA_STANDIN_GPUS="0")["verdict"] == "broken"
    assert "gpudio check" in gpudio("explain", data, status=3, CUDA_STANDIN_GPUS="0").stderr
    settings.write_text('{\n"gpudio": {"threads": "many"}}')
    assert "cufile.json:2" in gpudio("check", "--require", "staged", status=1).stdout
    assert "cufile.json:2" in gpudio("run", "true").stderr


def test_config_tells_where_each_value_came_from(settings):
    settings.write_text('{"gpudio": {\n"threads": 3, "queue_depth": 7}}')
    shown = {s["name"]: s for s in report("config", GPUDIO_THREADS="5")["settings"]}
    sources = [shown[f"gpudio.{name}"] for name in ("threads", "queue_depth", "chunk_size")]
    expected = [(5, "GPUDIO_THREADS"), (7, f"{settings}:2"), (MIB, "default")]
    assert [(each["value"], each["origin"]) for each in sources] == expected
    assert "max_regions" in gpudio("config", "--set", "threads=2", status=2).stderr


def test_tune_saves_only_a_gain_and_keeps_the_file(tmp_path, settings):
    settings.write_text('{ // mine\n"gpudio": {"threads": 1, "chunk_size": "64K"}}')
    # With slow copies, larger chunks win unless a busy machine uses up the time first.
    flags = ["--time", 3, "--size", "4M", "--save"]
    tuned = report("tune", tmp_path, *flags, CUDA_STANDIN_LATENCY_US="2000")
    assert all(each["before_bytes_per_second"] > 0 for each in tuned["comparisons"])
    loads = [(each["cached"], each["io_size"]) for each in tuned["comparisons"]]
    assert len(set(loads)) == len(loads)
    assert report("config")["mounts"] == [tuned["tuning"]] * tuned["improved"]
    assert tuned["tuning"]["mapped_min"] is None
    assert "// mine" in settings.read_text() and os.listdir(tmp_path) == []


def test_colour_and_progress_only_on_a_terminal(data):
    assert "\x1b[1m" in on_a_terminal("config")
    assert "\x1b" not in on_a_terminal("config", NO_COLOR="1") + gpudio("config").stdout
    assert "% " in on_a_terminal("bench", "-f", data, "-T", "0.3").split("IoType")[0]
    assert gpudio("bench", "-f", data, "-T", 0.2).stderr == ""


def test_man_pages_and_completions(tmp_path):
    gpudio("manual", tmp_path)
    assert "Exit status" in (tmp_path / "gpudio.1").read_text()
    assert r"mirror\-writes" in (tmp_path / "gpudio-enable.1").read_text()
    script = gpudio("completions", "bash").stdout
    script += "COMP_WORDS=(gpudio top); COMP_CWORD=1; _gpudio gpudio top gpudio; echo $COMPREPLY"
    assert subprocess.check_output(["bash"], input=script, text=True) == "topology\n"
