"""round_trip.py SOURCE COPY [GPU]: copies a file through GPU memory, and prints how, as JSON."""

import json
import os
import sys

import dma_trace
from client import Session, uncache

source_path, copy_path, gpu = sys.argv[1], sys.argv[2], int((sys.argv[3:] or [0])[0])
size = os.path.getsize(source_path)

with Session(gpu) as session:
    source = session.open(source_path, os.O_RDONLY)
    copy = session.open(copy_path, os.O_WRONLY | os.O_CREAT)
    buffer = session.buffer(size)
    uncache(source.fd)

    marks = [dma_trace.position()]
    assert source.read(buffer, size) == size
    marks.append(dma_trace.position())
    assert copy.write(buffer, size) == size
    os.fsync(copy.fd)
    marks.append(dma_trace.position())

    report = {
        "read": source.routes("read"),
        "write": copy.routes("write"),
        "reasons": sorted(source.reasons() | copy.reasons()),
        "bar": dma_trace.bars()[gpu] if "LAB_TRACE" in os.environ else None,
        "marks": marks,
    }
print(json.dumps(report))
