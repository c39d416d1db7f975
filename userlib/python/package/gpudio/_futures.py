"""Completes a `concurrent.futures.Future` when the engine has finished its batch of requests.

The engine's threads never take the GIL. Each batch has a number, its ticket, which the engine puts
on a queue when the batch ends. One Python thread, the completion thread, takes tickets from that
queue and completes their futures. A thread that asks for a quick batch's result completes that
future itself. Callbacks run on other threads, so a callback cannot delay a result.
"""

import atexit
import concurrent.futures
import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from . import _native
from ._callbacks import CallbackExecutor
from ._interruptions import try_start

T = TypeVar("T")
_POLL_SECONDS = 0.02
_log = logging.getLogger("gpudio")


class BatchFuture(Future[T]):
    """The future of one batch.

    It passes through these states:

    - Running: the batch is in flight. The future starts here, so it cannot be cancelled.
    - Done: the result or the exception is set, and the callbacks are queued.

    A failed write is also either unseen or seen. It becomes seen when `result` or `exception` gives
    the error to the program, or when `File.sync` or `File.close` takes it. A failure that is still
    unseen at exit is logged.

    These races are allowed:

    - `File.sync` and `File.close` wait for the batch itself, so they can return, or raise its
      error, just before the future is done. Two threads may then both get the same error.
    - A waiter and the completion thread may both complete a read. The first sets the outcome.
    - A callback that is added once the future is done runs at once on the caller's thread, possibly
      before the callbacks that were added earlier.
    - A forked child inherits running futures, but not the threads that would complete them. There
      `result` and `exception` raise instead of waiting for ever.
    """

    def __init__(
        self,
        write: bool,
        batch: _native.Batch,
        ticket: int,
        make_result: Callable[[list[int]], T],
        outstanding: "set[BatchFuture[Any]]",
    ) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # I/O in flight cannot be cancelled.
        self.write = write
        self._batch, self._make_result, self._outstanding = batch, make_result, outstanding
        self._completions, self._ticket = _completions, ticket
        self._seen = False
        # This list becomes None once the callbacks have been queued.
        self._waiting_callbacks: list[Callable[[Future[T]], object]] | None = []
        outstanding.add(self)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            if self._completions is not _completions:
                raise _native.Error("this I/O was started by the parent process")
            if timeout is None and not self.write:
                self._complete_if_quick()
        failure = super().exception(timeout)
        if failure is not None:
            self._mark_seen()
        return failure

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with self._completions.lock:
            if self._waiting_callbacks is not None and not self.done():
                self._completions.start_callbacks()
                self._waiting_callbacks.append(fn)
                return
        super().add_done_callback(fn)  # The future is done, so this calls it at once.

    def take_unseen_failure(self) -> Exception | None:
        """Waits for the batch. Returns the error of a failed write, unless it has been seen."""
        if self._completions is not _completions:  # A forked child does not own this I/O.
            return None
        try:
            self._batch.wait()
        except (OSError, _native.Error) as failure:
            if self.write and not self._seen:
                self._mark_seen()
                return failure
        return None

    def complete(self) -> None:
        """Waits for the batch, sets the result or the exception, and queues the callbacks."""
        try:
            result = self._make_result(self._batch.wait())
        except Exception as error:
            if self.write:
                self._completions.unseen_failures[self] = error
            # Another thread may have taken the failure already. `_seen` is tested after the failure
            # is recorded, so that either order leaves no record behind.
            if self._seen or not self.write:
                self._mark_seen()
            with contextlib.suppress(InvalidStateError):
                self.set_exception(error)
            self._queue_callbacks()
        else:
            self._succeed(result)

    def _complete_if_quick(self) -> None:
        """Saves the wake-ups of the completion thread and of this one, if the batch succeeds."""
        try:
            if self._batch.watch():
                self._succeed(self._make_result(self._batch.wait()))
                with self._completions.lock:
                    self._completions.pending.pop(self._ticket, None)
        except BaseException:  # After Ctrl-C or another signal, the completion thread takes over.
            self._batch.repost()
            raise

    def _succeed(self, result: T) -> None:
        self._outstanding.discard(self)
        with contextlib.suppress(InvalidStateError):
            self.set_result(result)
        self._queue_callbacks()

    def _queue_callbacks(self) -> None:
        completions = self._completions
        with completions.lock:
            callbacks, self._waiting_callbacks = self._waiting_callbacks, None
        if callbacks:
            completions.start_callbacks().submit(lambda: self._call(callbacks), self._end_write)
        else:
            self._end_write()

    def _call(self, callbacks: list[Callable[[Future[T]], object]]) -> None:
        for callback in callbacks:
            try:
                callback(self)
            except BaseException:
                # Not even sys.exit() in a callback may end the worker thread.
                _log.exception("a callback of %r raised an exception", self)

    def _end_write(self) -> None:
        """Stops this future from delaying the process's exit."""
        self._completions.active_writes.discard(self)

    def _mark_seen(self) -> None:
        self._seen = True
        self._outstanding.discard(self)
        self._completions.unseen_failures.pop(self, None)


