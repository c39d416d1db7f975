"""Turns on gpudio's switch in each Python that has this folder on its PYTHONPATH.

Any Python that the program starts runs this file, so it must suit old ones and those without
gpudio.
"""

import importlib
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Takes this folder off the path, and runs the `sitecustomize` that it has hidden."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        # The import that is running this file expects to find a module of its name.
        sys.modules.setdefault("sitecustomize", own)


def _turn_on(tensors: str) -> None:
    try:
        importlib.import_module("gpudio._switch").turn_on(tensors)
    except Exception as error:
        if importlib.util.find_spec("torch"):
            advice = "Install the gpudio package for it"
            message = f"gpudio: {sys.executable} is not accelerated: {error}. {advice}."
            print(message, file=sys.stderr)


try:
    _run_hidden_sitecustomize()
finally:
    if os.environ.get("GPUDIO_ACCELERATE"):
        _turn_on(os.environ["GPUDIO_ACCELERATE"])
