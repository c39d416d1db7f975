"""Runs code after a module's import, and replaces a function wherever modules have bound it."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Actions = dict[str, Callable[[], None]]


def after_imports(actions: _Actions) -> None:
    """Runs each action once, as soon as the module of its name has been imported."""
    for name in list(actions):
        if sys.modules.get(name) is not None:
            actions.pop(name)()
    sys.meta_path.insert(0, _Finder(actions))


def replace_everywhere(original: object, hook: object) -> None:
    """Binds `hook` to each global name that `original` has, as after `from module import name`."""
    for module in list(sys.modules.values()):
        # A lazy module would load at an ordinary access to any attribute.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            for name in [name for name, value in names.copy().items() if value is original]:
                names[name] = hook


class _Finder:
    """Finds a module as the other finders do, and gives it a loader that runs its action."""

    def __init__(self, actions: _Actions) -> None:
        self._actions = actions
        self._searching = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another library's finder may in turn ask this one.
        if name not in self._actions or getattr(self._searching, name, False):
            return None
        setattr(self._searching, name, True)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            setattr(self._searching, name, False)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec, self._actions)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a module's own loader until the module is executed."""

    def __init__(self, spec: ModuleSpec, actions: _Actions) -> None:
        self._spec, self._actions = spec, actions
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if action := self._actions.pop(self._spec.name, None):
            action()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
