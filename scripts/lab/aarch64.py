"""What the aarch64 guest is made of: cross compilers, an arm64 root, and a kernel."""

import lzma
import os
import shutil
import subprocess
from pathlib import Path

from . import kernel, root
from .archive import Archive
from .cache import CHECKOUT, HERE, Command, LabError, Stage, as_root, cached, digest

CROSS_PACKAGES = """
cargo rustc rust-clippy libstd-rust-dev:arm64 gcc libc6-dev gcc-aarch64-linux-gnu
libc6-dev-arm64-cross make flex bison bc python3 qemu-system-arm
""".split()
GUEST_PACKAGES = """
base-files bash dash coreutils findutils grep sed mount util-linux libc-bin make gcc g++ libc6-dev
python3 python3-pytest
""".split()
# The stock kernel needs these modules for the guest's disks and the tests' mounts.
MODULES = """
virtio_mmio virtio_blk crc32c_generic crc16 mbcache jbd2 ext4 overlay
""".split()


def cross_root() -> Path:
    """Returns an x86-64 Debian root that holds QEMU and the compilers for aarch64."""

    def build(stage: Stage) -> None:
        root.bootstrap(stage, CROSS_PACKAGES, "amd64,arm64")

    name = f"aarch64-cross-{digest(root.SUITE, root.BACKPORTED, *CROSS_PACKAGES)}"
    return cached(name, "the compilers for aarch64", build) / "tree"


def cross(command: Command, cwd: Path) -> Command:
    return root.inside(command, cwd, top=cross_root())


def root_image() -> Path:
    """Returns the image of the guest's arm64 root.

    Its packages are only unpacked, since the host cannot run their installation scripts.
    """

    def build(stage: Stage) -> None:
        root.bootstrap(stage, GUEST_PACKAGES, "arm64", variant="extract")
        tree = stage.path / "tree"
        stage.run(as_root(["ln", "-s", "gcc", tree / "usr/bin/cc"]))
        # Python's bytecode is compiled here, since compiling it would slow each emulated boot.
        libraries = [*tree.glob("usr/lib/python3*")]
        python = root.program("usr/bin/python3", cross_root())
        stage.run(as_root([*python, "-I", "-m", "compileall", "-q", "-s", tree, "-p/", *libraries]))
        root.pack(stage, tree)
        stage.run(as_root(["rm", "-rf", "--one-file-system", tree]))

    name = f"aarch64-root-{digest(root.SUITE, *GUEST_PACKAGES)}"
    return cached(name, "the aarch64 guest's root disk", build) / "root.img"


def stock_kernel() -> Path:
    """Returns a folder with Debian's kernel for 16 KiB pages, as `vmlinuz`, and its `initramfs`."""
    init = HERE / "aarch64-initramfs"

    def build(stage: Stage) -> None:
        archive = Archive(stage, root.SUITE, "arm64")
        debs, files, initramfs = (stage.path / name for name in ("debs", "files", "tree"))
        archive.download([archive.dependency("linux-image-arm64-16k"), "busybox-static"], debs)
        for package in debs.iterdir():
            stage.run(["dpkg-deb", "-x", package, files])
        next(files.glob("boot/vmlinuz-*")).rename(stage.path / "vmlinuz")
        for folder in ("bin", "modules"):
            (initramfs / folder).mkdir(parents=True)
        shutil.copy(init, initramfs / "init")
        shutil.copy(files / "usr/bin/busybox", initramfs / "bin")
        for index, name in enumerate(MODULES):
            # A module that is built into the kernel has no file, so this loop skips it.
            for module in files.glob(f"usr/lib/modules/**/{name}.ko.xz"):
                (initramfs / f"modules/{index}.ko").write_bytes(
                    lzma.decompress(module.read_bytes())
                )
        stage.run(root.inside(["sh", "-c", "find . | cpio -o -H newc >../initramfs"], initramfs))
        for folder in ("apt", "debs", "files", "tree"):
            shutil.rmtree(stage.path / folder)

    name = f"aarch64-stock-{digest(root.SUITE, init.read_text(), *MODULES)}"
    return cached(name, "the aarch64 kernel with 16 KiB pages", build)


def kernel_image() -> Path:
    """Builds a small kernel with 64 KiB pages, since Debian ships none, and returns its image."""
    source, config = kernel.source("newest"), HERE / "aarch64.config"

    def build(stage: Stage) -> None:
        make = ["make", "-C", str(source), f"O={stage.path}", f"-j{os.cpu_count()}"]
        make += ["ARCH=arm64", "CROSS_COMPILE=aarch64-linux-gnu-"]
        stage.run(cross([*make, f"KCONFIG_ALLCONFIG={config}", "allnoconfig"], stage.path))
        result = set((stage.path / ".config").read_text().splitlines())
        wanted = [line for line in config.read_text().splitlines() if line.startswith("CONFIG_")]
        if missing := [line for line in wanted if line not in result]:
            raise LabError(f"{source.name} does not take these of {config}: {' '.join(missing)}")
        stage.run(cross([*make, "Image"], stage.path))

    name = f"aarch64-{source.name}-{digest(source.parent.name, config.read_text())}"
    what = "the aarch64 kernel with 64 KiB pages (about a quarter of an hour on two cores)"
    return cached(name, what, build) / "arch/arm64/boot/Image"


def wheels(requirements: Path) -> Path:
    """Returns a folder in which the requirements are installed for the guest's Python."""

    def build(stage: Stage) -> None:
        venv: Command = [CHECKOUT / "scripts/venv", "tools", CHECKOUT / "scripts/requirements.txt"]
        pip = Path(subprocess.check_output(venv, text=True).strip(), "bin/pip")
        version = (cross_root() / "usr/bin/python3").readlink().name.removeprefix("python")
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--python-version", version]
        options += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
        stage.run([pip, "install", *options, "--target", "packages", "-r", requirements])

    name = f"aarch64-wheels-{digest(root.SUITE, requirements.read_text())}"
    return cached(name, f"the aarch64 wheels of {requirements.name}", build) / "packages"
