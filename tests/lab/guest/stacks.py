"""Builds storage stacks in the guest, with real targets and servers, and takes them down again."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

# From a range kept for documentation, on an interface that leads nowhere.
RDMA_ADDRESS = "192.0.2.1"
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

    def address(self, transport):
        """An address of this guest that the transport reaches; RDMA is soft-RoCE."""
        if transport == "tcp":
            return "127.0.0.1"
        need("dummy", "rdma_rxe", "rdma_cm")
        if not Path("/sys/class/infiniband/rxe0").exists():
            run("ip", "link", "add", "roce", "up", "mtu", "9000", "type", "dummy")
            run("ip", "address", "add", f"{RDMA_ADDRESS}/24", "dev", "roce")
            run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "roce")
        return RDMA_ADDRESS

    def nvme_of(self, device, transport):
        need(f"nvmet-{transport}", f"nvme-{transport}")
        address = self.address(transport)
        if not os.path.ismount("/sys/kernel/config"):
            run("mount", "-tconfigfs", "config", "/sys/kernel/config")
        name = f"nqn.2026-01.invalid.lab:{transport}"
        subsystem = self._configure(
            f"subsystems/{name}", attr_allow_any_host=1, attr_model="fabric"
        )
        self._configure(f"subsystems/{name}/namespaces/1", device_path=device, enable=1)
        port = self._configure(
            "ports/1",
            addr_adrfam="ipv4",
            addr_trtype=transport,
            addr_traddr=address,
            addr_trsvcid=4420,
        )
        (port / "subsystems" / name).symlink_to(subsystem)
        self.callback((port / "subsystems" / name).unlink)
        run("nvme", "connect", "-t", transport, "-a", address, "-s", 4420, "-n", name, "-Q", 16)
        self.callback(run, "nvme", "disconnect", "-n", name)
        for _ in range(600):
            for model in Path("/sys/block").glob("nvme*/device/model"):
                node = Path("/dev", model.parts[3])
                if model.read_text().strip() == "fabric" and node.exists():
                    return node
            time.sleep(0.1)
        pytest.fail("the namespace did not appear")

    def _configure(self, path, **attributes):
        folder = Path("/sys/kernel/config/nvmet", path)
        folder.mkdir()
        self.callback(folder.rmdir)
        for name, value in attributes.items():
            (folder / name).write_text(str(value))
        return folder

    def nfs(self, transport):
        need("nfsd", "nfsv4", *["rpcrdma"] * (transport == "rdma"))
        address = self.address(transport)
        if not os.path.ismount("/proc/fs/nfsd"):
            run("mount", "-tnfsd", "nfsd", "/proc/fs/nfsd")
            run("mount", "-m", "-trpc_pipefs", "pipes", "/run/rpc_pipefs")
            # It tells the server that there are no old clients to wait for.
            run("nfsdcld", "--pipefsdir=/run/rpc_pipefs", "--storagedir=/run/nfsdcld")
        export = f"{address}:{self.scratch()}"
        run("exportfs", "-o", "rw,fsid=0,no_root_squash,insecure,no_subtree_check", export)
        self.callback(run, "exportfs", "-u", export)
        mountd = self.enter_context(subprocess.Popen(["rpc.mountd", "-F", "-N2", "-N3"]))
        self.callback(mountd.kill)
        run("rpc.nfsd", "-N3", "--grace-time=10", *["--rdma=20049"] * (transport == "rdma"), 2)
        self.callback(run, "rpc.nfsd", 0)
        port = 20049 if transport == "rdma" else 2049
        return self.mount(f"{address}:/", "-tnfs", f"-overs=4.2,proto={transport},port={port}")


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
    "nfs-tcp": (lambda s: s.nfs("tcp"), "nfs"),
    "nfs-rdma": (lambda s: s.nfs("rdma"), "nfs"),
}
