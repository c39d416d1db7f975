"""Reads one device's register while another CPU switches a GPU's BARs off and on, as vfio does."""

import mmap
import os
import random
import signal

TURNS = 1500
PCI_COMMAND, MEMORY_DECODING = 4, b"\x02"

gpu = f"/sys/bus/pci/devices/{os.environ['LAB_GPUS'].split()[0]}"
if (switcher := os.fork()) == 0:
    config = os.open(f"{gpu}/config", os.O_WRONLY)
    while True:
        os.pwrite(config, b"\0", PCI_COMMAND)
        os.pwrite(config, MEMORY_DECODING, PCI_COMMAND)

# The GPU's port lies above its BARs, as the interrupt controller does. This is its MSI-X table.
port = os.open(f"{os.path.realpath(gpu)}/../resource0", os.O_RDWR)
table = memoryview(mmap.mmap(port, mmap.PAGESIZE)).cast("I")
seen = set()
for _ in range(TURNS):
    sum(range(random.randrange(8000)))
    seen.add(table[0])
os.kill(switcher, signal.SIGKILL)
print(len(seen), "value(s):", *map(hex, seen))
