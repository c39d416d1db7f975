"""gpudio's own use of PyTorch's `skip_data`, which holds for all calls on a thread.

A signal handler that saves a checkpoint may run meanwhile, and must not skip its data too.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch import serialization


class _Own(threading.local):
    is_skipping = False


_own = _Own()


@contextlib.contextmanager
def skip_data() -> Iterator[None]:
    before, _own.is_skipping = _own.is_skipping, True
    try:
        with serialization.skip_data():
            yield
    finally:
        _own.is_skipping = before


def is_interrupting() -> bool:
    """Whether the caller runs within gpudio's `skip_data`, as only a signal handler can."""
    return _own.is_skipping


@contextlib.contextmanager
def with_data() -> Iterator[None]:
    """Suspends `skip_data`."""
    state = serialization._serialization_tls
    before, state.skip_data = state.skip_data, False
    try:
        yield
    finally:
        state.skip_data = before
