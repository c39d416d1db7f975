"""streams.py SCENARIO ARGUMENT..: stream I/O among real kernels."""

import os
import sys
from pathlib import Path

from cufile import File, checked
from driver import MIB, Buffer, Kernels, added, assert_same, call, new_stream

kernels = Kernels()


def chains(streams, size, rounds):
    """On every stream, over and over: kernel, write, read, kernel. Each needs the one before."""
    file, data = File("chain"), [os.urandom(size) for _ in streams]
    buffers = [(Buffer(size).upload(start), Buffer(size)) for start in data]
    queued = []
    for _ in range(rounds):
        for index, (stream, (state, loaded)) in enumerate(zip(streams, buffers, strict=True)):
            kernels.add(stream, state, state, 1, delay_ms=2)
            queued.append(file.enqueue(stream, "write", state, size, index * size))
            queued.append(file.enqueue(stream, "read", loaded, size, index * size))
            kernels.add(stream, state, loaded, 2)
    for stream in streams:
        call("cuStreamSynchronize", stream)
    for operation in queued:
        operation.finished()
    for index, (state, _) in enumerate(buffers):
        assert_same(state.download(), added(data[index], 3 * rounds), f"stream {index}")
    last_written = added(b"".join(data), 3 * rounds - 2)
    assert_same(Path("chain").read_bytes(), last_written, "the file")
    file.close()


def order():
    registered = new_stream()
    checked("cuFileStreamRegister", registered, 7)
    for size, rounds in [(4096, 16), (MIB + 199, 4), (40 * MIB, 2)]:
        Path("chain").unlink(missing_ok=True)
        chains([0, new_stream(), registered], size, rounds)
    checked("cuFileStreamDeregister", registered)


def many():
    chains([new_stream() for _ in range(32)], 3 * MIB + 199, 3)


def held():
    """Submitting does not wait for the stream, and flags decide when the arguments are read."""
    data = os.urandom(2 * MIB)
    Path("source").write_bytes(data)
    file, buffer = File("source"), Buffer(MIB)
    for flags, expected in [(0, data[MIB:]), (7, data[:MIB])]:
        stream = new_stream()
        checked("cuFileStreamRegister", stream, flags)
        with kernels.spinning(stream):
            queued = file.enqueue(stream, "read", buffer, MIB)
            queued.file_offset.value = MIB
            assert queued.count.value != MIB, "the read ran ahead of the kernel"
        queued.finished()
        assert_same(buffer.download(), expected, f"flags {flags}")


def beside(where, kind):
    """Every API finishes while a kernel runs, from the library's very first I/O on."""
    size = 300 * MIB  # More than may stay pinned, so that unpinning happens on the way.
    data = os.urandom(3 * MIB) * 100
    Path("source").write_bytes(data)
    source, copy = File("source"), File("copy")
    buffers = {api: Buffer(size, kind) for api in ("blocking", "batch", "stream")}
    with kernels.spinning(0 if where == "default-stream" else new_stream()):
        for index, (api, buffer) in enumerate(buffers.items()):
            print(api, flush=True)
            getattr(source, api)("read", buffer, 4096, 0, 0)
            checked("cuFileBufRegister", buffer.address, size, 0)
            getattr(source, api)("read", buffer, size, 0, 0)
            getattr(copy, api)("write", buffer, 8 * MIB, index * 8 * MIB, index * 8 * MIB)
            checked("cuFileBufDeregister", buffer.address)
        source.close()
        copy.close()
    for api, buffer in buffers.items():
        assert_same(buffer.download(), data, api)
    assert_same(Path("copy").read_bytes(), data[: 24 * MIB], "the copy")


{"order": order, "many": many, "held": held, "beside": beside}[sys.argv[1]](*sys.argv[2:])
