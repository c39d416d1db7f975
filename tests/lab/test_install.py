"""`make install` gives a working copy beside NVIDIA's, and `make uninstall` removes only that."""

import os
import subprocess

from lab.cache import CHECKOUT

THEIRS = ["lib/libcufile.so.0", "include/cufile.h", "bin/gdsio", "lib/pkgconfig/cufile.pc"]


def output(*command, **environment):
    return subprocess.check_output(command, cwd=CHECKOUT, env=os.environ | environment, text=True)


def files(folder):
    return {path for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def test_install_and_uninstall(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("install")
    stage = tmp_path / "a stage"
    prefix = stage / "opt/gpu"
    for name in THEIRS:
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text("theirs")
    before = files(stage)
    make = ["make", "-o", "all", f"DESTDIR={stage}", "PREFIX=/opt/gpu"]

    output(*make, "install")
    output(*make, "install")
    assert all(path.read_text() == "theirs" for path in before)
    assert all(path.exists() for path in files(stage))
    unit = (prefix / "lib/systemd/system/gpudio-enable.service").read_text()
    assert "ExecStart=/opt/gpu/bin/gpudio enable --saved" in unit
    unit = (prefix / "lib/systemd/system/gpudio-watch.service").read_text()
    assert "ExecStart=/opt/gpu/bin/gpudio watch" in unit
    assert "gpudio-watch.service" in (prefix / "lib/udev/rules.d/61-gpudio-watch.rules").read_text()
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = output("pkg-config", "--cflags", "--libs", "gpudio-cufile", **search)
    assert {"-I/opt/gpu/include/gpudio", "-L/opt/gpu/lib/gpudio", "-lcufile"} <= set(flags.split())

    # The dynamic loader splits LD_PRELOAD at spaces.
    moved = prefix.rename(tmp_path / "moved")
    standin = {"LD_LIBRARY_PATH": str(CHECKOUT / "build/standin")}
    maps = output(moved / "bin/gpudio", "run", "--", "cat", "/proc/self/maps", **standin)
    assert f"{moved}/lib/gpudio/libcufile.so.0" in maps
    path = output(moved / "bin/gpudio", "run", "--accelerate", "printenv", "PYTHONPATH")
    assert path.startswith(f"{moved}/lib/gpudio/startup")
    output(moved / "bin/gpudio", "cp", "Cargo.lock", tmp_path / "copy", **standin)
    assert (tmp_path / "copy").read_bytes() == (CHECKOUT / "Cargo.lock").read_bytes()
    moved.rename(prefix)

    output(*make, "uninstall")
    assert files(stage) == before
    assert not list(stage.rglob("*gpudio*"))
