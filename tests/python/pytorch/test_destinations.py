"""Where a save may go: permissions, file systems that lack calls, URLs, and older saves."""

import errno
import os
import shutil
import signal
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpudio.torch import (
    _atomic_file,
    _markers,
    _writer,
    checkpoint,
    load_file,
    save_file,
    save_sharded,
)
from savers import SAVERS, SUCCESSIONS, assert_only, state
from support import SYSTEM_CALLS, in_child, make_fail, needs_call_numbers, python
from tensors import assert_same
from torch.distributed.checkpoint._extension import StreamTransformExtension

every_saver = pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
ACL = "system.posix_acl_access"


def permissions(folder):
    statuses = [path.stat() for path in folder.iterdir()]
    return {(status.st_mode & 0o777, status.st_uid, status.st_gid) for status in statuses}


@pytest.mark.parametrize("mode", [0o600, 0o666])
@pytest.mark.parametrize("names", SUCCESSIONS, ids="-".join)
def test_a_save_keeps_mode_owner_and_group(tmp_path, names, mode):
    SAVERS[names[0]].save(tmp_path, 1)
    owners = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in tmp_path.iterdir():
        os.chown(path, *owners)
        path.chmod(mode)
    SAVERS[names[1]].save(tmp_path, 2)
    assert permissions(tmp_path) == {(mode, *owners)}


@every_saver
def test_a_save_keeps_the_access_list(tmp_path, saver):
    nobody = 0xFFFF_FFFF
    entries = [(1, 6, nobody), (2, 4, 1234), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    saver.save(tmp_path, 1)
    try:
        for path in tmp_path.iterdir():
            os.setxattr(path, ACL, acl)
    except OSError as error:
        pytest.skip(f"cannot set an access list: {error}")
    saver.save(tmp_path, 2)
    assert {os.getxattr(path, ACL) for path in tmp_path.iterdir()} == {acl}


def as_user(folder, work):
    def child():
        os.chroot(folder)  # The user may not enter pytest's folders.
        os.setgroups([])
        os.setgid(1234)
        os.setuid(1234)
        work(Path("/"))

    folder.chmod(0o777)
    assert in_child(child) == 0


@needs_root
def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(tmp_path):
    SAVERS["sharded"].save(tmp_path, 1)
    for path in tmp_path.iterdir():
        path.chmod(0o664)
    as_user(tmp_path, lambda folder: SAVERS["sharded"].save(folder, 2))
    assert permissions(tmp_path) == {(0o644, 1234, 1234)}


@needs_root
def test_a_write_protected_checkpoint_stays(tmp_path):
    def work(folder):
        with pytest.raises(dcp.CheckpointException, match="write-protected"):
            SAVERS["collective"].save(folder, 2)

    SAVERS["collective"].save(tmp_path, 1)
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    as_user(tmp_path, work)
    assert_only(SAVERS["collective"], tmp_path, 1)


def test_stream_extensions_get_atomic_saves_and_permissions_too(tmp_path):
    class Unchanged(StreamTransformExtension):
        registry_name = staticmethod(lambda: "unchanged")
        from_descriptor = staticmethod(lambda _: Unchanged())
        get_descriptor = staticmethod(lambda: "unchanged/1")
        transform_to = transform_from = staticmethod(lambda stream: stream)

    for step in (1, 2):
        for path in tmp_path.iterdir():
            path.chmod(0o600)
        writer = checkpoint.FileSystemWriter(tmp_path, thread_count=2, _extensions=[Unchanged()])
        dcp.save(state(step), storage_writer=writer)
    reader, loaded = checkpoint.FileSystemReader(tmp_path), state(0)
    reader.transforms.extension_registry.register(Unchanged)
    dcp.load(loaded, storage_reader=reader)
    assert_same(loaded, state(2))
    assert len(os.listdir(tmp_path)) == 3 and {p[0] for p in permissions(tmp_path)} == {0o600}


OPTIONAL = sorted(SYSTEM_CALLS.keys() - {"close", "unlink"})


@needs_call_numbers
@every_saver
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP], ids=errno.errorcode.get)
@pytest.mark.parametrize("calls", [["ftruncate"], ["link"], OPTIONAL], ids=len)
def test_a_file_system_that_lacks_calls(tmp_path, saver, calls, code):
    def child():
        make_fail(calls, code)
        for step in (1, 2):
            saver.save(tmp_path, step)

    assert in_child(child) == 0
    assert_only(saver, tmp_path, 2)


@needs_call_numbers
@every_saver
def test_a_file_system_that_removes_nothing(tmp_path, saver):
    def child():
        make_fail(["unlink"], errno.EPERM)
        for step in (1, 2):
            saver.save(tmp_path, step)

    assert in_child(child) == 0 and saver.load(tmp_path) == 2


