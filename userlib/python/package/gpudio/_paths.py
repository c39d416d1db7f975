"""Checks the paths that a caller gives, and tells them from URLs."""

import os
import re
from collections.abc import Iterable

StrPath = str | os.PathLike[str]

# `pathlib` turns "s3://" into "s3:/", so one slash is enough. fsspec chains schemes with "::".
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:/")


def local_path(path: StrPath, advice: str = "use a local or mounted path") -> str:
    """Returns `path` as text, or raises ValueError with `advice` if it is a URL.

    The kernel would take a URL for a relative path, so a save would go to a local folder.
    """
    text = os.fspath(path)
    if _URL.match(os.fsdecode(text)):
        raise ValueError(
            f"{text!r} is a URL, and gpudio opens only local paths: {advice}. "
            "If a local folder has this name, give its absolute path"
        )
    return text


def absolute(path: str) -> str:
    """Returns a path that stays right when the current folder changes."""
    # os.path.abspath would collapse "..", which changes the meaning after a symbolic link.
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def local_paths(paths: Iterable[StrPath]) -> list[str]:
    """Returns several paths as text. It refuses URLs, and one path in place of a list."""
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"paths is one path: pass a list, as in [{paths!r}]")
    texts = [path if type(path) is str else os.fsdecode(path) for path in paths]
    return [local_path(text) if ":/" in text else text for text in texts]
