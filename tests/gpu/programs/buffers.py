"""buffers.py KIND..: round trips through each kind of memory by each API, with guard bytes."""

import os
import sys
from pathlib import Path

from cufile import File, checked
from driver import MIB, Buffer, assert_same

SIZE = 40 * MIB
# size, file offset, buffer offset
REQUESTS = [(36 * MIB, 0, 0), (34 * MIB + 199, 4099, 1 * MIB + 7), (199, 12345, 16 * MIB - 100)]
DATA = os.urandom(SIZE)
GUARD = b"\xa5" * SIZE


def round_trip(api, flags, buffer, size, file_offset, buffer_offset):
    what = f"{api} of {size} bytes at {file_offset}, flags {flags:#x}"
    expected = DATA[file_offset : file_offset + size]
    source, copy = File("source", flags), File("copy", flags | os.O_TRUNC)

    getattr(source, api)("read", buffer.upload(GUARD), size, file_offset, buffer_offset)
    guarded = GUARD[:buffer_offset] + expected + GUARD[buffer_offset + size :]
    assert_same(buffer.download(), guarded, f"read by {what}")

    getattr(copy, api)("write", buffer, size, file_offset, buffer_offset)
    assert_same(Path("copy").read_bytes(), bytes(file_offset) + expected, f"write by {what}")
    source.close()
    copy.close()
    os.unlink("copy")


Path("source").write_bytes(DATA)
for kind in sys.argv[1:]:
    print(kind, flush=True)
    memory = Buffer(SIZE, kind)
    for name in ("blocking", "batch", "stream"):
        round_trip(name, 0, memory, *REQUESTS[1])
        checked("cuFileBufRegister", memory.address, SIZE, 0)
        round_trip(name, 0, memory, *REQUESTS[0])
        round_trip(name, os.O_DIRECT, memory, *REQUESTS[2])
        checked("cuFileBufDeregister", memory.address)