@every_saver
def test_a_file_system_that_neither_removes_nor_renames_fails_every_save(tmp_path, saver):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "not here")

    def child():
        signal.alarm(60)
        _markers._LOCK_TIMEOUT_SECONDS = 0.5
        os.unlink = os.rename = os.replace = refuse
        for step in (2, 3):
            with pytest.raises((PermissionError, dcp.CheckpointException)):
                saver.save(tmp_path, step)

    saver.save(tmp_path, 1)
    assert in_child(child) == 0 and saver.load(tmp_path) == 1


@every_saver
def test_a_file_system_that_only_appends_and_never_renames_over(
    tmp_path, monkeypatch, device, saver
):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not here")

    def rename(source, target):
        if os.path.exists(target):
            raise FileExistsError(errno.EEXIST, "not here")
        os.rename(source, target)

    def open_to_append(path, flags, *arguments, real=os.open, **options):
        if os.fsdecode(path).startswith(str(tmp_path)):
            flags = refuse() if flags & os.O_RDWR else flags | os.O_APPEND
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(_writer, "_APPEND_BYTES", 5000)
    for name, call in {"ftruncate": refuse, "replace": rename, "open": open_to_append}.items():
        monkeypatch.setattr(os, name, call)
    for step in (1, 2):
        saver.save(tmp_path, step, device)
    assert_only(saver, tmp_path, 2)


@needs_call_numbers
@every_saver
def test_an_error_at_close_fails_the_save(tmp_path, saver):
    def child():
        close = _atomic_file.AtomicFile.close

        def refused(output, **options):
            make_fail(["close"], errno.EDQUOT, output.file.fileno())
            close(output, **options)

        _atomic_file.AtomicFile.close = refused
        with pytest.raises((OSError, dcp.CheckpointException), match="quota"):
            saver.save(tmp_path, 2)

    saver.save(tmp_path, 1)
    assert in_child(child) == 0
    assert_only(saver, tmp_path, 1)


@pytest.mark.parametrize("url", ["memory://b/x", Path("memory://b/x"), "simplecache::memory://b/x"])
@pytest.mark.parametrize(
    "use",
    [
        lambda url: save_file(state(1), url),
        lambda url: save_sharded(state(1), url),
        load_file,
        checkpoint.FileSystemWriter,
        checkpoint.FileSystemReader,
        lambda url: dcp.save({}, checkpoint_id=url, storage_writer=checkpoint.FileSystemWriter("")),
        lambda url: dcp.load({}, checkpoint_id=url, storage_reader=checkpoint.FileSystemReader("")),
    ],
)
def test_a_url_is_refused(tmp_path, monkeypatch, use, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        use(url)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["{}/memory:/b", "run 12:30/x", "step:1"])
def test_a_colon_does_not_make_a_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    name = name.format(tmp_path)
    save_sharded(state(1), name)
    dcp.save(state(1), storage_writer=checkpoint.FileSystemWriter(name))
    assert (
        SAVERS["sharded"].load(tmp_path / name) == SAVERS["collective"].load(tmp_path / name) == 1
    )


def test_an_unsupported_pytorch_is_refused_at_import():
    code = (
        "import torch\n"
        "version, torch.__version__ = torch.__version__, '2.9.1+cu128'\n"
        "try: import gpudio.torch\n"
        "except ImportError as error: print(error)\n"
        "torch.__version__ = version\n"
        "import torch.distributed.checkpoint as dcp\n"
        "del dcp.filesystem._StoragePrefix\n"
        "import gpudio.torch.checkpoint\n"
    )
    result = python(code)
    assert "needs PyTorch 2.10 or later, but this is 2.9.1" in result.stdout
    assert "ImportError: gpudio cannot extend" in result.stderr


@pytest.mark.parametrize("name", ["sharded", "collective", "per_rank"])
def test_what_the_first_release_saved_loads_and_is_replaced(tmp_path, name):
    """Each folder holds the second of two saves, so its file names bear that release's tags."""
    folder = shutil.copytree(Path(__file__).with_name("saved_by_0.1.0") / name, tmp_path / name)
    expected = {"a": torch.arange(1.0, 7).view(2, 3), "b": torch.arange(1, 5, dtype=torch.int16)}
    if name == "sharded":
        loaded = load_file(folder)
    else:
        loaded = {key: torch.zeros_like(tensor) for key, tensor in expected.items()}
        dcp.load(loaded, storage_reader=checkpoint.FileSystemReader(folder))
    assert_same(loaded, expected)
    SAVERS[name].save(folder, 2)
    assert_only(SAVERS[name], folder, 2)
