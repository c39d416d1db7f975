"""Recognizes the kinds of file that people mistake for one another, to say what to do instead."""

import re

# This much of a file's start is enough to recognize it.
HEAD_BYTES = 512
SAFETENSORS = "a safetensors file"
ARCHIVE = "from torch.save"

# Each pattern matches the start of a file, and maps to its kind and the advice. The first that
# matches counts: the low bytes of a safetensors header's length may look like any signature.
_KINDS = {
    rb".{4}\0{4}\{": (SAFETENSORS, "load it with load_file"),
    rb"PK\x03\x04.*/data\.pkl": (ARCHIVE, "load it with torch.load"),
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": (ARCHIVE, "load it with torch.load"),
    rb"PK\x03\x04": ("a zip archive", "unpack it"),
    rb"GGUF": ("a GGUF model", "convert it"),
    rb"version ": ("a Git LFS pointer", "fetch the model with `git lfs pull`"),
    rb"\x00\x05\x16\x07": ("what macOS notes about another file", "leave out its '._'"),
    rb"(?i)\s*<(!doctype|html)": ("a web page", "download the model again"),
}


def mistaken_for(wanted: str, head: bytes) -> str | None:
    """If `head` starts a file of another kind, returns the rest of a sentence that says so."""
    for pattern, (kind, advice) in _KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            return None if kind == wanted else f"is {kind}, not {wanted}: {advice}"
    return None
