"""Tells an exception that a signal handler has raised from a failure of the code that it stopped.

Code that recovers from its own failures must let the former through.
"""

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_OWN_PACKAGES = {"gpudio", "torch", *sys.stdlib_module_names}


def reraise_interruption(error: Exception) -> None:
    """Raises a caught exception again, unless it is a failure of the code that has caught it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if _is_foreign(error) or any(itertools.starmap(_interrupts, itertools.pairwise(frames))):
        raise error


@contextlib.contextmanager
def suppress_failure(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but lets a signal handler's exception through."""
    try:
        yield
    except kinds as error:
        reraise_interruption(error)


def try_start(thread: threading.Thread) -> bool:
    """Returns False if the process is exiting, or at its limit of threads.

    If a signal handler raises during this call, the thread may run all the same.
    """
    with suppress_failure(RuntimeError):
        thread.start()
        return True
    return False


def _is_foreign(error: Exception) -> bool:
    """Whether an exception is of a kind that neither gpudio, PyTorch nor a system call raises."""
    if isinstance(error, TimeoutError):
        # A handler of SIGALRM usually raises this, and only the kernel's has a number.
        return error.errno is None
    return type(error) is Exception or type(error).__module__.partition(".")[0] not in _OWN_PACKAGES


def _interrupts(caller: FrameType, callee: FrameType) -> bool:
    """Whether `callee` is a signal handler: Python gives one the frame that it has stopped."""
    values = (one if type(one) is tuple else (one,) for one in callee.f_locals.values())
    return any(value is caller for value in itertools.chain.from_iterable(values))
