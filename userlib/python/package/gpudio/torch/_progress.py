"""A progress bar for a long load or save."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from .._file import stats
from .._interruptions import try_start

# The bar is drawn after each of these pauses, so a short call shows none.
_SECONDS = 0.25
_BAR_WIDTH = 20
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress_bar(
    wanted: bool, direction: Literal["read", "write"], path: Path, total: int
) -> Iterator[None]:
    """Shows how many of `total` bytes the block has moved, if standard error is a terminal.

    It goes by the process's counters, which grow as each tensor is done, and with other threads'
    I/O too.
    """
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield
        return
    label = f"{'Loading' if direction == 'read' else 'Saving'} {ascii(path.name)[1:-1]}"
    before, start, ended = _moved(direction), time.monotonic(), threading.Event()

    def draw() -> None:
        # A terminal that has gone must not disturb the I/O.
        with contextlib.suppress(OSError, ValueError):
            end = ""
            while not ended.wait(_SECONDS):
                done = min(_moved(direction) - before, total)
                line = _line(label, done, total, time.monotonic() - start)
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                print(_CLEAR_LINE, line[1 - columns :], sep="", end="", file=sys.stderr, flush=True)
                end = _CLEAR_LINE
            print(end=end, file=sys.stderr, flush=True)

    thread = threading.Thread(None, draw, "gpudio-progress")
    try:
        try_start(thread)
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()


def _moved(direction: str) -> int:
    return sum(route["bytes"] for route in stats()[direction]["routes"].values())


def _line(label: str, done: int, total: int, seconds: float) -> str:
    bar = "#" * round(_BAR_WIDTH * done / max(total, 1))
    sizes = f"{done / 1e9:.2f} of {total / 1e9:.2f} GB, {done / 1e9 / seconds:.2f} GB/s"
    return f"{label} [{bar:{_BAR_WIDTH}}] {sizes}"
