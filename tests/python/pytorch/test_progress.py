"""The progress bar, on a pseudo-terminal."""

import os
import select
import sys
import threading

import pytest
import safetensors.torch
import torch
from gpudio import _native
from gpudio.torch import _progress, load_archive, load_file, save_archive, save_file, save_sharded

TENSORS = {"a": torch.ones(5_000_000)}
CALLS = {
    "save_file": lambda path, **options: save_file(TENSORS, path, **options),
    "save_sharded": lambda path, **options: save_sharded(TENSORS, path, **options),
    "save_archive": lambda path, **options: save_archive(TENSORS, path, **options),
    "load_archive": lambda path, **options: (
        torch.save(TENSORS, path),
        load_archive(path, **options),
    ),
    "load_file": lambda path, **options: (
        safetensors.torch.save_file(TENSORS | {"unwanted": torch.ones(5_000_000)}, path),
        load_file(path, keys=iter(TENSORS), **options)["a"],
    ),
}


@pytest.fixture
def terminal():
    """Returns the terminal's two ends."""
    screen, device = os.openpty()
    with open(device, "w") as stream, open(screen, "rb", buffering=0) as shown:
        yield stream, shown


def read_until(shown, text):
    seen = b""
    while text not in seen:
        assert len(seen) < 4000 and select.select([shown], [], [], 60)[0], seen
        seen += shown.read(4096)
    return seen


@pytest.mark.parametrize("call", CALLS)
def test_the_bar_fills_and_is_cleared(tmp_path, terminal, monkeypatch, call):
    (stream, shown), submit, seen = terminal, _native.Batch, []

    def slow_batch(write, requests, keep):
        (batch := submit(write, requests, keep)).wait()
        if not seen:
            seen.append(read_until(shown, b"[####################] 0.02 of 0.02 GB"))
        return batch

    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_native, "Batch", slow_batch)
    CALLS[call](tmp_path / "a\x1bb", progress=True)
    print(end="end", file=stream, flush=True)
    assert (b"Loading" if call[0] == "l" else b"Saving") + rb" a\x1bb [" in seen[0]
    assert read_until(shown, b"end").endswith(b"\r\x1b[Kend")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_there_is_no_bar_unless_it_is_asked_for_on_a_terminal(
    tmp_path, terminal, monkeypatch, is_terminal
):
    if is_terminal:
        monkeypatch.setattr(sys, "stderr", terminal[0])
    with _progress.progress_bar(not is_terminal, "read", tmp_path, 1):
        assert "gpudio-progress" not in [thread.name for thread in threading.enumerate()]


def test_ctrl_c_as_the_bar_starts_leaves_no_thread(tmp_path, terminal, monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted(thread):
        start(thread), started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stderr", terminal[0])
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt), _progress.progress_bar(True, "read", tmp_path, 1):
        pass
    assert not started[0].is_alive()
