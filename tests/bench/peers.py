#!/usr/bin/env python3
"""Fetches NVIDIA's library and the real clients into build/peers, one archive each.

Run it where there is a network, and take the folder to the GPU machine. There the benchmark and the
tests unpack what they need into the cache folder. PyTorch and CuPy are too large to move this way:
they, and the small packages that come with them, must be installed on that machine.
"""

import argparse
import fcntl
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from machine import BUILD, CHECKOUT

ARCHIVES = BUILD / "peers"
_LOAD, _WRITE, _READ = 1, 2, 4  # of an ELF program header


@dataclass(frozen=True)
class Peer:
    wheels: str = ""  # arguments for pip, which follows no dependencies
    conda: str = ""  # conda-forge packages
    keep: str = "*"  # patterns of the files to pack
    drop: str = ""  # and of those to leave out


PEERS = {
    "nvidia": Peer("nvidia-cufile==1.20.1.14"),
    "kvikio": Peer("kvikio-cu13==26.10.0 libkvikio-cu13==26.10.0 rapids-logger==0.3.*"),
    "fastsafetensors": Peer("fastsafetensors==0.5.0"),
    "loaders": Peer("-r tests/python/bench/requirements.txt"),
    "gds-tools": Peer(
        conda="gds-tools=1.17.0.44 libnuma",
        keep="gds/tools/gdsio gds/tools/gdsio_verify lib/libnuma.so*",
    ),
    "nixl": Peer(
        "nixl-cu13==1.5.2",
        drop="nixl_ep* bin/* include/* *.scripts/* */ucx/* *.libs/nixl/* */libaws* */libazure*"
        " */plugins/libt* */libplugin_[!G]* */libplugin_G[!D]* */libxml2* */libibverbs* */libmlx5*",
    ),
    "deepspeed": Peer(
        "deepspeed==0.20.3 hjson==3.1.0 pydantic==2.12.5 pydantic-core==2.41.5"
        " annotated-types==0.7.0 typing-inspection==0.4.2",
        conda="libaio",
    ),
    "dali": Peer(
        "nvidia-dali-cuda130==2.4.0 astunparse gast==0.6.0 optree nvtx makefun libcst",
        drop="nvidia/dali/include/* *.pyi",
    ),
}


class MissingPeer(Exception):
    """A peer is not there, or cannot be fetched."""


def unpacked(name: str) -> Path:
    """The folder with a peer's files: its Python packages, and bin, lib and include."""
    archive = ARCHIVES / f"{name}.tar.xz"
    if not archive.exists():
        raise MissingPeer(f"{archive} is missing; `tests/bench/peers.py {name}` fetches it")
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("GPUDIO_CACHE") or Path(caches, "gpudio")) / "peers"
    folder = cache / f"{name}-{archive.stat().st_size}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = tempfile.mkdtemp(dir=cache)
            with tarfile.open(archive) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(partial)
            os.rename(partial, folder)
    return folder


def nvidia_library() -> Path:
    return next(unpacked("nvidia").glob("nvidia/*/lib/libcufile.so.0"))


def version_of(library: Path) -> str:
    """The version of the wheel that a library came from."""
    for parent in library.parents[:4]:
        for info in parent.glob("nvidia_cufile*.dist-info"):
            return info.stem.rpartition("-")[2]
    return "unknown"


def _install_wheels(arguments: list[str], python: str, folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    platforms = [f"--platform={tag}_{os.uname().machine}" for tag in tags]
    with tempfile.TemporaryDirectory() as built:
        # DeepSpeed is published as source, though it is pure Python until it is used.
        for source in (argument for argument in arguments if argument.startswith("deepspeed")):
            subprocess.run([*pip, "wheel", "--no-deps", "-w", built, source], check=True)
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--find-links={built}"]
        target = [f"--python-version={python}", *platforms, f"--target={folder}"]
        subprocess.run([*pip, "install", *options, *target, *arguments], check=True, cwd=CHECKOUT)


def _install_conda(packages: list[str], folder: Path) -> None:
    program = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if not program:
        raise MissingPeer(f"{' '.join(packages)} come from conda-forge: install micromamba")
    options = ["--quiet", "--yes", "--no-deps", "--override-channels", "--channel=conda-forge"]
    subprocess.run([program, "create", *options, f"--prefix={folder}", *packages], check=True)


def _repair_segments(program: Path) -> None:
    """conda-forge's gdsio_verify crashes in the loader: relocating it left a read-only segment on
    the last page of a writable one. This makes that segment writable, and changes no code."""
    image = bytearray(program.read_bytes())
    table, size, count = struct.unpack_from("<32xQ14xHH", image)
    writable_end = 0
    for header in range(table, table + size * count, size):
        kind, flags, address, length = struct.unpack_from("<II8xQ16xQ", image, header)
        if kind == _LOAD and flags == _READ and address // 4096 * 4096 < writable_end:
            struct.pack_into("<I", image, header + 4, _READ | _WRITE)
        elif kind == _LOAD and flags & _WRITE:
            writable_end = address + length
    program.unlink()  # It may be a hard link into conda's cache.
    program.write_bytes(image)
    program.chmod(0o755)


def fetch(name: str, python: str) -> Path:
    peer, abi = PEERS[name], "cpython-" + python.replace(".", "")

    def wanted(path: str) -> bool:
        kept = any(fnmatch(path, pattern) for pattern in peer.keep.split())
        dropped = any(fnmatch(path, pattern) for pattern in ["conda-meta/*", *peer.drop.split()])
        return kept and not dropped and (".cpython-" not in path or f".{abi}-" in path)

    ARCHIVES.mkdir(parents=True, exist_ok=True)
    partial = ARCHIVES / f"{name}.partial"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        if peer.conda:
            _install_conda(peer.conda.split(), folder)
        for program in folder.glob("gds/tools/gdsio_verify"):
            _repair_segments(program)
        if peer.wheels:
            _install_wheels(peer.wheels.split(), python, folder)
        with tarfile.open(partial, "w:xz", preset=2) as tar:
            for path in sorted(folder.rglob("*")):
                if not path.is_dir() and wanted(str(path.relative_to(folder))):
                    tar.add(path, path.relative_to(folder))
    return partial.rename(ARCHIVES / f"{name}.tar.xz")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PEERS)} (all)")
    parser.add_argument(
        "--python", default="{}.{}".format(*sys.version_info), help="the GPU machine's version"
    )
    parser.add_argument("--again", action="store_true", help="replace archives that exist")
    parser.add_argument("--path", action="store_true", help="unpack, and print a PYTHONPATH")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PEERS):
        parser.error(f"no peer is called {', '.join(unknown)}")
    failures, folders = 0, []
    for name in options.names or PEERS:
        try:
            if options.path:
                folders.append(str(unpacked(name)))
            elif options.again or not (ARCHIVES / f"{name}.tar.xz").exists():
                archive = fetch(name, options.python)
                print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB", flush=True)
        except (MissingPeer, subprocess.CalledProcessError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            failures += 1
    if options.path:
        print(":".join(folders))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
