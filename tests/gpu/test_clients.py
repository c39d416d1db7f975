"""Unmodified clients of libcufile. Our counters must show all the bytes that they move."""

import ctypes
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import machine
import peers
import pytest

MIB = 1 << 20
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")


def assert_counted(outcome):
    for direction in ("read", "write"):
        assert outcome.counted(direction) >= outcome.claimed(direction)
    assert outcome.routes("read").get("host", 0) < MIB


def in_namespace(script, command):
    """Runs `script` and then `command` with mounts of their own."""
    if os.geteuid():
        pytest.skip("needs root, for a private mount namespace")
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", *command]


def without_udev(runner, command):
    if machine.file_system(runner.folder) != "ext4":
        pytest.skip("needs GPUDIO_TEST_DIR to be on ext4")
    if not machine.udev_record(runner.folder).exists():
        return command
    return in_namespace("mount -t tmpfs tmpfs /run/udev", command)


def link_cuda_libraries(runner):
    """Gives the driver and PyTorch's runtime the plain names that only a full toolkit has."""
    ctypes.CDLL("libcuda.so.1")
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    wheels = [path for site in sys.path for path in Path(site).glob("nvidia/*/lib/libcudart.so.*")]
    links = runner.folder / "links"
    links.mkdir()
    (links / "libcuda.so").symlink_to(driver)
    if wheels:
        (links / "libcudart.so").symlink_to(wheels[0])
        runner.prepend("LD_LIBRARY_PATH", wheels[0].parent)
    runner.prepend("LD_LIBRARY_PATH", links)
    runner.prepend("LIBRARY_PATH", links)


@needs_torch
def test_deepspeed(runner):
    """First, because it compiles for about a minute."""
    folder = runner.use_peer("deepspeed")
    link_cuda_libraries(runner)
    for variable in ("LIBRARY_PATH", "LD_LIBRARY_PATH"):
        runner.prepend(variable, f"{folder}/lib:{machine.BUILD}/lib")
    runner.prepend("CPATH", f"{folder}/include:{machine.CHECKOUT}/userlib/cufile/include")
    runner.prepend("PATH", Path(sys.executable).parent)  # for ninja
    program = runner.python("use_deepspeed")
    assert_counted(runner.on_gpudio(program, 150, TORCH_EXTENSIONS_DIR=str(runner.folder)))


@needs_torch
def test_pytorch_on_ext4_without_udev(runner):
    assert_counted(runner.on_gpudio(without_udev(runner, runner.python("use_torch"))))


@needs_torch
def test_nvidia_library_refuses_that_file(runner):
    runner.use_peer("nvidia")
    command = without_udev(runner, runner.python("use_torch"))
    outcome = runner.plain(command, LD_PRELOAD=str(peers.nvidia_library()))
    assert "refused: cuFileHandleRegister failed" in outcome.output


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
@pytest.mark.parametrize("calls", ["blocking", "stream"])
def test_kvikio(runner, calls):
    runner.use_peer("kvikio")
    settings = runner.folder / "cufile.json"  # Without one, its stream calls avoid cuFile.
    settings.write_text("{}")
    outcome = runner.on_gpudio(
        runner.python("use_kvikio", calls),
        KVIKIO_COMPAT_MODE="OFF",
        KVIKIO_GDS_THRESHOLD="0",
        CUFILE_ENV_PATH_JSON=str(settings),
    )
    assert_counted(outcome)


@needs_torch
def test_fastsafetensors(runner):
    runner.use_peer("fastsafetensors")
    link_cuda_libraries(runner)
    # It uses cuFile only if /dev/nvidia-fs0 exists, so it gets a copy of /dev with such a file.
    script = (
        "mkdir dev; mount -t tmpfs tmpfs dev; cp -ax /dev/. dev; touch dev/nvidia-fs0;"
        " mount --bind dev /dev"
    )
    assert_counted(runner.on_gpudio(in_namespace(script, runner.python("use_fastsafetensors"))))


@needs_torch
@pytest.mark.parametrize("backend", ["GDS", "GDS_MT"])
def test_nixl(runner, backend):
    runner.use_peer("nixl")
    assert_counted(runner.on_gpudio(runner.python("use_nixl", backend)))


def test_dali(runner):
    runner.use_peer("dali")
    assert_counted(runner.on_gpudio(runner.python("use_dali")))


def run_gds_tool(runner, name, arguments):
    tool = runner.use_peer("gds-tools") / "gds/tools" / name
    outcome = runner.on_gpudio([tool, "-d", "0", "-f", runner.folder / "data", *arguments.split()])
    # These tools report some failures in their output alone.
    assert not re.search("error|fail|mismatch", outcome.output, re.IGNORECASE)
    return outcome


@pytest.mark.parametrize("transfer", [0, 5, 6], ids=["blocking", "stream", "batch"])
def test_gdsio(runner, transfer):
    """Each mode reads what it wrote: batch mode checks for a pattern of its own."""
    for number, direction in [(1, "write"), (0, "read")]:
        outcome = run_gds_tool(runner, "gdsio", f"-w 4 -s 64M -i 1M -V -x {transfer} -I {number}")
        assert f"IoType: {direction.upper()}" in outcome.output
        assert outcome.counted(direction) >= 60 * MIB


@pytest.mark.parametrize(
    "arguments",
    ["-s 16M -n 1 -m 1", "-s 16M -n 1 -m 0", "-s 4M -c 1M -B 4"],
    ids=["blocking", "stream", "batch"],
)
def test_gdsio_verify(runner, arguments):
    (runner.folder / "data").write_bytes(os.urandom(16 * MIB))
    outcome = run_gds_tool(runner, "gdsio_verify", f"-o 0 {arguments}")
    assert "Verification Success" in outcome.output
    assert min(outcome.counted("read"), outcome.counted("write")) >= 16 * MIB
