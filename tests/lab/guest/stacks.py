"""Builds storage stacks in the guest, with real targets and servers, and takes them down again."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from lab.network.fabric import Fabric

LVM = ["--config", "devices/use_devicesfile=0 activation/udev_sync=0 activation/udev_rules=0"]


def run(*command, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def need(*modules):
    if os.environ["LAB_KERNEL"] != "debug":
        run("modprobe", "-a", *modules)
    elif subprocess.run(["modprobe", "-qa", *modules]).returncode:
        pytest.skip(f"the debug kernel is built without {' and '.join(modules)}")


class Stacks(ExitStack):
    def disks(self, *names):
        """The lab's drives of these names, with no trace of their last use."""
        paths = [Path("/dev/lab", name).resolve() for name in names]
        for path in paths:
            with open(path, "wb") as disk:
                disk.write(bytes(1 << 20))
                disk.flush()
                os.fsync(disk.fileno())
        return paths

    def folder(self):
        return Path(tempfile.mkdtemp(dir="/mnt"))

    def mount(self, source, *options):
        folder = self.folder()
        run("mount", *options, source, folder)
        self.callback(run, "umount", folder)
        return folder

    def ext4(self, device, *options):
        run("mkfs.ext4", "-qF", "-b4096", "-Jsize=4", "-Enodiscard,lazy_itable_init=1", device)
        return self.mount(device, "-text4", "-onoinit_itable", *options)

    def xfs(self, device):
        need("xfs")
        run("mkfs.xfs", "-qfK", device)
        return self.mount(device, "-txfs")

    def btrfs(self, device):
        need("btrfs")
        run("mkfs.btrfs", "-qfK", device)
        return self.mount(device, "-tbtrfs")

    def partition(self, disk):
        run("sfdisk", "-q", disk, input="start=8MiB")
        self.callback(run, "partx", "--delete", disk)
        return Path(f"{disk}p1")

    def md(self, level, legs):
        need({5: "raid456"}.get(level, f"raid{level}"))
        options = [f"--level={level}", f"--raid-devices={len(legs)}", "--metadata=1.2", "--run"]
        options += ["--chunk=64"] * (level != 1) + ["--assume-clean", "--bitmap=none"] * (
            level != 0
        )
        run("mdadm", "--create", "/dev/md0", *options, *legs)
        self.callback(run, "mdadm", "--stop", "/dev/md0")
        return Path("/dev/md0")

    def lvm(self, legs, *options):
        need("dm-mod")
        run("vgcreate", *LVM, "-y", "lab0", *legs)
        self.callback(run, "vgchange", *LVM, "-an", "lab0")
        run("lvcreate", *LVM, "-y", "-Zn", "-l100%FREE", "-ndata", *options, "lab0")
        return Path("/dev/mapper/lab0-data")

    def crypt(self, device):
        need("dm-crypt")
        cipher = ["--type=plain", "--cipher=aes-xts-plain64", "--key-size=256"]
        run("cryptsetup", "open", *cipher, "--key-file=/dev/urandom", device, "secret")
        self.callback(run, "cryptsetup", "close", "secret")
        return Path("/dev/mapper/secret")

    def scratch(self):
        """A folder on the enabled volume: whatever lies on top of it must still not go direct."""
        return Path(tempfile.mkdtemp(dir="/mnt/nvme"))

    def loop(self):
        need("loop")
        image = self.scratch() / "image"
        image.touch()
        os.truncate(image, 128 << 20)
        device = run("losetup", "--find", "--show", "--direct-io=on", image).strip()
        self.callback(run, "losetup", "--detach", device)
        return Path(device)

    def overlay(self):
        layers = [f"{name}dir={self.scratch()}" for name in ("lower", "upper", "work")]
        return self.mount("overlay", "-toverlay", "-o", ",".join(layers))

    def fuse(self):
        need("fuse")
        folder = self.folder()
        run("bindfs", self.scratch(), folder)
        self.callback(run, "umount", folder)
        return folder

    def nvme_of(self, device, transport):
        need(f"nvmet-{transport}", f"nvme-{transport}")
        fabric = Fabric(transport)
        node = fabric.connect(device, takes_peer_memory=False)
        self.callback(fabric.disconnect)
        return node


def one(stacks):
    return stacks.disks("a")[0]


# Each builder gives a folder.
DIRECT = {
    "ext4": lambda s: s.ext4(one(s)),
    "ext4-partition": lambda s: s.ext4(s.partition(one(s))),
    "xfs": lambda s: s.xfs(one(s)),
    "ext4-4096": lambda s: s.ext4(*s.disks("big")),
    "multipath": lambda s: s.ext4(*s.disks("multi")),
    "raid0": lambda s: s.xfs(s.md(0, s.disks("a", "b"))),
}

# These go direct only with the flag; until then the last item is the reason.
OPT_IN = {
    "raid1": (lambda s: s.ext4(s.md(1, s.disks("a", "b"))), "--mirror-writes", "mirror_writes_off"),
    "raid10": (
        lambda s: s.ext4(s.md(10, s.disks("a", "b", "c", "d"))),
        "--mirror-writes",
        "mirror_writes_off",
    ),
    "lvm-linear": (lambda s: s.ext4(s.lvm(s.disks("a", "b"))), "--lvm", "lvm_off"),
    "lvm-striped": (lambda s: s.ext4(s.lvm(s.disks("a", "b"), "-i2", "-I64")), "--lvm", "lvm_off"),
}

# These never go direct, for this reason.
FALLBACK = {
    "btrfs": (lambda s: s.btrfs(one(s)), "btrfs"),
    "data-journal": (lambda s: s.ext4(one(s), "-odata=journal"), "data_journal"),
    "dm-crypt": (lambda s: s.ext4(s.crypt(one(s))), "mapper_target"),
    "raid5": (lambda s: s.ext4(s.md(5, s.disks("a", "b", "c"))), "parity_raid"),
    "loop": (lambda s: s.ext4(s.loop()), "loop"),
    "virtio": (lambda s: s.ext4(*s.disks("virtio")), "virtio"),
    "overlayfs": (lambda s: s.overlay(), "overlayfs"),
    "fuse": (lambda s: s.fuse(), "fuse"),
    "tmpfs": (lambda s: s.mount("tmpfs", "-ttmpfs"), "in_memory"),
    "nvme-tcp": (lambda s: s.ext4(s.nvme_of(one(s), "tcp")), "fabric_no_p2p"),
    "nvme-soft-roce": (lambda s: s.ext4(s.nvme_of(one(s), "rdma")), "fabric_no_p2p"),
}
