"""The plug-in that gives vLLM `--load-format gpudio`. vLLM runs it in each of its processes."""

import copy
import logging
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

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        if reason := unknown_release("vllm") or unknown_release("torch"):
            _log.warning("vLLM's default loader reads the weights, because %s", reason)
            super().load_weights(*args, **kwargs)
            return
        from .torch._mapped_copies import MappedCopies

        with MappedCopies() as copies:
            super().load_weights(*args, **kwargs)
        for reason in sorted(copies.reasons):
            _log.warning("PyTorch has copied some weights itself, because %s", reason)
