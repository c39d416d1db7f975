"""The safetensors format: its headers, its dtypes and the index of a sharded model."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from .. import _native
from ._file_kinds import HEAD_BYTES, SAFETENSORS, mistaken_for

try:
    from safetensors import SafetensorError as SafetensorError
except ImportError:

    class SafetensorError(Exception):  # type: ignore[no-redef]
        """Stands in where safetensors is not installed."""


class FormatError(SafetensorError, ValueError):  # type: ignore[misc,unused-ignore]
    """A model or checkpoint is truncated, inconsistent or in another format."""


# The format limits a header to this many bytes. The same limit is applied to an index.
_MAX_JSON = 100_000_000
# A file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
# Under this key, an index's metadata identifies the unsharded file that the index replaces.
_REPLACES = "gpudio_replaces"
_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

Entry = tuple[str, tuple[int, ...], int]
"""A tensor in a header: the code of its dtype, its shape and its offset in the file."""


def read_header(file: _native.File, path: Path) -> dict[str, Entry]:
    """Returns a file's tensors in the order of their data, checked against the file's size."""
    fd = file.fileno()
    return parse_header(path, os.fstat(fd).st_size, partial(os.pread, fd))


def read_metadata(file: _native.File) -> dict[str, str] | None:
    """Returns the text in a header that `read_header` has accepted."""
    length = int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, 0), "little")
    header = json.loads(os.pread(file.fileno(), min(length, _MAX_JSON), _LENGTH_BYTES))
    metadata: dict[str, str] | None = header.get("__metadata__")
    return metadata


def parse_header(path: Path, size: int, read: Callable[[int, int], bytes]) -> dict[str, Entry]:
    """As `read_header`, for `size` bytes of which `read` gives a count at an offset."""
    head = read(HEAD_BYTES, 0)
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    start = _LENGTH_BYTES + length
    if fault := mistaken_for(SAFETENSORS, head):
        raise FormatError(f"{path} {fault}")
    if length > _MAX_JSON:
        raise FormatError(
            f"{path} is not a safetensors file: its header would have {length} bytes, "
            f"and the limit is {_MAX_JSON}"
        )
    if start > size:
        raise FormatError(f"{path} is truncated: it ends within its header, at {size} bytes")
    try:
        tensors = _native.parse_header(read(length, _LENGTH_BYTES))
    except ValueError as error:
        raise FormatError(f"{path} has an invalid header: {error}") from None
    end = start + (tensors[-1][4] if tensors else 0)
    if end != size:
        fault = "is truncated" if end > size else "has data beyond its tensors"
        raise FormatError(f"{path} {fault}: the header describes {end} bytes, but there are {size}")
    return {name: (code, shape, start + offset) for name, code, shape, offset, _ in tensors}


def empty_like(path: Path, name: str, entry: Entry, device: torch.device) -> torch.Tensor:
    """Returns an empty tensor with the entry's shape and dtype."""
    code, shape, _ = entry
    if code not in _DTYPES:
        raise FormatError(f"{path}: PyTorch {torch.__version__} has no dtype {code} for {name!r}")
    if code == "F4":  # The format counts 4-bit values; PyTorch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise FormatError(f"{path}: {name!r} has 4-bit values in rows of odd length")
        shape = (*shape[:-1], shape[-1] // 2)
    # The header's check has bounded the shape of any tensor that has values.
    if 0 not in shape:
        return torch.empty(shape, dtype=_DTYPES[code], device=device)
    try:
        layout = torch.empty(shape, dtype=_DTYPES[code], device="meta")
    except (RuntimeError, TypeError):
        raise FormatError(f"{path}: {name!r} has the impossible shape {list(shape)}") from None
    return torch.empty_like(layout, device=device)


def build_header(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None
) -> tuple[bytes, list[str]]:
    """Returns a file's bytes up to its data, and the tensors' names in the order of that data."""
    entries = []
    for name, tensor in tensors.items():
        code, shape = _CODES.get(tensor.dtype), list(tensor.shape)
        if code is None or (code == "F4" and not shape):
            raise ValueError(f"safetensors cannot hold {name!r}, a {tensor.dtype}: convert it")
        if code == "F4":
            shape[-1] *= 2
        entries.append((name, code, shape))
    text, order = _native.build_header(entries, None if metadata is None else dict(metadata))
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _MAX_JSON:
        raise ValueError(f"the header would have {len(text)} bytes, and the limit is {_MAX_JSON}")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order


def _fingerprint(path: Path) -> str | None:
    """Returns text that tells this file from a later one of its name, or None if it is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return f"{path.name} {status.st_size} {status.st_mtime_ns}"


def build_index(shards: Mapping[str, str], total_size: int, unsharded: Path) -> bytes:
    """Returns the JSON of an index. `shards` maps each tensor's name to its file's name.

    A kill can leave the old `unsharded` file beside the new index. The index records that file's
    fingerprint, so that a load knows it to be obsolete.
    """
    metadata: dict[str, object] = {"total_size": total_size}
    if old := _fingerprint(unsharded):
        metadata[_REPLACES] = old
    return json.dumps({"metadata": metadata, "weight_map": shards}, indent=2).encode() + b"\n"


def replaces(index: Path, unsharded: Path) -> bool:
    """Whether `index` was saved to replace `unsharded`, which has not changed since."""
    metadata = _read_json(index).get("metadata")
    return isinstance(metadata, dict) and metadata.get(_REPLACES, "") == _fingerprint(unsharded)


def _read_json(path: Path) -> dict[str, object]:
    if path.stat().st_size > _MAX_JSON:
        raise FormatError(f"{path} is too large for an index: the limit is {_MAX_JSON} bytes")
    text = path.read_bytes()
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        fault = mistaken_for(SAFETENSORS, text[:HEAD_BYTES]) or f"is not valid JSON: {error}"
        raise FormatError(f"{path} {fault}") from None
    return index if isinstance(index, dict) else {}


def read_index(path: Path) -> dict[str, str]:
    """Returns the path of each tensor's shard, relative to the index, by the tensor's name."""
    shards = _read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise FormatError(f'{path} has no "weight_map" from tensor names to file names')
    for shard in set(shards.values()):
        if not shard or "\0" in shard:
            raise FormatError(f"{path} names the shard {shard!r}, which is no file name")
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise FormatError(f"{path} names the shard {shard!r}, which is outside its folder")
    return shards
