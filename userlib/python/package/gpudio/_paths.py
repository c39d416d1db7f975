"""Tells local paths from URLs."""

import os
import re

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
