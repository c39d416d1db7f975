"""SOURCE EXPECTED FOLDER: copies through GPU memory with cufile-python, as LMCache uses it."""

import sys
from ctypes import c_void_p
from pathlib import Path

from cufile import CuFile, CuFileDriver
from cufile.bindings import cuFileBufDeregister, cuFileBufRegister
from standin import Cuda

source, expected, folder = map(Path, sys.argv[1:])
data = expected.read_bytes()
size = len(data)
cuda = Cuda()
driver = CuFileDriver()

# LMCache registers one large pool, and addresses its parts by offset.
pool = cuda.alloc(8 << 20)
cuFileBufRegister(c_void_p(pool), 8 << 20, 0)
for name, direct, offset in (("buffered", False, 0), ("o_direct", True, 4 << 20)):
    with CuFile(str(source), "r", use_direct_io=direct) as file:
        assert file.read(c_void_p(pool), size, dev_offset=offset) == size
    assert cuda.download(pool + offset, size) == data
    with CuFile(str(folder / name), "w", use_direct_io=direct) as file:
        assert file.write(c_void_p(pool), size, dev_offset=offset) == size
cuFileBufDeregister(c_void_p(pool))
