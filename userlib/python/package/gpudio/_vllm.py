"""The plug-in that gives vLLM `--load-format gpudio`. vLLM runs it in each of its processes."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ._versions import unknown_release

_log = logging.getLogger("gpudio")


def register() -> None:
    register_model_loader("gpudio")(ModelLoader)


class ModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, but gpudio reads what a model copies out of the mapped weights.

    A model narrows each weight to its rank's part before it copies it, so only that part is read.
    """

    def __init__(self, load_config: Any) -> None:
        config = copy.copy(load_config)
        config.load_format = "auto"
        # On a network file system, vLLM would otherwise prefetch all files.
        config.safetensors_load_strategy = config.safetensors_load_strategy or "lazy"
        super().__init__(config)
        self._mapped: Any = None
        self._files: list[str] = []

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        if reason := unknown_release("vllm") or unknown_release("torch"):
            _log.warning("vLLM's default loader reads the weights, because %s", reason)
        else:
            from .torch._mapped_copies import MappedCopies

            self._mapped = MappedCopies()
        try:
            with self._mapped or contextlib.nullcontext():
                super().load_weights(*args, **kwargs)
        finally:
            self._mapped = None

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_weights(*args, **kwargs)
        if self._mapped is not None:
            _folder, files, are_safetensors, _index = prepared
            self._files = list(files) if are_safetensors else []
        return prepared

    def _get_weights_iterator(self, source: Any, *args: Any, **kwargs: Any) -> Any:
        weights = super()._get_weights_iterator(source, *args, **kwargs)
        if self._mapped is None or self.load_config.safetensors_load_strategy != "lazy":
            return weights
        return _noted(weights, source.prefix, self._mapped, self._files)


def _noted(
    weights: Iterator[tuple[str, Any]], prefix: str, mapped: Any, files: list[str]
) -> Iterator[tuple[str, Any]]:
    places = mapped.find_tensors(files)
    for name, tensor in weights:
        if stored := places.get(name.removeprefix(prefix)):
            mapped.note(tensor, stored)
        yield name, tensor
