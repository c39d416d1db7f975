"""The releases of other libraries whose inner workings gpudio relies on."""

import re
import sys

# Each library has its first and its last known release. Before you widen a range, run
# tests/python/pytorch, or for vLLM tests/python/vllm_loader, against the new release.
KNOWN = {
    "torch": ((2, 10), (2, 16)),
    "safetensors": ((0, 8), (0, 8)),
    "transformers": ((5, 17), (5, 27)),
    "diffusers": ((0, 44), (0, 44)),
    "vllm": ((0, 36), (0, 36)),
}


def release(version: str) -> tuple[int, ...]:
    """Returns the major and the minor number of a version such as "2.11.0+cu130"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def unknown_release(library: str) -> str | None:
    """Returns a sentence that says so if an imported library is of an unknown release."""
    version, (first, last) = str(getattr(sys.modules[library], "__version__", "?")), KNOWN[library]
    if first <= release(version) <= last:
        return None
    known = " to ".join(f"{major}.{minor}" for major, minor in sorted({first, last}))
    return f"{library} is {version}, and gpudio knows only {known}"
