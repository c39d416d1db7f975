"""Tells an exception that a signal handler has raised from a failure of the code that it stopped.

Code that recovers from its own failures must let the former through.
"""

import sys

_OWN_PACKAGES = {"gpudio", "torch", *sys.stdlib_module_names}


def is_interruption(error: Exception) -> bool:
    """Whether an exception is of a kind that neither gpudio, PyTorch nor a system call raises."""
    if isinstance(error, TimeoutError):
        # A handler of SIGALRM usually raises this, and only the kernel's has a number.
        return error.errno is None
    return type(error) is Exception or type(error).__module__.partition(".")[0] not in _OWN_PACKAGES
