"""Seeded tensors, and comparison bit for bit."""

import math

import torch


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    """Random bits, so NaNs and all."""
    generator = torch.Generator().manual_seed(seed + math.prod(shape))
    size = math.prod(shape) * dtype.itemsize
    limit = 2 if dtype == torch.bool else 256
    bits = torch.randint(limit, (size,), dtype=torch.uint8, generator=generator).to(device)
    return bits.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype, device=device)


def bits(tensor):
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def total(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())
