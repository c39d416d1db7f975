"""The hooks of `from_pretrained` in diffusers.

It maps a file's tensors on the CPU, and later moves each to its device. The first hook keeps them
mapped. The second reads them from their file instead, if nothing has changed them meanwhile.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._calls import PassBy, count, install_hook, served_device
from ._safetensors_open import for_safetensors_alone

_CALL = "diffusers.from_pretrained"


def install() -> None:
    loading = sys.modules["diffusers.models.model_loading_utils"]
    install_hook(_CALL, loading.load_state_dict, _load_state_dict)
    install_hook(_CALL, loading.load_model_dict_into_meta, _load_into_meta)


def _load_state_dict(
    original: Callable[..., Any],
    /,
    checkpoint_file: Any,
    disable_mmap: bool = False,
    map_location: Any = "cpu",
) -> Any:
    if disable_mmap or map_location != "cpu":
        raise PassBy
    with for_safetensors_alone():
        return original(checkpoint_file)


def _load_into_meta(
    original: Callable[..., Any], /, model: Any, state_dict: Any, **options: Any
) -> Any:
    if options.get("hf_quantizer") is not None:
        raise PassBy("the model is quantized")
    return original(model, _State(state_dict, model.state_dict(), options), **options)


class _State(dict[str, Any]):
    """A state dict whose `items` reads the tensors to their devices, a group at a time."""

    def __init__(self, state: Any, model_state: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(state)
        self._model_state, self._options = model_state, options

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        from ._reads import read_together

        for tensors, reads in self._groups():
            tensors.update(zip(reads, read_together(_CALL, list(reads.values())), strict=True))
            for name in list(tensors):
                yield name, tensors.pop(name)

    def _groups(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Yields the next tensors, with the reads that can replace some of them."""
        from ..torch._mappings import Mappings, may_be_mapped
        from ._reads import MAX_GROUP_BYTES, MAX_GROUP_READS, read_of_mapped

        mappings, tensors, reads, size = Mappings(), {}, {}, 0
        users = Counter(one.untyped_storage() for one in self.values() if may_be_mapped(one))
        for name, tensor in super().items():
            tensors[name] = tensor
            try:
                if name in self._model_state:
                    read = read_of_mapped(mappings, tensor, *self._target(name, tensor))
                    if read.device.type == "cpu" and users[tensor.untyped_storage()] > 1:
                        raise PassBy("CPU tensors share their memory")
                    reads[name], size = read, size + read.size
            except PassBy as refusal:
                count(_CALL, passed_by=str(refusal))
            if size >= MAX_GROUP_BYTES or len(reads) >= MAX_GROUP_READS:
                yield tensors, reads
                tensors, reads, size = {}, {}, 0
        yield tensors, reads

    def _target(self, name: str, tensor: object) -> tuple[torch.device, torch.dtype]:
        """Returns the device and the dtype that diffusers will give a tensor."""
        loading = sys.modules["diffusers.models.model_loading_utils"]
        try:
            place = loading._determine_param_device(name, self._options.get("device_map"))
        except ValueError:
            raise PassBy("the device_map lacks a tensor") from None
        dtype = self._options.get("dtype")
        if dtype is None or not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            dtype = self._model_state[name].dtype
        elif set(self._options.get("keep_in_fp32_modules") or ()) & set(name.split(".")):
            dtype = torch.float32
        return served_device(place), dtype
