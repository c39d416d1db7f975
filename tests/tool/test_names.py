"""Names that other people chose stay text in every format."""

import json
import os
import re
import subprocess
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import pytest
from command import GPUDIO, client, environment, gpudio, on_a_terminal, report

pytestmark = pytest.mark.usefixtures("settings")

# A process's name holds 15 bytes.
PROCESS_NAMES = [b"job\x1b]", b'a"}\n\\\x7f\r', "\u202e\x9b\u2028".encode(), b"\xff\x1bP"]
FILE_NAME = os.fsdecode(b"-\x1b]0;'`\"$(x)\n\x7f\\ <&\xe2\x80\xae\xc2\x9b\xef\xbf\xbf\xff")
SAMPLE = r'\w+(\{(\w+="([^"\\]|\\["\\n])*",?)*\})? [\d.]+'


def assert_visible(text):
    assert [c for c in text if c != "\n" and unicodedata.category(c)[0] == "C"] == []
    assert "\u2028" not in text


def lossy(name):
    return os.fsencode(name).decode(errors="replace")


def named_client(name, data, then="pass"):
    program, flag, script, *arguments = client(data, then)
    return [program, flag, f"open('/proc/self/comm', 'wb').write({name!r})\n{script}", *arguments]


@pytest.mark.parametrize("name", PROCESS_NAMES)
def test_a_process_name_in_stats(data, name):
    line = [GPUDIO, "run", "--", *named_client(name, data, "sys.stdin.read()")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, env=environment(), **pipes) as process:
        process.stdout.readline()
        forms = [[], ["--json"], ["--prometheus"]]
        text, as_json, metrics = (gpudio("stats", "-p", process.pid, *f).stdout for f in forms)
    assert_visible(text + as_json + metrics)
    assert re.search(rf"^Process {process.pid} \(.+\)\n +route", text, re.MULTILINE)
    assert json.loads(as_json)["processes"][0]["command"] == lossy(name).rstrip()
    samples = [line for line in metrics.splitlines() if not line.startswith("#")]
    assert [line for line in samples if not re.fullmatch(SAMPLE, line)] == []
    assert samples[-1].startswith("gpudio_process_requests_total")


def test_process_names_in_a_report(data):
    lines = [named_client(name, data) for name in PROCESS_NAMES]
    script = f"import subprocess; [subprocess.run(line) for line in {lines!r}]"
    text = gpudio("run", "--report", "--", lines[0][0], "-c", script).stderr
    assert_visible(text)
    assert len(text.partition("routes\n")[2].splitlines()) == len(lines)


def test_a_file_name_in_each_command(data, tmp_path):
    folder = tmp_path / FILE_NAME
    folder.mkdir()
    path, chart = data.rename(folder / FILE_NAME), folder / "chart.svg"
    settings = folder / "cufile.json"
    settings.write_text(json.dumps({"gpudio": {"mounts": {lossy(folder): {"threads": 1}}}}))
    for status, *line in [
        (0, "explain", path),
        (0, "cp", path, folder / "copy"),
        (0, "bench", "-f", path, "-J"),
        (0, "config"),
        (0, "check", folder),
        (2, "topology", "--sysroot", path),
        (2, "bench", path),
        (3, "cp", path, path),
        (3, "tune", path / "missing"),
        (3, "disable", path / "missing"),
        (3, "manual", path),
        (126, "run", "--", path),
    ]:
        for form in [], ["--json"]:
            done = gpudio(*form, *line, status=status, CUFILE_ENV_PATH_JSON=str(settings))
            assert_visible(done.stdout + done.stderr)
            assert "<&" in done.stdout + done.stderr, line
            assert status == 0 or done.stderr.count("\n") == 1
    assert report("explain", path)["file"] == lossy(path)
    gpudio("bench", "--sweep", "-f", path, "-w", 1, "-T", 0.001, "--svg", chart)
    labels = [element.text for element in ElementTree.parse(chart).findall("{*}text")]
    assert_visible("".join(labels))
    assert "<&" in labels[1]


@pytest.mark.parametrize("argument", [FILE_NAME, f"-{FILE_NAME}", f"x{FILE_NAME}"])
def test_a_wrong_argument_is_not_echoed_raw(argument):
    text = on_a_terminal("explain", "one", argument, status=2)
    assert_visible(re.sub("\x1b\\[[0-9;]*m|\r", "", text))
    assert "unexpected argument" in text


def test_an_option_without_its_command_names_the_command():
    text = on_a_terminal("--accelerate=all", "python", status=2)
    assert "gpudio run --accelerate" in text


def test_an_advised_command_names_the_very_mount(tmp_path):
    """The copy of a host has one array, mounted at an awkward name."""
    point = f"/mnt/{FILE_NAME} {'long ' * 30}"
    escaped = re.sub(r"[ \n\\]", lambda found: f"\\{ord(found[0]):03o}", point)
    disk = "sys/dev/block/259:0"
    for name, text in {
        "proc/self/mountinfo": f"1 0 259:0 / {escaped} rw - ext4 /dev/nvme0n1 rw\n",
        f"{disk}/dev": "259:0",
        f"{disk}/size": "8",
        f"{disk}/md/level": "raid0",
    }.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_bytes(os.fsencode(text))
    text = gpudio("check", "--sysroot", tmp_path).stdout
    assert_visible(text)
    (word,) = re.findall("`sudo gpudio enable ([^`\n]*)`", text)
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]) == os.fsencode(point)
