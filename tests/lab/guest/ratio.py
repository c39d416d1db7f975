"""Times direct reads against O_DIRECT preads into host memory, turn about. The ratio counts."""

import mmap
import os
import statistics
import time

from client import KIB, MIB, Session, cold_file

FILE_SIZE = 64 * MIB


def seconds(read, size):
    offsets = range(0, min(FILE_SIZE, 128 * size), size)
    start = time.perf_counter()
    for offset in offsets:
        assert read(size, offset) == size
    return (time.perf_counter() - start) / len(offsets)


with Session() as session:
    path = cold_file("/mnt/nvme/ratio", os.urandom(FILE_SIZE))
    file = session.open(path, os.O_RDONLY | os.O_DIRECT)
    buffer, host = session.buffer(16 * MIB), memoryview(mmap.mmap(-1, 16 * MIB, mmap.MAP_PRIVATE))
    ways = [
        lambda size, offset: os.preadv(file.fd, [host[:size]], offset),
        lambda size, offset: file.read(buffer, size, offset),
    ]
    print("Emulated GPU and drive. Medians of 21 turns.")
    print(f"{'size':>9} {'pread':>10} {'direct':>10} {'ratio':>6}  quartiles")
    for size in 4 * KIB, 64 * KIB, MIB, 16 * MIB:
        turns = [[seconds(way, size) for way in ways] for _ in range(22)][1:]
        posix, direct = (statistics.median(times) * 1e6 for times in zip(*turns, strict=True))
        low, ratio, high = statistics.quantiles(ours / theirs for theirs, ours in turns)
        print(
            f"{size // KIB:5} KiB {posix:7.0f} us {direct:7.0f} us",
            f"{ratio:6.2f}  {low:.2f} to {high:.2f}",
        )
    assert set(file.routes("read")) == {"direct"}
