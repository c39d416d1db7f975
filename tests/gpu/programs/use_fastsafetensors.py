"""Loads a model file with fastsafetensors' GDS copier."""

import torch
from fastsafetensors import fastsafe_open
from safetensors.torch import save_file

tensors = {
    "weight": torch.randn(4096, 4096),
    "odd": torch.randn(1001, 333).to(torch.bfloat16),
    "steps": torch.arange(7),
}
save_file(tensors, "model.safetensors")
with fastsafe_open(["model.safetensors"], device="cuda:0", nogds=False) as file:
    for name, tensor in tensors.items():
        assert torch.equal(file.get_tensor(name).cpu(), tensor), name
print(f"moved: read {sum(tensor.nbytes for tensor in tensors.values())} write 0")
