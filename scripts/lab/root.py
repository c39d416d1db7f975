"""The Debian root that holds the kernel's compilers, QEMU, and the guest's programs."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .cache import CACHE, CHECKOUT, HERE, Command, Stage, as_root, cached, digest

SUITE = "trixie"
PACKAGES = [
    name
    for line in (HERE / "packages.txt").read_text().splitlines()
    for name in line.partition("#")[0].split()
]
# The suite's own QEMU hangs guests now and then; see docs/lab.md.
BACKPORTED = "qemu-* seabios ipxe-qemu"
KEY = digest(SUITE, BACKPORTED, *sorted(PACKAGES))
LIBRARIES = "usr/lib/x86_64-linux-gnu"


def tree() -> Path:
    """Returns the folder that holds the root. The first call installs Debian in it."""

    def build(stage: Stage) -> None:
        bootstrap(stage, PACKAGES, "amd64")

    return cached(f"root-{KEY}", f"a Debian {SUITE} root", build) / "tree"


def image() -> Path:
    """Returns the root as an ext4 image, from which programs start much faster than over 9p."""

    def build(stage: Stage) -> None:
        pack(stage, tree())

    return cached(f"image-{KEY}", "the guest's root disk", build) / "root.img"


def pack(stage: Stage, folder: Path) -> None:
    """Makes the stage's root.img from a folder."""
    disk = stage.path / "root.img"
    disk.touch()
    options = ["-q", "-t", "ext4", "-O", "^has_journal", "-d", str(folder)]
    stage.run(as_root([*program("usr/sbin/mke2fs"), *options, disk, "3G"]))


def program(path: str, top: Path | None = None) -> list[str]:
    """Returns the command line that runs one of the root's programs on the host, unprivileged.

    It uses the root's own loader and libraries in place of a chroot. `top` names another root.
    """
    top = top or tree()
    libraries = top / LIBRARIES
    loader = libraries / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(libraries), str(top / path)]


def inside(
    command: Command, cwd: Path, shares: Sequence[Path] = (), top: Path | None = None
) -> Command:
    """Returns the command line that runs `command` in a chroot of the root, as the calling user.

    The checkout, the cache, `cwd` and `shares` are at their own paths. `top` names another root.
    """
    folders = sorted({CHECKOUT, CACHE, cwd, *shares})
    user = f"{os.getuid()}:{os.getgid()}"
    return as_root(
        ["unshare", "--mount", HERE / "enter", top or tree(), user, cwd, *folders, "--", *command]
    )


def _host_apt_options() -> list[str]:
    """The host's proxy and date settings, which mmdebstrap would not read."""
    wanted = ["Acquire::http::Proxy", "Acquire::https::Proxy"]
    wanted += ["Acquire::Check-Valid-Until", "Acquire::Check-Date"]
    settings = subprocess.check_output(["apt-config", "dump"], text=True).splitlines()
    return [f"--aptopt={line}" for line in settings if line.split(" ")[0] in wanted]


def _backports_hook() -> str:
    """A script that makes apt, in the root at $1, take the backported packages from its mirror."""
    suite = f"{SUITE}-backports"
    pin = f"Package: {BACKPORTED}\\nPin: release n={suite}\\nPin-Priority: 990\\n"
    return (
        f"cd \"$1/etc/apt\" && printf '{pin}' >preferences.d/backports && "
        f"sed -n 's/ {SUITE} main/ {suite} main/p' sources.list >sources.list.d/backports.list"
    )


def bootstrap(stage: Stage, packages: list[str], architectures: str, variant: str = "apt") -> None:
    """Installs Debian in the stage's folder `tree`."""
    stage.run([CHECKOUT / "scripts/deps", "mmdebstrap", "debian-archive-keyring"])
    options = [
        f"--variant={variant}",
        f"--architectures={architectures}",
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        f"--include={','.join(packages)}",
        f"--setup-hook={_backports_hook()}",
        *_host_apt_options(),
    ]
    stage.run(as_root(["mmdebstrap", *options, SUITE, stage.path / "tree"]))