class _Completions:
    """The futures of one process, and the threads that serve them. Each thread starts on demand.

    The process is in one of two states:

    - Running: while a write is active or has an unseen failure, a thread that is not a daemon keeps
      the process alive.
    - Exiting: the `atexit` handler has begun. Nothing would wait for a later write, so `start`
      blocks until such a write is done.

    A batch can end before its future exists. `start` holds `lock` until the future is in `pending`,
    and `complete` takes `lock`, so the completion thread still finds it. The engine's ticket can
    also arrive twice, or after `start` or a waiter has completed the future, and is then ignored.
    A forked child gets a new, empty instance.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tickets = itertools.count()
        self.finished = _native.Tickets()
        self.pending: dict[int, BatchFuture[Any]] = {}
        # A write stays active until its callbacks have run, since they may start the next write.
        self.active_writes: set[BatchFuture[Any]] = set()
        self.unseen_failures: dict[BatchFuture[Any], Exception] = {}
        self.exiting = False
        self._has_thread = self._delaying_exit = False
        self._callbacks: CallbackExecutor | None = None

    def start_completion_thread(self) -> bool:
        """Returns False if the thread cannot start, as in an `atexit` handler on Python 3.12."""
        if not self._has_thread:
            thread = threading.Thread(None, self._complete_all, "gpudio-futures", daemon=True)
            self._has_thread = try_start(thread)
        return self._has_thread

    def start_callbacks(self) -> CallbackExecutor:
        if self._callbacks is None:
            self._callbacks = CallbackExecutor()
        return self._callbacks

    def delay_exit(self) -> bool:
        """Keeps the process alive while writes are active. Returns False if it is too late.

        A `multiprocessing` worker skips `atexit` handlers, but joins threads that are not daemons.
        """
        if not self._delaying_exit and not self.exiting:
            thread = threading.Thread(None, self._wait_for_writes, "gpudio-writes", daemon=False)
            self._delaying_exit = try_start(thread)
        return self._delaying_exit and not self.exiting

    def report_unseen_failures(self) -> None:
        while self.unseen_failures:
            _, failure = self.unseen_failures.popitem()
            _log.error("a write failed, and nobody asked its future: %s", failure)

    def _wait_for_writes(self) -> None:
        """Runs until no write is active and every failure has been seen or logged.

        Failures are logged only once the main thread has ended, since until then the program may
        still ask for them.
        """
        while True:
            time.sleep(_POLL_SECONDS)
            if not threading.main_thread().is_alive() and not self.active_writes:
                self.report_unseen_failures()
            with self.lock:
                if not self.active_writes and not self.unseen_failures:
                    self._delaying_exit = False
                    return

    def _complete_all(self) -> None:
        while True:
            self.complete(self.finished.take())

    def complete(self, ticket: int) -> None:
        with self.lock:
            future = self.pending.pop(ticket, None)
        # The future is missing if it is done, or if `start` was interrupted before storing it.
        if future is not None:
            future.complete()


_completions = _Completions()


def start(
    write: bool,
    submit: Callable[[tuple[_native.Tickets, int]], _native.Batch],
    make_result: Callable[[list[int]], T],
    outstanding: set[BatchFuture[Any]],
) -> Future[T]:
    """Has `submit` start a batch with a ticket. Returns a future of `make_result` of its counts.

    The future stays in `outstanding` while it runs, and while it holds an unseen failure of a
    write. This call blocks if no thread could complete the future, or if the exit would not wait
    for the write.
    """
    completions = _completions
    with completions.lock:
        has_thread = completions.start_completion_thread()
        must_wait = write and not completions.delay_exit()
        ticket = next(completions.tickets)
        batch = submit((completions.finished, ticket))
        future = BatchFuture(write, batch, ticket, make_result, outstanding)
        completions.pending[ticket] = future
        if write:
            completions.active_writes.add(future)
    if not has_thread:
        completions.complete(ticket)
    if must_wait or not has_thread:
        concurrent.futures.wait([future])
    return future


@atexit.register
def _drain() -> None:
    """Waits at exit for all futures, so that the interpreter frees no buffer with I/O in flight."""
    with _completions.lock:
        _completions.exiting = True
        futures = {*_completions.pending.values(), *_completions.active_writes}
    concurrent.futures.wait(futures)
    _completions.report_unseen_failures()


def _reset() -> None:
    global _completions
    _completions = _Completions()


os.register_at_fork(after_in_child=_reset)
