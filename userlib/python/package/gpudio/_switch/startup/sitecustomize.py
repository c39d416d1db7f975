"""Turns on gpudio's switch in each Python that has this folder on its PYTHONPATH.

Any Python that the program starts runs this file, so it must suit old ones and those without
gpudio. It imports nothing new until the program has imported one of the libraries: a module that is
imported this early would hide the program's own module of that name.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIBRARIES = ("torch", "safetensors", "transformers", "diffusers")


def _run_hidden_sitecustomize() -> None:
    """Takes this folder off the path, and runs the `sitecustomize` that it has hidden."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        # The import that is running this file expects to find a module of its name.
        sys.modules.setdefault("sitecustomize", own)


class _Trigger:
    """A finder that turns the switch on once the first of the libraries has been imported."""

    def __init__(self, tensors: str) -> None:
        self._tensors, self._has_fired, self._is_searching = tensors, False, False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Python asks finders under its import lock, so only this thread can be searching.
        if name not in _LIBRARIES or self._has_fired or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)
        return spec

    def fire(self) -> None:
        if self._has_fired:
            return
        self._has_fired = True
        try:
            from gpudio._switch import turn_on

            turn_on(self._tensors)
        except Exception as error:
            advice = "Install the gpudio package for it"
            message = f"gpudio: {sys.executable} is not accelerated: {error}. {advice}."
            print(message, file=sys.stderr)


class _Loader:
    """Stands in for a library's own loader until the library is executed."""

    def __init__(self, spec: "Any", trigger: _Trigger) -> None:
        self._spec, self._loader, self._trigger = spec, spec.loader, trigger

    def exec_module(self, module: "Any") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._trigger.fire()

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)


def _arm(tensors: str) -> None:
    trigger = _Trigger(tensors)
    if any(library in sys.modules for library in _LIBRARIES):
        trigger.fire()
    else:
        sys.meta_path.insert(0, trigger)


try:
    _run_hidden_sitecustomize()
finally:
    if os.environ.get("GPUDIO_ACCELERATE"):
        _arm(os.environ["GPUDIO_ACCELERATE"])
