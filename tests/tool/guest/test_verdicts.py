"""In a guest: the command's verdicts are right, and the I/O then does what they said."""

import os
import shutil
from pathlib import Path

import pytest
from command import GPUDIO, gpudio, report, routes
from stacks import DIRECT, FALLBACK, OPT_IN, Stacks, need, run

MIB = 1 << 20
NOBODY = 65534
NVME = Path("/mnt/nvme")
TOPOLOGY = os.environ["LAB_TOPOLOGY"]
# A kernel without P2PDMA uses no bus addresses: its DMA goes up through the IOMMU, and arrives.
LOSES_DMA = TOPOLOGY == "lost-dma" and bool(os.environ["LAB_P2PDMA"])

# The path that sysfs shows, and the reason why data does not take it.
EXPECTED = {
    "root-ports": ("host_bridge", None),
    "switch": ("same_switch", None),
    "unreachable": ("unreachable", "unreachable"),
    # The guest does not show its kernel's options, so the path is always that of P2PDMA's rules.
    "lost-dma": ("same_switch", "proof_failed" if LOSES_DMA else None),
}
QUICK_STACKS = ["raid1"]
ALL_STACKS = bool(os.environ.get("TOOL_ALL"))


def only_on(*topologies):
    return pytest.mark.skipif(TOPOLOGY not in topologies, reason=f"runs on {topologies}")


@pytest.fixture
def stacks():
    with Stacks() as stacks:
        yield stacks


def enable(path, *flags, status=0):
    """The result for the only GPU."""
    return report("enable", *flags, path, status=status)["volumes"][0]["gpus"][0]


def assert_route(folder, reason, write_reason=None):
    """`explain` and `check` give this reason, or none, and a read and a write then agree."""
    path = folder / "file"
    with open(path, "wb") as file:
        file.write(os.urandom(MIB))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    write_reason = write_reason or reason
    said = [report("explain", *flags, path)["gpus"][0] for flags in ([], ["--write"])]
    assert [plan["reason"] for plan in said] == [reason, write_reason]
    taken = report("cp", path, folder / "copy")["stats"]
    assert [routes(taken, way) for way in ("read", "write")] == [{p["route"]: MIB} for p in said]
    assert set(taken["reasons"]) == {reason, write_reason} - {None}
    assert (said[0]["route"] == "direct") == (reason is None)
    checked = report("check", "--require", "direct", folder, status=int(reason is not None))
    assert checked["mounts"][0]["reason"] == write_reason


def test_topology(tmp_path):
    reach, reason = EXPECTED[TOPOLOGY]
    assert enable(NVME, status=int(reason is not None))["reason"] == reason
    drive = Path("/dev/lab/nvme").resolve().name.removesuffix("n1")
    (peer,) = [peer for peer in report("topology")["peers"] if peer["name"] == drive]
    assert [path["reach"] for path in peer["paths"].values()] == [reach]
    assert_route(NVME, reason)
    (tmp_path / "gdscheck").symlink_to(GPUDIO)
    platform = " ".join(gpudio("-p", program=tmp_path / "gdscheck").stdout.split())
    state = "Unsupported" if reason else "Supported"
    assert f"NVMe P2PDMA : {state} NVMe : {state} NVMeOF : Unsupported" in platform
    assert f"properties.use_pci_p2pdma : {'false' if reason else 'true'}" in platform
    assert "supports GDS, IOMMU State" in platform
    (gpu,) = report("check", "--prove", NVME, "--size", "1M")["round_trips"]["gpus"]
    intact = {trip["route"] for trip in gpu["trips"] if trip["result"] == "intact"}
    assert intact == {"mapped", "staged", "host"} | (set() if reason else {"direct", "relay"})


@only_on("switch")
@pytest.mark.parametrize("name", [*DIRECT, *OPT_IN, *FALLBACK] if ALL_STACKS else QUICK_STACKS)
def test_stack(stacks, name):
    if name in DIRECT:
        folder = DIRECT[name](stacks)
        legs = enable(folder)["legs"]
        assert len(legs) == (2 if name in ("multipath", "raid0") else 1)
        assert_route(folder, None)
    elif name in OPT_IN:
        build, flag, reason = OPT_IN[name]
        folder = build(stacks)
        if flag == "--lvm":
            assert enable(folder, status=1)["reason"] == reason
        else:
            assert enable(folder)["verdict"] == "read_only"
            assert_route(folder, None, reason)
        assert enable(folder, flag)["verdict"] == "read_write"
        assert_route(folder, None)
    else:
        build, reason = FALLBACK[name]
        folder = build(stacks)
        enable(folder, "--lvm", "--nvmeof", status=1)
        assert_route(folder, reason)
    assert not list(folder.glob(".gpudio*"))
    policies = Path("/sys/class/nvme-subsystem").glob("*/iopolicy")
    assert {policy.read_text() for policy in policies} == {"numa\n"}


