"""Takes drives and GPUs off the guest's PCI bus, and brings them back."""

import os
import time
from pathlib import Path

GPU = Path("/sys/bus/pci/devices", os.environ["LAB_GPUS"].split()[0])
LINKS = Path("/dev/lab")


def until(condition, what):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def pull(disk):
    """Removes the controller of a drive, or that of one of its paths."""
    owner = Path("/sys/block", disk.name, "device")
    controllers = [owner, *owner.glob("nvme*")]
    remove = next(one / "device/remove" for one in controllers if (one / "transport").exists())
    remove.write_text("1")


def node_of(name):
    for serial in Path("/sys/block").glob("nvme*/device/serial"):
        node = Path("/dev", serial.parts[3])
        if node.exists() and serial.read_text().strip() == name:
            return node
    return None


def rescan():
    """Brings back all that was removed. A drive that is still held comes back under a new name."""
    Path("/sys/bus/pci/rescan").write_text("1")
    for link in list(LINKS.iterdir()):
        if link.readlink().name.startswith("nvme"):
            node = until(lambda name=link.name: node_of(name), f"the drive {link.name}")
            link.unlink()
            link.symlink_to(node)
