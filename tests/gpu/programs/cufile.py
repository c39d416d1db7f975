"""libcufile through ctypes. At exit it prints the bytes moved, to compare with the counters."""

import atexit
import ctypes
import os
import struct
from ctypes import byref, c_int64

from driver import call, current_context, new_stream, widened

_library = ctypes.CDLL("libcufile.so.0")
_library.cuFileRead.restype = _library.cuFileWrite.restype = ctypes.c_ssize_t
_moved = {"read": 0, "write": 0}
atexit.register(lambda: print("moved: read {read} write {write}".format(**_moved)))
_COMPLETE = 0x10


def checked(name, *arguments):
    status = getattr(_library, name)(*widened(arguments))
    assert status == 0, f"{name} gave {status}"


class Queued:
    """A stream operation. The library reads its fields, and writes `count`, when it runs."""

    def __init__(self, direction, size, file_offset, buffer_offset):
        self.direction, self.count = direction, c_int64(-12345)
        self.size, self.file_offset, self.buffer_offset = widened(
            [size, file_offset, buffer_offset]
        )

    def finished(self):
        assert self.count.value == self.size.value, f"{self.direction} gave {self.count.value}"
        _moved[self.direction] += self.count.value


class File:
    def __init__(self, path, flags=0):
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600)
        handle = ctypes.c_int64()
        checked("cuFileHandleRegister", byref(handle), struct.pack("i4xi4xP", 1, self.fd, 0))
        self.handle = handle.value
        self._stream = new_stream()
        # This loads the library's kernel, which like any first launch would wait for running ones.
        checked("cuFileStreamRegister", self._stream, 0)
        self._batch = c_int64()
        checked("cuFileBatchIOSetUp", byref(self._batch), 8)

    def blocking(self, direction, buffer, size, file_offset, buffer_offset):
        function = _library.cuFileRead if direction == "read" else _library.cuFileWrite
        context = current_context()
        count = function(*widened([self.handle, buffer.address, size, file_offset, buffer_offset]))
        assert count == size, f"a {direction} of {size} bytes gave {count}"
        assert current_context() == context
        _moved[direction] += count

    def batch(self, direction, buffer, size, file_offset, buffer_offset):
        """The same as two entries: the first 4 KiB, and the rest."""
        parts = [(0, min(size, 4096)), (4096, size - 4096)][: 1 + (size > 4096)]
        entries = b"".join(
            struct.pack(
                "i4xQqqQqi4xQ",
                *(1, buffer.address, file_offset + start, buffer_offset + start, length),
                *(self.handle, direction == "write", length),
            )
            for start, length in parts
        )
        checked("cuFileBatchIOSubmit", self._batch, len(parts), entries, 0)
        count, events = ctypes.c_uint(len(parts)), ctypes.create_string_buffer(24 * len(parts))
        checked("cuFileBatchIOGetStatus", self._batch, len(parts), byref(count), events, None)
        found = sorted(struct.iter_unpack("Qi4xq", events.raw))
        assert found == sorted((length, _COMPLETE, length) for _, length in parts), found
        _moved[direction] += size

    def enqueue(self, stream, direction, buffer, size, file_offset=0, buffer_offset=0):
        queued = Queued(direction, size, file_offset, buffer_offset)
        fields = map(byref, [queued.size, queued.file_offset, queued.buffer_offset, queued.count])
        checked(f"cuFile{direction.title()}Async", self.handle, buffer.address, *fields, stream)
        return queued

    def stream(self, *request):
        queued = self.enqueue(self._stream, *request)
        call("cuStreamSynchronize", self._stream)
        queued.finished()

    def close(self):
        checked("cuFileStreamDeregister", self._stream)
        _library.cuFileBatchIODestroy(self._batch)
        _library.cuFileHandleDeregister(c_int64(self.handle))
        os.close(self.fd)
