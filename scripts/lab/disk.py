"""The guest's drives, as `--disk` describes them."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path

HELP = """a drive, at /dev/lab/NAME in the guest; the name `nvme` changes the one behind /mnt/nvme.
Keys: size=512M, sector=512|4096, paths=N (NVMe multipath), iops=N and bps=SIZE (throttles),
fail-read=OFFSET and fail-write=OFFSET (I/O that touches this byte fails; may be repeated),
image=FILE (kept between runs; made if missing), virtio (not NVMe), far (on a root port of its own,
which the GPU cannot reach under --topology switch)"""


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMGT]?)", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64M or 2G")
    return int(match[1]) << 10 * " KMGT".index(match[2] or " ")


@dataclass
class Disk:
    """One emulated drive. `HELP` describes its settings."""

    name: str
    size: int = 512 << 20
    sector: int = 512
    paths: int = 1
    iops: int = 0
    bps: int = 0
    faults: list[tuple[str, int]] = field(default_factory=list)
    image: Path | None = None
    virtio: bool = False
    far: bool = False

    @staticmethod
    def parse(text: str) -> "Disk":
        name, *settings = text.split(",")
        if not re.fullmatch(r"[a-z][a-z0-9]{0,15}", name):
            raise argparse.ArgumentTypeError(f"{name!r} is not a short lower-case name")
        disk = Disk(name, 4 << 30) if name == "nvme" else Disk(name)
        for setting in settings:
            key, _, value = setting.partition("=")
            if key in ("size", "sector", "paths", "iops", "bps"):
                setattr(disk, key, size(value))
            elif key in ("fail-read", "fail-write"):
                disk.faults.append((key.removeprefix("fail-"), size(value)))
            elif key == "image" and value:
                disk.image = Path(value).resolve()
            elif setting in ("virtio", "far"):
                setattr(disk, key, True)
            else:
                raise argparse.ArgumentTypeError(f"a disk has no setting {setting!r}; see --help")
        return disk

    def backend(self, image: Path) -> str:
        """Returns the value of QEMU's -drive option for this drive."""
        options = ["if=none", f"id={self.name}-drive", "format=raw", "werror=report"]
        # Only the guest loses power, so the host need not flush.
        options.append("cache=unsafe")
        options += [f"throttling.iops-total={self.iops}", f"throttling.bps-total={self.bps}"]
        if not self.faults:
            return ",".join([*options, f"file.filename={escape(image)}"])
        options += ["file.driver=blkdebug", f"file.image.filename={escape(image)}"]
        for index, (direction, offset) in enumerate(self.faults):
            rule = {"event": "none", "iotype": direction, "sector": offset // 512}
            options += [f"file.inject-error.{index}.{key}={value}" for key, value in rule.items()]
        return ",".join(options)


def escape(path: Path) -> str:
    """Returns a path as the value of a QEMU option, in which a comma must be doubled."""
    return str(path).replace(",", ",,")
