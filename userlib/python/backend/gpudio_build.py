"""The PEP 517 build backend: it wraps maturin's, and adds the command and `libcufile.so.0`.

With the config setting `manylinux=2.28`, zig links everything against that version of glibc.
Without it, the wheel suits only systems like the one that builds it.

To cross-compile, set `CARGO_BUILD_TARGET`, and set `CC` to a compiler for that target.
"""

import json
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

# maturin packs this folder into the wheel: pyproject.toml names it as `data`.
_DATA = Path("build/wheel-data")
_Settings = dict[str, Any] | None


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:
    """Returns the extra build requirements. Only a manylinux wheel has any."""
    return ["cargo-zigbuild", "ziglang"] if _glibc(config_settings) else []


def build_wheel(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds the wheel in `wheel_directory`, and returns its file name."""
    if shutil.which("cargo") is None:
        raise SystemExit("Building gpudio needs Rust 1.85 or later, with cargo on PATH.")
    glibc = _glibc(config_settings)
    _stage(_build_programs(glibc))
    settings = dict(config_settings or {})
    if glibc:
        tag = f"manylinux_{glibc.replace('.', '_')}"
        settings["maturin.build-args"] = f"--zig --compatibility {tag}"
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: _Settings = None) -> str:
    """Packs the last commit as a source archive, and returns its file name.

    maturin's own archive would lack the sources of the command and the library.
    """
    packages = json.loads(_output("cargo", "metadata", "--no-deps", "--format-version=1"))
    version = next(p["version"] for p in packages["packages"] if p["name"] == "gpudio-python")
    stem = f"gpudio-{version}"
    info = f"{stem}/PKG-INFO:Metadata-Version: 2.1\nName: gpudio\nVersion: {version}\n"
    archive = Path(sdist_directory, f"{stem}.tar.gz")
    options = [f"--add-virtual-file={info}", f"--prefix={stem}/", f"--output={archive}"]
    _output("git", "archive", *options, "HEAD")
    return archive.name


def _glibc(settings: _Settings) -> str | None:
    """Returns the glibc version that the `manylinux` setting asks for, if any."""
    return (settings or {}).get("manylinux")


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _build_programs(glibc: str | None) -> dict[str, Path]:
    """Builds the command and the library, and returns all that cargo made, by file name."""
    build = ["cargo", "build"]
    if glibc:
        target = os.environ.get("CARGO_BUILD_TARGET") or f"{platform.machine()}-unknown-linux-gnu"
        build = ["cargo-zigbuild", "zigbuild", "--target", f"{target}.{glibc}"]
    options = ["--release", "--locked", "--message-format=json-render-diagnostics"]
    report = _output(*build, *options, "-p", "gpudio-tools", "-p", "gpudio-cufile")
    messages = [json.loads(line) for line in report.splitlines() if line.startswith("{")]
    return {Path(file).name: Path(file) for m in messages for file in m.get("filenames", ())}


def _stage(built: dict[str, Path]) -> None:
    """Lays out the files that pip installs in PREFIX/bin and PREFIX/lib/gpudio."""
    shutil.rmtree(_DATA, ignore_errors=True)
    scripts, libraries = _DATA / "scripts", _DATA / "data/lib/gpudio"
    scripts.mkdir(parents=True)
    libraries.mkdir(parents=True)
    shutil.copy(built["gpudio"], scripts)
    startup = Path("userlib/python/package/gpudio/_switch/startup")
    shutil.copytree(startup, libraries / startup.name, ignore=shutil.ignore_patterns("__pycache__"))
    library = shutil.copy(built["libcufile.so"], libraries / "libcufile.so.0")
    # Some clients open the name libcufile.so. A wheel cannot hold a symbolic link, and a copy would
    # load as a second instance. So that name is an empty library that depends on the real one,
    # through which the same symbols resolve.
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-shared", "-nostdlib", "-Wl,--no-as-needed", "-Wl,-rpath,$ORIGIN"]
    _output(*compiler, *flags, "-o", str(libraries / "libcufile.so"), str(library))
