"""Makes a guest's initramfs, runs the guest, and collects its output and exit status."""

import re
import selectors
import shlex
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import root
from .cache import HERE
from .kernel import Kernel
from .machine import Machine

# The initramfs loads these modules. crc32c_generic is listed because up to 6.12 ext4 asks for it by
# name at run time, and the initramfs has no modprobe.
BOOT_MODULES = """
virtio_pci virtio_console virtio_blk crc32c_generic ext4 overlay 9pnet_virtio 9p
""".split()

# Lock-up detectors are off: a busy host trips them, and the timeout catches a real hang.
COMMAND_LINE = """
console=ttyS0 loglevel=5 panic=-1 oops=panic printk.devkmsg=on intel_iommu=on
nokaslr nowatchdog no_timer_check rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable cryptomgr.notests
sysrq_always_enabled init_on_alloc=0 memhp_default_state=offline
""".split()

# A console line that matches this fails the run. The warning about hw-vuln is left out: with
# mitigations on, the kernel always warns that the emulated CPU lacks microcode.
TROUBLE = re.compile(
    r"WARNING:(?! See \S+/hw-vuln/)|BUG:|kernel BUG|Oops|Kernel panic|UBSAN:"
    r"|rust_kernel: panicked|unreferenced object"
    r"|INFO: task .* blocked|INFO: trying to register non-static key"
)
# The kernel's taint flags for a machine check, a bad page, an oops and a warning.
TROUBLE_TAINT = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 9

Settings = Mapping[str, str | Sequence[str]]


def initramfs(kernel: Kernel, settings: Settings, environment: Mapping[str, str]) -> bytes:
    """Returns the guest's initramfs. `init` gets the settings as shell variables."""
    script = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    for name, value in settings.items():
        text = shlex.quote(value) if isinstance(value, str) else f"({shlex.join(value)})"
        script.append(f"{name}={text}")
    files = {
        "init": (HERE / "initramfs").read_bytes(),
        "bin/busybox": (root.tree() / "usr/bin/busybox").read_bytes(),
        "lab/init": (HERE / "init").read_bytes(),
        "lab/settings": "\n".join(script).encode(errors="surrogateescape"),
    }
    for index, module in enumerate(_boot_modules(kernel)):
        files[f"modules/{index:02}-{module.name}"] = module.read_bytes()
    entries = [(name, stat.S_IFDIR, b"") for name in ("bin", "lab", "modules")]
    entries += [(name, stat.S_IFREG, data) for name, data in files.items()]
    return b"".join(_cpio(*entry) for entry in [*entries, ("TRAILER!!!", 0, b"")])


def _boot_modules(kernel: Kernel) -> list[Path]:
    """Returns the boot modules that are not built in, each after the modules that it needs."""
    folder = kernel.modules / kernel.release
    table = folder / "modules.dep"
    ordered: list[str] = []
    for line in table.read_text().splitlines() if table.exists() else []:
        module, _, needs = line.partition(":")
        if Path(module).stem in BOOT_MODULES:
            ordered += [*reversed(needs.split()), module]
    return [folder / module for module in dict.fromkeys(ordered)]


def _cpio(name: str, kind: int, data: bytes) -> bytes:
    """Returns one entry of a cpio archive in the "newc" format, which the kernel unpacks."""
    fields = [0, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0]
    header = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
    return header + bytes(-len(header) % 4) + data + bytes(-len(data) % 4)


@dataclass
class Outcome:
    status: int | None = None
    """The command's exit status, if the guest lived to report it."""
    tainted: int = 0
    timed_out: bool = False


def run(machine: Machine, timeout: float | None) -> Outcome:
    """Runs QEMU, passing the command's output on, until the guest reports or the time is up."""
    pairs = {name: socket.socketpair() for name in ("stdout", "stderr", "control")}
    for name, (_, theirs) in pairs.items():
        machine.add("-chardev", f"socket,id={name},fd={theirs.fileno()}")
        machine.device(f"virtserialport,chardev={name},name={name}")
    share = root.tree() / "usr/share"
    # QEMU must not outlive this process, however that ends.
    command = ["setpriv", "--pdeathsig", "KILL", *root.program("usr/bin/qemu-system-x86_64")]
    command += ["-L", str(share / "qemu"), "-L", str(share / "seabios"), *machine.arguments]
    qemu = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL if timeout else None,
        pass_fds=[theirs.fileno() for _, theirs in pairs.values()],
    )
    for _, theirs in pairs.values():
        theirs.close()
    try:
        return _relay({name: ours for name, (ours, _) in pairs.items()}, qemu, timeout)
    finally:
        qemu.kill()
        qemu.wait()


def _relay(
    ports: dict[str, socket.socket], qemu: "subprocess.Popen[bytes]", timeout: float | None
) -> Outcome:
    """Copies the guest's output to ours until QEMU ends, and reads the outcome from `control`."""
    outcome = Outcome()
    deadline = time.monotonic() + timeout if timeout else None
    selector = selectors.DefaultSelector()
    selector.register(ports["stdout"], selectors.EVENT_READ, sys.stdout.buffer)
    selector.register(ports["stderr"], selectors.EVENT_READ, sys.stderr.buffer)
    selector.register(ports["control"], selectors.EVENT_READ)
    while selector.get_map():
        if deadline and time.monotonic() >= deadline:
            if outcome.timed_out:
                break
            outcome.timed_out = True
            # This asks the guest to print its blocked tasks, for which it gets three seconds.
            ports["control"].sendall(b"\n")
            deadline = time.monotonic() + 3
        for key, _ in selector.select(deadline and deadline - time.monotonic()):
            assert isinstance(key.fileobj, socket.socket)
            try:
                data = key.fileobj.recv(1 << 16)
            except ConnectionResetError:
                data = b""
            if not data:
                selector.unregister(key.fileobj)
            elif key.data:
                key.data.write(data)
                key.data.flush()
            else:
                outcome.status, outcome.tainted = map(int, data.split())
                qemu.kill()
    return outcome
