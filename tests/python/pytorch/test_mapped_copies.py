"""Copies out of mapped tensors, as vLLM's models make them, beside PyTorch's own copies."""

import contextlib

import pytest
import safetensors.torch
import torch
from gpudio.torch._mapped_copies import MappedCopies
from support import Moved
from tensors import assert_same

READ = {
    "whole": lambda weight: weight,
    "rows": lambda weight: weight.narrow(0, 10, 20),
    "columns": lambda weight: weight.chunk(2, 1)[1],
    "turned": lambda weight: weight.view(4, 10, 200)[2].t(),
    "bytes": lambda weight: weight[3:].view(torch.uint8),
}
COPIED = {
    "computed": lambda weight: weight * 2,
    "changed": lambda weight: (weight[0].zero_(), weight)[1],
    "changed as bytes": lambda weight: (weight.view(torch.uint8).zero_(), weight)[1],
    "changed through data": lambda weight: (weight.data.zero_(), weight)[1],
    "changed through NumPy": lambda weight: (weight.numpy().fill(0), weight)[1],
    "negated": lambda weight: weight._neg_view(),
}


@pytest.mark.parametrize("case", READ | COPIED)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_copy_gives_what_it_gave(tmp_path, device, case, dtype):
    path, results = tmp_path / "file", []
    stored = {"a": torch.ones(6), "weight": torch.linspace(-9, 9, 8000).view(40, 200)}
    safetensors.torch.save_file(stored, path)
    for mode in (None, MappedCopies()):
        with mode or contextlib.nullcontext(), Moved("read") as read:
            weight = safetensors.torch.load_file(path)["weight"]
            if mode:
                mode.note(weight, mode.find_tensors([path])["weight"])
            view = (READ | COPIED)[case](weight)
            target = torch.zeros(2, *view.shape, dtype=dtype or view.dtype, device=device)
            part = target[1]
            assert part.copy_(view) is part
        results.append({"": target})
    assert_same(*results)
    is_read = case in READ and dtype != torch.float64 and not (case == "bytes" and dtype)
    assert read.on(device) == (view.nbytes if is_read else 0)


def test_a_name_that_two_files_have_is_left_alone(tmp_path):
    for name in "ab":
        safetensors.torch.save_file({name: torch.ones(1), "both": torch.ones(1)}, tmp_path / name)
    places = MappedCopies.find_tensors(sorted(tmp_path.iterdir()))
    assert places["both"] is None and places["b"].path.name == "b"
