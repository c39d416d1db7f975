"""Tells an exception that a signal handler has raised from a failure of the code that it stopped.

Code that recovers from its own failures must let the former through.
"""


def is_interruption(error: BaseException) -> bool:
    """Whether an exception is of a kind that neither gpudio, PyTorch nor a system call raises."""
    if isinstance(error, OSError):
        # A handler of SIGALRM usually raises this.
        return isinstance(error, TimeoutError) and error.errno is None
    package = type(error).__module__.partition(".")[0]
    is_usual = isinstance(error, RuntimeError | ValueError | MemoryError)
    return not (is_usual and package in ("builtins", "torch", "gpudio"))
