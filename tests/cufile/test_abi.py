"""Our header and library beside NVIDIA's."""

import json
import re
import shutil
import subprocess

import pytest
from binding import LAYOUT, LIBRARY, PROGRAMS, ROOT
from layout import compile_c, describe
from rig import MIB, noise, same

OURS = ROOT / "userlib/cufile/include"
THEIRS = PROGRAMS / "nvidia"

needs_tools = pytest.mark.skipif(
    not (THEIRS.exists() and shutil.which("cc") and shutil.which("readelf")),
    reason="needs NVIDIA's wheel, a C compiler and binutils",
)


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def exported(library):
    return {line.split()[-1] for line in output("nm", "-D", "--defined-only", library).splitlines()}


@pytest.fixture(scope="module")
def theirs():
    return describe(THEIRS / "include/cufile.h", f"-I{THEIRS}/include")


@needs_tools
def test_every_constant_size_and_offset_is_nvidias(theirs):
    assert theirs["facts"]["CUfileStatsLevel1_t"] == 624
    assert theirs["facts"]["CUfileIOParams_t.u.batch.size"] == 32
    assert LAYOUT["facts"] == theirs["facts"]


@needs_tools
def test_nvidias_prototypes_agree_with_ours(theirs):
    prototypes = "\n".join(theirs["prototypes"].values())
    compile_c(f"#include <cufile.h>\n{prototypes}", "-fsyntax-only", "-Werror", f"-I{OURS}")


@needs_tools
def test_only_the_public_names_are_exported(theirs):
    public = set(theirs["prototypes"])
    assert len(public) == 50
    assert public <= exported(THEIRS / "lib/libcufile.so.0")
    assert exported(LIBRARY) == public | {"gpudioGetReport"} == set(LAYOUT["prototypes"])


@needs_tools
def test_the_library_has_its_name_stays_loaded_and_needs_only_libc():
    dynamic = output("readelf", "--dynamic", LIBRARY)
    assert "soname: [libcufile.so.0]" in dynamic
    assert "NODELETE" in dynamic
    assert "VERDEF" not in dynamic
    for needed in re.findall(r"Shared library: \[(.*)\]", dynamic):
        assert re.match(r"lib(c|m|dl|pthread|gcc_s)\.|ld-linux", needed)


@needs_tools
@pytest.mark.parametrize("standard", ["c99", "c++11"])
@pytest.mark.parametrize("toolkit", [[], ["-isystem", THEIRS / "include"]], ids=["alone", "cuda"])
def test_the_header_compiles_cleanly(standard, toolkit):
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only", f"-std={standard}"]
    source = "#include <cufile.h>\nconst char *f(ssize_t n) { return CUFILE_ERRSTR(n); }\n"
    output("cc", *strict, f"-I{OURS}", *toolkit, "-x", standard[:-2], "-", input=source)


@pytest.mark.parametrize("program", ["roundtrip", "roundtrip-nvidia"])
def test_the_example_runs_on_our_library_with_either_header(rig, program):
    data = noise(17 * MIB + 5)
    rig.env(CUFILE_LOGFILE_PATH="log", CUFILE_LOGGING_LEVEL="INFO")
    done = rig.run(program, rig.file(data), "copy")
    assert (done.returncode, done.stderr) == (0, "")
    same((rig.folder / "copy").read_bytes(), data)
    assert re.search("gpudio .* opened", (rig.folder / "log").read_text())
    if program == "roundtrip":
        for direction, line in zip(("read", "write"), done.stdout.splitlines(), strict=True):
            routes = json.loads(line)[direction]["routes"]
            assert sum(route["bytes"] for route in routes.values()) == len(data)
