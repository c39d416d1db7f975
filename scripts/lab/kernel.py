"""The guest's kernels: Debian's stock ones, and a small debug kernel from the newest source."""

import json
import os
import shutil
import struct
from dataclasses import asdict, dataclass
from pathlib import Path

from . import root
from .archive import PARTS, Archive, Offer
from .cache import CHECKOUT, HERE, Command, LabError, Stage, cached, digest

DEFAULT = os.environ.get("LAB_KERNEL") or "newest"
HELP = "newest (the default), previous, a series such as 7.2, or debug; also $LAB_KERNEL"

# Folders of modules that a guest may want.
MODULES = """
arch/x86/crypto arch/x86/lib block crypto lib drivers/block drivers/dax drivers/md drivers/nvme
drivers/vfio drivers/iommu drivers/virtio drivers/infiniband/core drivers/infiniband/sw
drivers/net/dummy.ko.xz drivers/net/veth.ko.xz drivers/scsi/scsi_common.ko.xz fs/9p fs/btrfs
fs/configfs fs/ext4 fs/fat fs/fuse fs/jbd2 fs/lockd fs/mbcache.ko.xz fs/netfs fs/nfs fs/nfs_common
fs/nfsd fs/nls fs/overlayfs fs/quota fs/xfs net/9p net/dns_resolver net/sunrpc net/tls
net/ipv4/udp_tunnel.ko.xz net/ipv6/ip6_udp_tunnel.ko.xz security virt
""".split()


@dataclass(frozen=True)
class Kernel:
    release: str
    image: Path
    modules: Path
    """The folder that is /lib/modules in the guest."""


def bootable(name: str) -> Kernel:
    if name == "debug":
        build = _debug_build()
        release = (build / "include/config/kernel.release").read_text().strip()
        return Kernel(release, build / "arch/x86/boot/bzImage", build / "lib/modules")
    offer = _offer(name)
    modules = _unpacked(offer) / "usr/lib/modules"
    return Kernel(offer.release, modules.parents[2] / "vmlinux", modules)


def build_tree(name: str) -> Path:
    """A KDIR with the Rust metadata that Debian's headers lack."""
    if name == "debug":
        return _debug_build()
    offer = _offer(name)

    def build(stage: Stage) -> None:
        headers = _unpacked(offer) / f"usr/src/linux-headers-{offer.release}"
        prepare = CHECKOUT / "scripts/prepare-kernel"
        command: Command = [prepare, _source(offer), headers, offer.release, stage.path]
        stage.run(root.inside(command, stage.path))

    return cached(f"build-{offer.release}-{_toolchain()}", f"{offer.release}'s build tree", build)


def make_variables(name: str) -> list[str]:
    """What every make in the kernel's build tree needs: Rust with KASAN takes clang."""
    return ["CC=clang-19"] if name == "debug" else []


def packages(name: str) -> Path:
    """The folder of the kernel's Debian packages."""
    return _downloaded(_offer(name))


def _toolchain() -> str:
    """Changes when rustc does: it reads no other version's metadata."""
    return digest(*sorted(path.name for path in (root.tree() / root.LIBRARIES).glob("librustc_*")))


def _offer(name: str) -> Offer:
    def build(stage: Stage) -> None:
        offers = [asdict(offer) for offer in Archive(stage).offers()]
        if not offers:
            raise LabError(f"{root.SUITE}-backports has no kernel with source, headers and image")
        (stage.path / "offers.json").write_text(json.dumps(offers))

    listing = cached("offers", "the list of kernels on offer", build) / "offers.json"
    offers = [Offer(**fields) for fields in json.loads(listing.read_text())]
    named = {offer.series: offer for offer in offers}
    named.update(zip(["newest", "previous"], offers, strict=False))
    if name not in named:
        raise LabError(f"no kernel {name!r}; choose from {', '.join(named)}, debug")
    return named[name]


