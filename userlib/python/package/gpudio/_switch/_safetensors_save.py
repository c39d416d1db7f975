"""The hook of `safetensors.torch.save_file`, through which `save_model` writes too."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _native
from .._interruptions import reraise_interruption
from ._calls import PassBy, count, install_hook, served_device, served_path, write_failure

_CALL = "safetensors.save_file"


def install() -> None:
    install_hook(_CALL, sys.modules["safetensors.torch"].save_file, _save_file)


def _save_file(
    _original: Callable[..., None], /, tensors: Any, filename: object, metadata: Any = None
) -> None:
    import safetensors.torch

    from ..torch._filesystem import Permissions
    from ..torch._memory import is_addressable
    from ..torch._save import check_tensors, write_files

    path = served_path(filename)
    try:
        safetensors.torch._evaluate_tensors_for_save(tensors)
        check_tensors(tensors, metadata)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        reraise_interruption(error)
        raise PassBy("safetensors may refuse the tensors or the metadata") from None
    if not tensors or not all(map(is_addressable, tensors.values())):
        raise PassBy("it has no tensors, or some that are not plain")
    if not isinstance(metadata, dict | None) or path.endswith("/"):
        raise PassBy("safetensors may refuse the metadata or the path")
    devices = {tensor.device for tensor in tensors.values()}
    served_device(max(devices, key=lambda device: device.type == "cuda"))
    # As with safetensors, a new file is its owner's alone, and is not synced.
    private = Permissions(0o600, owner=-1, group=-1, acl=None)
    try:
        write_files([(Path(path), tensors)], metadata, False, private)
    except (OSError, ValueError, _native.Error) as error:
        # safetensors may yet succeed, and else raises the exception that the program expects.
        raise PassBy(write_failure(error)) from None
    count(_CALL, sum(tensor.nbytes for tensor in tensors.values()))
