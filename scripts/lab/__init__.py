"""The lab: a stock Debian kernel in QEMU, with emulated GPUs and NVMe drives. See docs/lab.md."""
