"""The wheel in dist/, and an install from Git, each in a fresh environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
CLIENT = """
import ctypes, os, sys
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p

both = [ctypes.CDLL(name) for name in ("libcufile.so", "libcufile.so.0")]
assert len({ctypes.cast(each.cuFileRead, c_void_p).value for each in both}) == 1
library, handle, buffer = both[0], c_void_p(), ctypes.create_string_buffer(5000)
description = (c_int64 * 3)(1, os.open(sys.argv[1], os.O_RDONLY), 0)
assert library.cuFileHandleRegister(byref(handle), description) == 0
assert library.cuFileRead(handle, buffer, c_size_t(5000), c_int64(0), c_int64(0)) == 5000
assert buffer.raw == open(sys.argv[1], "rb").read(5000)
"""
PACKAGE = """
import gpudio, pathlib, sys
assert gpudio.__file__.startswith(sys.prefix)
assert pathlib.Path(gpudio.__file__).with_name("py.typed").exists()
buffer = bytearray(5000)
assert gpudio.File(sys.argv[1]).read(buffer) == 5000
assert buffer == open(sys.argv[1], "rb").read(5000)
"""


@pytest.fixture
def wheel():
    wheels = list(ROOT.glob("dist/gpudio-*.whl"))
    if len(wheels) != 1:
        pytest.skip("needs the wheel: make test-python-install")
    return wheels[0]


def test_the_wheel_needs_no_glibc_beyond_2_28(wheel, tmp_path):
    assert re.search(r"-cp311-abi3-manylinux_2_28_\w+\.whl$", wheel.name)
    zipfile.ZipFile(wheel).extractall(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    binaries = [path for path in files if path.read_bytes()[:4] == b"\x7fELF"]
    names = {"gpudio", "_native.abi3.so", "libcufile.so", "libcufile.so.0"}
    assert {path.name for path in binaries} == names
    for path in binaries:
        text = subprocess.check_output(["readelf", "-dVW", path], text=True)
        assert all(int(minor) <= 28 for minor in re.findall(r"GLIBC_2\.(\d+)", text)), path
        needed = set(re.findall(r"Shared library: \[(lib\w+)", text))
        assert needed <= {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libcufile"}, path
        if path.name == "libcufile.so.0":
            assert "soname: [libcufile.so.0]" in text and "NODELETE" in text


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works(request, tmp_path, source):
    what = request.getfixturevalue("wheel") if source == "wheel" else f"git+file://{ROOT}"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=env, check=True)

    run(sys.executable, "-m", "venv", "venv")
    python, gpudio = (tmp_path / "venv/bin" / name for name in ("python", "gpudio"))
    run(python, "-m", "pip", "install", "--quiet", "--no-cache-dir", what)
    data = os.urandom(3_000_001)
    (tmp_path / "data").write_bytes(data)

    run(python, "-c", PACKAGE, "data")
    run(gpudio, "run", "--report-json", "report", "--", python, "-c", CLIENT, "data")
    report = json.loads((tmp_path / "report").read_text())
    assert report["total"]["read"]["routes"]["host"]["bytes"] == 5000
    (tmp_path / "torch.py").touch()  # The switch starts when a library is imported.
    is_on = "import sys, torch; assert sys.modules['gpudio._switch._calls'].tensors == 'gpu'"
    run(gpudio, "run", "--accelerate", "--", python, "-c", is_on)
    assert list(tmp_path.glob("venv/lib/*/site-packages/gpudio/_switch/startup/sitecustomize.py"))
    env["LD_LIBRARY_PATH"] = str(ROOT / "build/standin")  # The copy passes through a GPU.
    run(gpudio, "cp", "data", "copy")
    assert (tmp_path / "copy").read_bytes() == data

    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "gpudio")
    assert not gpudio.exists() and not list(tmp_path.glob("venv/lib/gpudio/*"))
