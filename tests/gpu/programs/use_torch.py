"""Saves and loads tensors with torch.cuda.gds."""

import os
from pathlib import Path

import torch
from torch.cuda import gds

tensors = [
    torch.randn(4096, 4096, device="cuda"),
    torch.randn(1000, 333, device="cuda", dtype=torch.bfloat16),
    torch.arange(7, device="cuda"),
]
offsets = [sum(tensor.nbytes for tensor in tensors[:index]) for index in range(len(tensors))]
loaded = [torch.zeros_like(tensor) for tensor in tensors]
torch.cuda.synchronize()

try:
    file = gds.GdsFile("tensors", os.O_CREAT | os.O_RDWR)
except RuntimeError as error:
    print(f"refused: {error}", flush=True)
    os._exit(3)  # A library that refuses may also hang at exit.

gds.gds_register_buffer(loaded[0].untyped_storage())
for tensor, target, offset in zip(tensors, loaded, offsets, strict=True):
    file.save_storage(tensor.untyped_storage(), offset)
    file.load_storage(target.untyped_storage(), offset)
    assert torch.equal(tensor, target)
gds.gds_deregister_buffer(loaded[0].untyped_storage())
del file

expected = b"".join(tensor.view(torch.uint8).cpu().numpy().tobytes() for tensor in tensors)
assert Path("tensors").read_bytes() == expected
print(f"torch {torch.__version__} moved: read {len(expected)} write {len(expected)}")
