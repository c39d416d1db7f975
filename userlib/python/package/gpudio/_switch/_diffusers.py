"""The hooks of `from_pretrained` in diffusers.

It maps a file's tensors on the CPU, and later moves each to its device. The first hook notes where
each tensor lies. The second reads it from there instead, if nothing has changed it meanwhile.
"""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._calls import PassBy, count, install_hook, served_device
from ._safetensors_open import for_safetensors_alone, originals

_CALL = "diffusers.from_pretrained"
# Each mapped tensor has its slice, its address and its version at the time of the load.
_sources: Any = WeakIdKeyDictionary()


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
    from ._slices import Handle

    is_path = isinstance(checkpoint_file, str | os.PathLike)
    if not is_path or not str(checkpoint_file).endswith(".safetensors"):
        raise PassBy
    if disable_mmap or map_location != "cpu" or torch.is_inference_mode_enabled():
        raise PassBy
    with for_safetensors_alone():
        state = original(checkpoint_file)
    with Handle(originals["safe_open"](checkpoint_file, "pt"), checkpoint_file, None) as file:
        for name, tensor in state.items():
            _sources[tensor] = (file.get_slice(name), tensor.data_ptr(), tensor._version)
    return state


def _load_into_meta(
    original: Callable[..., Any], /, model: Any, state_dict: Any, **options: Any
) -> Any:
    if options.get("hf_quantizer") is not None:
        raise PassBy("the model is quantized")
    return original(model, _State(state_dict, model.state_dict(), options), **options)


class _State(dict[str, Any]):
    """A state dict whose `items` reads each tensor to its device when its turn comes."""

    def __init__(self, state: Any, model_state: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(state)
        self._model_state, self._options = model_state, options

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        for name, tensor in super().items():
            value = tensor
            try:
                if name in self._model_state:
                    value = self._read(name, tensor)
            except PassBy as refusal:
                count(_CALL, passed_by=str(refusal))
            yield name, value

    def _read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        from ._slices import Slice

        source, *marks = _sources.pop(tensor, [None])
        loading = sys.modules["diffusers.models.model_loading_utils"]
        device = served_device(
            loading._determine_param_device(name, self._options.get("device_map"))
        )
        if not isinstance(source, Slice) or marks != [tensor.data_ptr(), tensor._version]:
            raise PassBy("the tensor is not as it lies in a mapped safetensors file")
        dtype = self._options.get("dtype")
        if dtype is None or not tensor.is_floating_point():
            dtype = self._model_state[name].dtype
        elif set(self._options.get("keep_in_fp32_modules") or ()) & set(name.split(".")):
            dtype = torch.float32
        return source.plan([...], device, dtype).run(_CALL)
