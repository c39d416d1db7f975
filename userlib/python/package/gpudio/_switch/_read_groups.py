"""Joins the reads that a library would give to its pool of threads one tensor at a time.

Most of a model's tensors are small, and a job for each would leave the link idle between them.
"""

import threading
from concurrent.futures import Executor, Future
from weakref import WeakKeyDictionary

import torch

from ._reads import MAX_GROUP_BYTES, MAX_GROUP_READS, Read, read_together


class _Group:
    """One job of a pool. It takes more reads until it is full, or until a thread has started it."""

    def __init__(self, call: str) -> None:
        self._call, self._size, self._has_started = call, 0, False
        self._lock = threading.Lock()
        self._waiting: list[tuple[Read, Future[torch.Tensor]]] = []

    def add(self, read: Read, future: Future[torch.Tensor]) -> bool:
        with self._lock:
            is_full = self._size >= MAX_GROUP_BYTES or len(self._waiting) >= MAX_GROUP_READS
            if is_full or self._has_started:
                return False
            self._waiting.append((read, future))
            self._size += read.size
            return True

    def run(self) -> None:
        waiting = [one for one in self._take() if one[1].set_running_or_notify_cancel()]
        try:
            tensors = read_together(self._call, [read for read, _ in waiting])
        except BaseException as failure:
            for _, future in waiting:
                future.set_exception(failure)
        else:
            for (_, future), tensor in zip(waiting, tensors, strict=True):
                future.set_result(tensor)

    def cancel(self) -> None:
        """Cancels the reads that have not started."""
        for _, future in self._take():
            future.cancel()

    def _take(self) -> list[tuple[Read, Future[torch.Tensor]]]:
        # The group must not hold its results: once transformers has stacked a layer's experts into
        # one tensor, it counts on their memory being freed.
        with self._lock:
            waiting, self._waiting, self._has_started = self._waiting, [], True
        return waiting


_latest = WeakKeyDictionary[Executor, _Group]()


def submit(pool: Executor, call: str, read: Read) -> Future[torch.Tensor]:
    """Has a thread of `pool` run a read, and counts that for `call`."""
    future, group = Future[torch.Tensor](), _latest.get(pool)
    if group is None or not group.add(read, future):
        new = _Group(call)
        new.add(read, future)
        # A pool that shuts down may drop the job.
        pool.submit(new.run).add_done_callback(lambda _: new.cancel())
        _latest[pool] = new
    return future
