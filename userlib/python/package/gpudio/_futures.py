"""Turns finished batches into results of `concurrent.futures.Future`.

The engine's threads never take the GIL. They post a ticket, and one Python thread
redeems the tickets.
"""

import atexit
import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _native

T = TypeVar("T")
_Finish = Callable[[list[int]], Any]


class _Completions:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.numbers = itertools.count()
        self.finished = _native.Tickets()
        self.pending: dict[int, tuple[_native.Batch, _Finish, Future[Any]]] = {}
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        if self.thread is None:
            thread = threading.Thread(target=self._run, name="gpudio-futures", daemon=True)
            thread.start()
            self.thread = thread

    def _run(self) -> None:
        while True:
            self._redeem(self.finished.take())

    def _redeem(self, ticket: int) -> None:
        with self.lock:
            entry = self.pending.get(ticket)
        if entry is None:  # Its submission was interrupted.
            return
        batch, finish, future = entry
        try:
            result = finish(batch.wait())
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        with self.lock:
            del self.pending[ticket]


_completions = _Completions()


def track(
    submit: Callable[[tuple[_native.Tickets, int]], _native.Batch], finish: Callable[[list[int]], T]
) -> tuple[_native.Batch, Future[T]]:
    """Calls `submit` with a ticket. The future gets what `finish` makes of the byte counts."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # I/O in flight cannot be cancelled.
    with _completions.lock:
        _completions.start()
        ticket = next(_completions.numbers)
        batch = submit((_completions.finished, ticket))
        _completions.pending[ticket] = (batch, finish, future)
    return batch, future


@atexit.register
def _drain() -> None:
    """A write whose future nobody waits for must still reach the file."""
    with _completions.lock:
        futures = [future for _, _, future in _completions.pending.values()]
    concurrent.futures.wait(futures)


def _reset() -> None:
    global _completions
    _completions = _Completions()


os.register_at_fork(after_in_child=_reset)