def _downloaded(offer: Offer) -> Path:
    def build(stage: Stage) -> None:
        try:
            Archive(stage).download(offer.packages, stage.path)
        except LabError as error:
            advice = f"If Debian has dropped {offer.version}, remove {stage.path.parent}/offers."
            raise LabError(f"{error}\n{advice}") from None

    return cached(f"packages-{offer.release}", f"{offer.release}'s packages", build)


def _package(offer: Offer, part: str) -> Path:
    return next(_downloaded(offer).glob(f"linux-{part}-*.deb"))


def _payload(bzimage: Path) -> bytes:
    """The compressed kernel, which the x86 boot header locates, less the size that follows it."""
    data = bzimage.read_bytes()
    offset, length = struct.unpack_from("<II", data, 0x248)
    return data[(data[0x1F1] + 1) * 512 + offset :][: length - 4]


def _unpacked(offer: Offer) -> Path:
    """The stock kernel and modules, uncompressed and without BTF, to boot seconds sooner."""

    def build(stage: Stage) -> None:
        for part in PARTS:
            stage.run(["dpkg-deb", "-x", _package(offer, part), stage.path])
        modules = stage.path / "usr/lib/modules" / offer.release
        (stage.path / "vmlinux.zst").write_bytes(_payload(next(stage.path.glob("**/vmlinuz*"))))
        stage.run(root.inside(["unzstd", "--rm", "vmlinux.zst"], stage.path))
        everything = (modules / "kernel").rename(stage.path / "everything")
        for wanted in MODULES:
            if (everything / wanted).exists():
                (modules / "kernel" / wanted).parent.mkdir(parents=True, exist_ok=True)
                (everything / wanted).rename(modules / "kernel" / wanted)
        shutil.rmtree(everything)
        stage.run(root.inside(["unxz", *modules.glob("kernel/**/*.ko.xz")], stage.path))
        strip = ["strip", "--strip-debug", "--remove-section=.BTF"]
        stage.run(root.inside([*strip, *modules.glob("kernel/**/*.ko")], stage.path))
        stage.run(root.inside(["depmod", "-b", stage.path / "usr", offer.release], stage.path))

    name = f"boot-{offer.release}-{digest(*MODULES)}"
    return cached(name, f"the kernel {offer.release}", build)


def _source(offer: Offer) -> Path:
    def build(stage: Stage) -> None:
        stage.run(["dpkg-deb", "-x", _package(offer, "source"), stage.path])
        tarball = stage.path / f"usr/src/linux-source-{offer.series}.tar.xz"
        stage.run(root.inside(["tar", "-xf", tarball], stage.path))
        shutil.rmtree(stage.path / "usr")

    folder = cached(f"source-{offer.release}", f"{offer.release}'s source", build)
    return folder / f"linux-source-{offer.series}"


def _debug_build() -> Path:
    offer = _offer("newest")
    config = HERE / "debug.config"

    def build(stage: Stage) -> None:
        make = ["make", "-C", str(_source(offer)), f"O={stage.path}", f"-j{os.cpu_count()}"]
        make += make_variables("debug")
        stage.run(root.inside([*make, f"KCONFIG_ALLCONFIG={config}", "allnoconfig"], stage.path))
        result = set((stage.path / ".config").read_text().splitlines())
        wanted = [line for line in config.read_text().splitlines() if line.startswith("CONFIG_")]
        if missing := [line for line in wanted if line not in result]:
            raise LabError(f"{offer.release} does not take these of {config}: {' '.join(missing)}")
        stage.run(root.inside([*make, "bzImage", "modules"], stage.path))
        install = [*make, f"INSTALL_MOD_PATH={stage.path}", "modules_install"]
        stage.run(root.inside(install, stage.path))

    name = f"debug-{offer.release}-{digest(config.read_text(), _toolchain())}"
    return cached(name, "the debug kernel (about half an hour on two cores)", build)
