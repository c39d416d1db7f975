"""The machine under test: its description, its folders, and what NVIDIA's library needs of it."""

import ctypes
import os
import platform
import resource
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / "build"
_CLONE_NEWNS = 0x20000
_MS_REC_PRIVATE = 0x4000 | 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


def file_system(folder: Path) -> str:
    """The type of the file system that holds `folder`."""
    found, depth = "unknown", 0
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount, kind, *_ = line.split()
        point = Path(mount.replace("\\040", " "))
        if folder.resolve().is_relative_to(point) and len(point.parts) >= depth:
            found, depth = kind, len(point.parts)
    return found


def disk_folder() -> Path:
    """Where test files go: GPUDIO_TEST_DIR, else the first usual place that is on ext4 or XFS."""
    if chosen := os.environ.get("GPUDIO_TEST_DIR"):
        return Path(chosen)
    usual = [path for path in (Path("/var/tmp"), Path("/tmp"), BUILD) if os.access(path, os.W_OK)]
    return next((path for path in usual if file_system(path) in ("ext4", "xfs")), usual[0])


def _check(status: int, action: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), f"cannot {action}: {os.strerror(ctypes.get_errno())}")


def cover_with_tmpfs(folder: Path) -> None:
    """Puts an empty tmpfs over `folder`, for this process and its children alone. Needs root."""
    _check(_libc.unshare(_CLONE_NEWNS), "make a mount namespace")
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_PRIVATE), None), "detach mounts")
    _check(_libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), None), "mount tmpfs")


def udev_record(folder: Path) -> Path:
    device = folder.stat().st_dev
    return Path(f"/run/udev/data/b{os.major(device)}:{os.minor(device)}")


def provide_udev_record(folder: Path) -> None:
    """NVIDIA's library refuses a volume that udev has no record of, so give it a private one."""
    record = udev_record(folder)
    if record.exists():
        return
    cover_with_tmpfs(next(parent for parent in record.parents[:3] if parent.exists()))
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(f"E:ID_FS_USAGE=filesystem\nE:ID_FS_TYPE={file_system(folder)}\n")


def allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, 65536),) * 2)
    except (ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _field(path: str, key: str) -> str:
    lines = Path(path).read_text().splitlines()
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith(key)), "")


def describe(folder: Path) -> dict[str, object]:
    device = folder.stat().st_dev
    driver = Path("/sys/module/nvidia/version")
    return {
        "cpu": _field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(int(_field("/proc/meminfo", "MemTotal").split()[0]) / 2**20),
        "kernel": platform.release(),
        "driver": driver.read_text().strip() if driver.exists() else None,
        "file_system": file_system(folder),
        "disk": Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve().name,
        "module_loaded": Path("/dev/gpudio").exists(),
        "nvidia_fs_loaded": Path("/proc/driver/nvidia-fs").exists(),
    }
