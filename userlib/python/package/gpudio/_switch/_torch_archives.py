"""The hooks of `torch.save` and `torch.load`."""

import contextlib
import io
import os
import pickle
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import _calls
from ._calls import PassBy, count, install_hook, served_device, served_path, write_failure


def install() -> None:
    install_hook("torch.save", torch.serialization.save, _save)
    # TorchScript knows `torch.save` by its identity, and would try to compile the hook.
    torch.jit._builtins._register_builtin(torch.serialization.save, "aten::save")
    install_hook("torch.load", torch.serialization.load, _load)


def _save(
    original: Callable[..., None],
    /,
    obj: object,
    f: Any,
    pickle_module: object = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    from ..torch._archive_load import is_skipping_data
    from ..torch._archive_save import Pickled, save_in_place
    from ..torch._frame import UnknownFrameError
    from ..torch._rebinding import is_replaced

    path = _path_of(f)
    if pickle_module is not pickle:
        raise PassBy("it has a pickle_module")
    if not _use_new_zipfile_serialization or _disable_byteorder_record or is_skipping_data():
        raise PassBy("it asks for another format")
    if reason := is_replaced(original, torch.serialization._save):
        raise PassBy(reason)
    if not path.rpartition("/")[2].rsplit(".", 1)[0]:
        raise PassBy("PyTorch may refuse the file's name")
    if _calls.tensors != "all" and not torch.cuda.is_initialized():
        raise PassBy("the tensors are on the device cpu")
    pickled = Pickled(obj, pickle_protocol)
    try:
        _require_served({storage.device for storage in pickled.storages})
        _require_plain_file(path)
        save_in_place(pickled, path)
    except (PassBy, UnknownFrameError) as refusal:
        reason = str(refusal)
    except Exception as error:
        # The older file may be gone by now. PyTorch may yet succeed, and else raises the exception
        # that the program expects.
        reason = write_failure(error)
    else:
        return count("torch.save", sum(storage.nbytes() for storage in pickled.storages))
    count("torch.save", passed_by=reason)
    pickled.save_by_pytorch(original, f)


def _load(
    original: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from ..torch._archive_load import Load

    if not os.path.isfile(_path_of(f)):
        raise PassBy("the file is missing, or is no regular file")
    if isinstance(map_location, str | torch.device):
        served_device(map_location)
    load = Load(original, takes_cpu=_calls.tensors == "all")
    result = load.run(f, map_location, *args, **kwargs)
    if load.served_bytes:
        count("torch.load", load.served_bytes)
    elif not load.reasons:
        count("torch.load", passed_by="the file is no zip archive with tensors")
    for reason in load.reasons:
        count("torch.load", passed_by=reason)
    return result


def _path_of(file: object) -> str:
    if isinstance(file, io.BytesIO):
        raise PassBy
    return served_path(file)


def _require_served(devices: set[torch.device]) -> None:
    """CPU tensors come along with GPU tensors, as a generator's state does with a model."""
    if not devices:
        raise PassBy("it has no tensors")
    for device in devices - {torch.device("cpu")} or devices:
        served_device(device)


def _require_plain_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise PassBy("the file is no regular file")
        # Tensors that are mapped from the file would read as zeros once it has been emptied.
        # On an overlay, the list of mappings may show another inode than `stat` does.
        maps, name = Path("/proc/self/maps").read_bytes(), os.fsencode(os.path.realpath(path))
        if b" %d " % status.st_ino in maps or b" %s\n" % name in maps:
            raise PassBy("the program has mapped the file")
