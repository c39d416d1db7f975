"""Seeded nested objects with views and shared storage, and what can be observed of them."""

import collections
import zipfile

import torch
from tensors import bits, random

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool),
    *(torch.complex64, torch.float8_e4m3fn, torch.uint16),
]


def random_object(dice, device):
    bases, made = [], []

    def tensor():
        if not bases or dice.random() < 0.4:
            shape = dice.choice([(), (0, 3), (1,), (7, 5), (3, 4, 6), (300, 1001)])
            place, dtype = dice.choice([device, device, "cpu"]), dice.choice(DTYPES)
            # PyTorch cannot load the empty storages of its newer dtypes.
            dtype = torch.float32 if 0 in shape else dtype
            bases.append(random(*shape, dtype=dtype, device=place, seed=dice.randrange(999)))
            return bases[-1]
        base = dice.choice(bases)
        views = [base.detach, base.conj, lambda: base.expand(2, *base.shape)]
        if base.ndim and len(base):
            views += [lambda: base[1::2], lambda: base[-1], lambda: base.transpose(0, -1)]
        if base.dtype == torch.float32:
            views.append(lambda: torch.nn.Parameter(base, dice.random() < 0.5))
        return dice.choice(views)()

    def value(depth):
        kind = dice.random() * (0.4 if depth == 0 else 1)
        if kind < 0.4 and depth < 4:
            items = [value(depth + 1) for _ in range(dice.randrange(depth == 0, 6))]
            container = dice.choice([list, tuple, dict, collections.OrderedDict])
            made.append(container(enumerate(items) if issubclass(container, dict) else items))
        elif kind < 0.5 and made:
            return dice.choice(made)
        elif kind < 0.6:
            return dice.choice([None, 1.5, "größe", b"\0\xff", torch.int8, torch.Size([2, 3])])
        else:
            made.append(tensor())
        return made[-1]

    return value(0)


def observed(value, seen=None):
    """Plain data with the types, values, layouts and devices, and who shares what with whom."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
        return (
            (type(value), value.dtype, value.device, value.requires_grad, value.is_conj()),
            (value.shape, value.stride(), value.storage_offset()),
            seen.setdefault(id(value), len(seen)),
            seen.setdefault(storage.data_ptr(), len(seen)) if len(memory) else None,
            None if value.is_meta else bits(memory).numpy().tobytes(),
        )
    if isinstance(value, dict):
        return type(value), [(key, observed(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [observed(item, seen) for item in value]
    return value


def records(file):
    """Each record's CRC and bytes, of which `zipfile` checks the CRC.

    The archive's ID is left out, and so is the name of its top folder.
    """
    with zipfile.ZipFile(file) as archive:
        found = {
            info.filename.partition("/")[2]: (info.CRC, archive.read(info))
            for info in archive.infolist()
        }
    del found[".data/serialization_id"]
    return found
