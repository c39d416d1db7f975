"""No runner of suites passes when no test ran. Each runs here in a checkout of toy tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command import BUILD

CHECKOUT = BUILD.parent
SKIPS = "import pytest\n\ndef test_skipped():\n    pytest.skip('as asked')\n"


@pytest.fixture
def toy(tmp_path):
    """Writes a file of the toy checkout: a copy of the real one, unless text is given."""

    def write(name, text=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            shutil.copy(CHECKOUT / name, path)
        else:
            path.write_text(text)
            path.chmod(0o755)
        return path

    return write


def run(*line, **variables):
    search = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    # Leave out the variables of the make and the pytest that run this test.
    done = subprocess.run(line, env={"PATH": search, **variables}, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("suite", ["bench", "clients", "lab", "python", "tool"])
def test_a_suite_whose_tests_all_skip_fails(toy, suite):
    for name in ["pyproject.toml", "tests/conftest.py", "tests/plugins/must_run.py"]:
        toy(name)
    for name in ["pytest.ini", "conftest.py"]:
        if (CHECKOUT / "tests" / suite / name).exists():
            toy(f"tests/{suite}/{name}")
    helpers = f"{CHECKOUT}/scripts:{CHECKOUT}/tests/tool"
    line = [sys.executable, "-m", "pytest", toy(f"tests/{suite}/test_toy.py", SKIPS)]
    status, text = run(*line, PYTHONPATH=helpers)
    assert status == pytest.ExitCode.NO_TESTS_COLLECTED and "every test was skipped" in text


def test_the_gpu_runner(toy, tmp_path):
    for name in ["pyproject.toml", "tests/conftest.py", "tests/plugins/must_run.py"]:
        toy(name)
    runner, driver = toy("tests/gpu/run"), toy("driver.c", "int cuInit(int flags) { return 0; }")
    subprocess.run(["cc", "-shared", "-o", tmp_path / "libcuda.so.1", driver], check=True)
    toy("tests/gpu/test_toy.py", "def test_good(): pass")
    toy("tests/cufile/test_toy.py", SKIPS)
    toy("tests/python/test_toy.py", "import pytest\n@pytest.mark.gpu\ndef test_bad(): assert 0")

    def last_line(parts, *arguments, driver=tmp_path):
        status, text = run(runner, *arguments, PARTS=parts, LD_LIBRARY_PATH=str(driver))
        return status, text.splitlines()[-1].removeprefix("test-gpu: ")

    assert "make gpu-binaries" in last_line("gpu")[1]
    for built in [
        "bench/bench-worker",
        "cufile-tests/layout.json",
        "python/gpudio/_native.abi3.so",
    ]:
        toy(f"build/{built}", "")
    assert last_line("gpu") == (0, "gpu=ok")
    assert last_line("gpu", "-k", "absent") == (1, "no test ran: gpu=empty")
    assert last_line("gpu cufile") == (1, "a part ran no test: gpu=ok cufile=empty")
    assert last_line("gpu cufile", "-k", "good") == (0, "gpu=ok cufile=empty")
    assert last_line("") == (1, "failed: gpu=ok cufile=empty python=FAILED")
    assert "no part" in last_line("gpus")[1]
    assert "stand-in" in last_line("gpu", driver=BUILD / "standin")[1]


def test_the_module_runner(toy):
    source = toy("toy.rs", "#[test] #[ignore] fn present() {}")
    program = toy("build/module-tests", "")
    subprocess.run(["rustc", "--test", "-o", program, source], check=True)
    toy("scripts/vm", '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift\nexec "$@"')
    runner = toy("tests/module/run")
    # The guest's script makes a control group, which must not be one of this host's.
    runner.write_text(runner.read_text().replace("/sys/fs/cgroup", "build"))
    status, text = run(runner, "faults", "present")
    assert status == 0 and "1 passed" in text
    for filters, cause in [
        (["present", "absent"], "no test matches absent"),
        ([], "no test matches faults::"),
        (["present", "--skip", "present"], "is skipped"),
    ]:
        status, text = run(runner, "faults", *filters)
        assert status != 0 and cause in text


def test_the_runner_of_make_targets(toy):
    runner = toy("scripts/suites")
    toy("Makefile", ".PHONY: real hollow\nreal:\n\ttrue\n")
    assert run(runner, "real")[0] == 0
    for targets in [], ["real", "hollow"], ["scripts"]:
        assert run(runner, *targets)[0] != 0