@pytest.mark.skipif(TOPOLOGY != "switch" and not LOSES_DMA, reason="every drive works here")
def test_a_mirror_with_one_bad_leg_is_never_enabled(stacks):
    # Only the near drive is in reach behind the switch, and only the far one where DMA is lost.
    good, bad = stacks.disks(*(["a", "far"] if TOPOLOGY == "switch" else ["far", "a"]))
    assert enable(good)["verdict"] == "read_only"
    array = stacks.md(1, [good, bad])
    # The array itself now reads from the good leg alone.
    Path(f"/sys/block/md0/md/dev-{bad.name}/state").write_text("writemostly")
    reason = "unreachable" if TOPOLOGY == "switch" else "proof_failed"
    assert enable(array, status=1)["reason"] == reason
    assert enable(stacks.ext4(array), "--mirror-writes", status=1)["reason"] == reason


@only_on("switch")
def test_a_new_member_ends_the_verdict_and_a_spare_rules_out_writes(stacks):
    folder = stacks.ext4(stacks.md(1, stacks.disks("a", "b")))
    assert enable(folder, "--mirror-writes")["verdict"] == "read_write"
    run("mdadm", "/dev/md0", "--add-spare", *stacks.disks("multi"))
    assert report("check", folder)["mounts"][0]["reason"] == "verdict_lapsed"
    proof = enable(folder, "--mirror-writes")
    assert proof["verdict"] == "read_only" and "spare" in proof["detail"]


@only_on("lost-dma")
def test_a_drive_is_enabled_only_if_no_path_loses_data(stacks):
    proof = enable(*stacks.disks("split"), status=int(LOSES_DMA))
    assert proof["reason"] == ("proof_failed" if LOSES_DMA else None)


@only_on("switch")
def test_a_raw_device_is_only_read(stacks):
    (disk,) = stacks.disks("a")
    written = Path("/sys/block", disk.name, "stat").read_text().split()[6]
    assert enable(disk)["verdict"] == "read_only"
    assert Path("/sys/block", disk.name, "stat").read_text().split()[6] == written


@only_on("switch")
def test_a_table_that_the_module_cannot_judge_is_checked(stacks):
    need("dm-zero")
    (disk,) = stacks.disks("a")
    table = f"0 8192 linear {disk} 0\n8192 8192 zero\n"
    run("dmsetup", "create", "--noudevsync", "--uuid", "LVM-forged", "mixed", input=table)
    stacks.callback(run, "dmsetup", "remove", "--noudevsync", "mixed")
    assert '"zero" target' in enable("/dev/mapper/mixed", "--lvm", status=1)["detail"]


@only_on("switch")
def test_a_plain_user_may_look_but_not_change():
    enable(NVME)
    options = {"user": NOBODY, "program": shutil.copy(GPUDIO, "/tmp")}
    report("check", "--require", "direct", NVME, **options)
    assert report("config", **options)["module"]["pairs"][0]["flags"]["proved"]
    assert report("stats", **options)["module"]["total"]["write"]["bytes"] > 0
    limit = ["config", "--set", "max_regions=1"]
    for command in (["enable", NVME], ["disable", NVME], ["unload"], limit):
        assert "sudo" in gpudio(*command, status=3, **options).stderr


@only_on("switch")
def test_saved_volumes_come_back_as_the_unit_would_bring_them(stacks):
    module, gone = os.environ["LAB_MODULE"], stacks.ext4(*stacks.disks("a"))
    enable(gone, "--save")
    enable(NVME, "--save")
    stacks.close()
    with open("/dev/gpudio"):
        assert f"({os.getpid()})" in gpudio("unload", status=3).stderr
    gpudio("unload")
    assert (
        "none is installed" in gpudio("load", status=3, program=shutil.copy(GPUDIO, "/tmp")).stderr
    )
    # A kernel with symbol versions compares only what follows the release.
    magic = f"vermagic={os.uname().release} SMP".encode()
    other = magic.replace(b"=", b"=0")[:-2] + b"X"
    Path("/tmp/other.ko").write_bytes(Path(module).read_bytes().replace(magic, other))
    assert "built for kernel 0" in gpudio("load", "--module", "/tmp/other.ko", status=3).stderr
    assert report("load", "--module", module, "--nvidia-fs-name")["nvidia_fs_name"]

    assert "nothing is mounted" in gpudio("enable", "--saved", status=3).stderr
    shown = report("config", "--set", "max_registered_bytes=3G")["module"]
    assert [pair["name"] for pair in shown["pairs"]] == [Path("/dev/lab/nvme").resolve().name]
    assert shown["limits"]["max_registered_bytes"] == 3 << 30
    gpudio("disable", "--save", NVME)
    shown = report("config")
    assert (shown["module"]["pairs"], shown["saved_volumes"]) == ([], [str(gone)])
    assert report("unload") == {"loaded": False, "nvidia_fs_name": False}
