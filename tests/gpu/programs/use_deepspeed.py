"""Compiles DeepSpeed's GDS operator, and swaps a tensor out and in with it."""

from pathlib import Path

import torch
import torch.utils.cpp_extension
from deepspeed.ops.op_builder import GDSBuilder

handle = GDSBuilder().load(verbose=True).gds_handle(1 << 20, 32, False, True, 4)
source = torch.randn(16 << 20, device="cuda")
target = torch.zeros_like(source)
torch.cuda.synchronize()

for tensor in (source, target):
    handle.pin_device_tensor(tensor)
handle.sync_pwrite(source, "tensor")
handle.async_pread(target, "tensor")
assert handle.wait() == 1
for tensor in (source, target):
    handle.unpin_device_tensor(tensor)

assert torch.equal(source, target)
assert Path("tensor").read_bytes() == source.cpu().numpy().tobytes()
print(f"moved: read {source.nbytes} write {source.nbytes}")
