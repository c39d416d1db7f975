"""Runs the callbacks of futures, so that a callback that blocks cannot stop the others."""

import queue
import threading
from collections.abc import Callable

_JOB_TIMEOUT_SECONDS = 1.0

Job = Callable[[], None]


class CallbackExecutor:
    """Runs jobs in order on a worker thread, which a supervisor thread watches.

    A job is queued, then running, and then either finished or timed out. A job that times out goes
    on running on its worker, and the later jobs get a new worker. A callback may therefore wait for
    a later callback without deadlock.

    The one race that this allows: a job that has timed out runs at the same time as later jobs.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Job]] = queue.SimpleQueue()
        self._worker = _Worker()
        threading.Thread(target=self._supervise, name="gpudio-callbacks", daemon=True).start()

    def submit(self, job: Job, on_done: Job) -> None:
        """Queues `job`. The supervisor calls `on_done` once the job has finished or timed out."""
        self._jobs.put((job, on_done))

    def _supervise(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Job, on_done: Job) -> None:
        ended = threading.Event()
        self._worker.jobs.put((job, ended))
        if not ended.wait(_JOB_TIMEOUT_SECONDS):
            try:
                stuck, self._worker = self._worker, _Worker()
                stuck.jobs.put(None)
            except RuntimeError:
                # No new thread can be started, so the later jobs wait behind the slow one.
                pass
        on_done()


class _Worker:
    """A thread that runs each queued job and then sets that job's event. None ends the thread."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Job, threading.Event] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="gpudio-callback", daemon=True).start()

    def _run(self) -> None:
        while entry := self.jobs.get():
            entry[0]()
            entry[1].set()
            del entry  # An idle thread must not keep a callback's objects alive.
