"""The RPM packages in dist/ install side by side, work, and leave nothing behind.

They go into an empty root without their scripts, so DKMS does not run; `make test-deb` covers that.
"""

import subprocess

from lab.cache import CHECKOUT


def output(*command):
    return subprocess.check_output(command, text=True)


def test_install_and_erase(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    version = output(CHECKOUT / "scripts/package/version").strip()
    names = ["gpudio", "gpudio-libcufile", "gpudio-dkms"]
    packages = [CHECKOUT / f"dist/{name}-{version}-1.x86_64.rpm" for name in names]
    rpm = ["unshare", "--map-root-user", "rpm", "--root", root, "--nodeps", "--noscripts"]

    assert "libcufile.so" not in output("rpm", "-qp", "--provides", *packages)
    needs = output("rpm", "-qp", "--requires", packages[2]).split()
    assert {"dkms", "gcc", "make"} <= set(needs) and not [need for need in needs if "rust" in need]

    output(*rpm, "--install", *packages)
    maps = output(root / "usr/bin/gpudio", "run", "--", "cat", "/proc/self/maps")
    assert f"{root}/usr/lib/gpudio/libcufile.so.0" in maps
    assert (root / "usr/lib/systemd/system/gpudio-watch.service").is_file()
    assert (root / "usr/lib/udev/rules.d/61-gpudio-watch.rules").is_file()
    kmod = root / f"usr/src/gpudio-{version}/kmod"
    built = CHECKOUT / "build/module-object/rust.o_shipped"
    assert (kmod / "rust.o_shipped").read_bytes() == built.read_bytes()
    assert (kmod / "rust.fingerprint").read_text() == output(kmod / "sys/portable/fingerprint")

    output(*rpm, "--erase", *names)
    assert not list(root.rglob("*gpudio*"))
