"""QEMU's log of the NVMe drives' DMA, which no code in the guest can fake."""

import os
import re
from pathlib import Path


def bars():
    """In the guest: the first and last address of each GPU's memory."""
    resources = [
        Path("/sys/bus/pci/devices", gpu, "resource") for gpu in os.environ["LAB_GPUS"].split()
    ]
    return [
        [int(word, 16) for word in path.read_text().splitlines()[2].split()[:2]]
        for path in resources
    ]


def position():
    """In the guest: how long the log is now."""
    return os.path.getsize(os.environ["LAB_TRACE"]) if "LAB_TRACE" in os.environ else 0


def section(path, start, end=None):
    with open(path, "rb") as log:
        log.seek(start)
        return log.read(-1 if end is None else end - start)


def aimed_at(bar, text):
    """The bytes that the drives read from or wrote to the BAR. Needs `iommu=pt`."""
    first, last = bar
    transfers = re.findall(rb"pci_nvme_map_addr addr (0x\w+) len (\d+)", text)
    return sum(int(length) for address, length in transfers if first <= int(address, 16) <= last)


class Meter:
    """In the guest: counts peer DMA from now on."""

    def __init__(self):
        self._start = position()

    def bytes(self, gpu=0):
        return aimed_at(bars()[gpu], section(os.environ["LAB_TRACE"], self._start))
