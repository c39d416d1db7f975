"""`save_archive` and `load_archive` beside `torch.save` and `torch.load`, and the CRCs."""

import errno
import gc
import io
import os
import pickle
import signal
import struct
import threading
import traceback
import weakref
import zipfile
import zlib
from random import Random

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from gpudio import _versions
from gpudio.torch import (
    FormatError,
    _archive_load,
    _frame,
    _pieces,
    checkpoint,
    load_archive,
    save_archive,
)
from objects import observed, random_object, records
from support import Moved, in_child, make_fail, needs_call_numbers, small_disk
from tensors import assert_same, bits, random


def stock_bytes(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def without_id(data):
    """An archive's bytes, with zeros for its ID and that record's two CRCs."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        info = archive.getinfo("archive/.data/serialization_id")
        text = archive.read(info)
    return data.replace(text, bytes(len(text))).replace(struct.pack("<I", info.CRC), bytes(4))


@pytest.mark.parametrize("seed", range(40))
def test_random_objects_go_both_ways(tmp_path, device, seed):
    dice = Random(seed)
    value, ours, theirs = random_object(dice, device), tmp_path / "ours", tmp_path / "theirs"
    torch.save(value, theirs)
    with Moved("write") as written:
        save_archive(value, ours, sync=False)
    assert without_id(ours.read_bytes()) == without_id(stock_bytes(value))
    assert written.host + written.gpu == ours.stat().st_size
    stored = sum(len(data) for name, (_, data) in records(ours).items() if name[:5] == "data/")
    for place in (None, "cpu", torch.device(device), {"cpu": device}, "meta"):
        expected = observed(torch.load(theirs, place))
        with Moved("read") as read:
            assert observed(load_archive(theirs, place)) == expected
        assert read.host + read.gpu == (0 if place == "meta" else stored)
        assert observed(torch.load(ours, place)) == expected
    for load in (torch.load, load_archive):
        assert observed(load(ours, mmap=True)) == observed(value)


class Summed:
    """Looks at its tensor while it is unpickled."""

    pickled = 0

    def __init__(self, tensor):
        self.tensor, self.sum = tensor, int(tensor.sum())

    def __reduce__(self):
        Summed.pickled += 1
        return Summed, (self.tensor,)


@pytest.mark.parametrize("protocol", [2, 5])
def test_code_in_a_pickle_sees_the_values(tmp_path, device, protocol):
    before, tensor = Summed.pickled, random(1 << 20, dtype=torch.uint8, device=device)
    save_archive(Summed(tensor), tmp_path / "file", pickle_protocol=protocol)
    assert Summed.pickled == before + 1
    with Moved("read") as read:
        assert load_archive(tmp_path / "file", weights_only=False).sum == tensor.sum()
    assert read.on(device) == tensor.nbytes


def test_the_reads_of_a_plain_state_dict_are_batched(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    torch.save(model.state_dict(), tmp_path / "file")
    batches, submit = [], _archive_load._native.Batch
    monkeypatch.setattr(_archive_load._native, "Batch", lambda *a: batches.append(a) or submit(*a))
    assert_same(load_archive(tmp_path / "file"), model.state_dict())
    assert len(batches) == 1


def test_weights_only_keeps_pytorchs_rules(tmp_path, monkeypatch):
    save_archive([torch.ones(3), Summed(torch.ones(2))], path := tmp_path / "file")
    with pytest.raises(pickle.UnpicklingError, match="Summed was not an allowed global"):
        load_archive(path)
    with torch.serialization.safe_globals([Summed]):
        assert load_archive(path)[1].sum == 2
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        load_archive(path, weights_only=False)


@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_tensor_and_whole_modules(tmp_path, device):
    dense = torch.arange(12.0, device=device).view(3, 4)
    value = [dense.to_sparse(), dense.to_sparse_csr(), torch.nn.Linear(4, 3, device=device)]
    value += [torch.empty(5, device="meta"), dense.clone().untyped_storage()]
    save_archive(value, tmp_path / "file")
    assert records(tmp_path / "file") == records(io.BytesIO(stock_bytes(value)))
    coo, csr, module, meta, storage = load_archive(tmp_path / "file", weights_only=False)
    assert torch.equal(coo.to_dense(), dense) and torch.equal(csr.to_dense(), dense)
    assert_same(module.state_dict(), value[2].state_dict())
    assert meta.is_meta and storage.tolist() == bits(dense).tolist()


def repacked(path, compression, **changed):
    with zipfile.ZipFile(path) as old:
        contents = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in contents.items():
            new.writestr(name, changed.get(name.partition("/")[2], data))


@pytest.mark.parametrize("kind", ["legacy", "compressed", "big-endian", "function", "release"])
def test_what_pytorch_must_read_itself(tmp_path, device, monkeypatch, kind):
    path, place = tmp_path / "file", (lambda storage, _: storage) if kind == "function" else None
    tensors = {"a": torch.arange(5000, device=device)}
    torch.save(tensors, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "compressed":
        repacked(path, zipfile.ZIP_DEFLATED)
    if kind == "big-endian":
        repacked(path, zipfile.ZIP_STORED, byteorder=b"big")
    if kind == "release":
        monkeypatch.setitem(_versions.KNOWN, "torch", ((1, 0), (1, 1)))
    with Moved("read") as read:
        loaded = load_archive(path, place, weights_only=False)
    assert observed(loaded) == observed(torch.load(path, place, weights_only=False))
    assert read.host + read.gpu == 0


@pytest.mark.parametrize(
    "fault", ["missing", "empty", "cut", "short record", "overrun", "no such GPU"]
)
def test_a_load_fails_as_pytorchs_does(tmp_path, fault):
    path, place = tmp_path / "file", "cuda:99" if fault == "no such GPU" else None
    if fault != "missing":
        torch.save([torch.ones(5000)], path)
    if fault in ("empty", "cut"):
        os.truncate(path, 9000 if fault == "cut" else 0)
    if fault == "short record":
        repacked(path, zipfile.ZIP_STORED, **{"data/0": bytes(100)})
    if fault == "overrun":
        pickled = records(path)["data.pkl"][1].replace(b"K\x00M\x88\x13", b"K\x09M\x88\x13")
        repacked(path, zipfile.ZIP_STORED, **{"data.pkl": pickled})
    with pytest.raises((OSError, EOFError, RuntimeError, pickle.UnpicklingError)) as theirs:
        torch.load(path, place)
    with pytest.raises(theirs.type) as ours:
        load_archive(path, place)
    assert str(ours.value).splitlines()[:1] == str(theirs.value).splitlines()[:1]
    assert str(path) in "".join(traceback.format_exception_only(ours.value))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (
            safetensors.torch.save({"a": torch.ones(3)}),
            "a safetensors file, .* load_file",
        ),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "download the model again"),
    ],
    ids=["safetensors", "pointer", "page"],
)
def test_a_file_of_another_kind_is_named_as_such(tmp_path, content, advice):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(FormatError, match=advice):
        load_archive(tmp_path / "model.pt")


def test_a_failed_save_names_the_file_and_leaves_the_old_one(tmp_path):
    with small_disk(tmp_path, 1 << 20):
        save_archive("old", tmp_path / "file")
        with pytest.raises(OSError, match=str(tmp_path / "file")) as error:
            save_archive(random(1 << 20), tmp_path / "file")
        assert error.value.errno == errno.ENOSPC
        with pytest.raises(TypeError, match="cannot pickle"):
            save_archive(threading.Lock(), tmp_path / "file")
        assert load_archive(tmp_path / "file") == "old" and os.listdir(tmp_path) == ["file"]


def test_nothing_is_held_after_a_save_or_a_load(tmp_path):
    save_archive(torch.ones(9), tmp_path / "file")
    gc.disable()
    try:
        descriptors, tensor = len(os.listdir("/proc/self/fd")), torch.ones(1 << 23)
        save_archive(tensor, tmp_path / "file", sync=False)
        loaded = load_archive(tmp_path / "file")
        storages = [weakref.ref(one.untyped_storage()) for one in (tensor, loaded)]
        del tensor, loaded
        assert [storage() is None for storage in storages] == [True, True]
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    finally:
        gc.enable()


def test_the_frame_of_an_archive_beyond_4_gib(tmp_path):
    sizes, sink = [5 << 30, 100], _frame.Sink()
    with torch.serialization.skip_data():
        torch.save([torch.empty(size, dtype=torch.uint8) for size in sizes], sink)
    frame, crcs = _frame.Frame(sink, sizes), [0x12345678, zlib.crc32(bytes(100))]
    with open(tmp_path / "sparse", "wb") as file:
        file.write(frame.head)
        for number, size in enumerate(sizes):
            file.seek(size, os.SEEK_CUR)
            file.write(frame.gap(number, crcs[number]))
        file.write(frame.end(crcs))
        assert file.tell() == frame.size
    with zipfile.ZipFile(tmp_path / "sparse") as archive:
        assert [archive.getinfo(f"archive/data/{n}").CRC for n in (0, 1)] == crcs
        assert archive.read("archive/data/1") == bytes(100)


def checkpoint_records(folder):
    found = {}
    for index, place in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        data = (folder / place.relative_path).read_bytes()[place.offset :][: place.length]
        found[index.fqn] = records(io.BytesIO(data))
    return found


def save_checkpoints(folder, device):
    """Saves a state with both writers, and checks that the archives' records are equal."""
    state = {str(n): random(n, device=device) for n in (1, 1000, 3_000_001)}
    state["step"] = 3
    dcp.save(state, storage_writer=checkpoint.FileSystemWriter(folder / "ours"))
    on_cpu = {name: one.cpu() if name != "step" else one for name, one in state.items()}
    dcp.save(on_cpu, storage_writer=dcp.FileSystemWriter(folder / "theirs", sync_files=False))
    assert checkpoint_records(folder / "ours") == checkpoint_records(folder / "theirs")


def test_checkpoints_have_true_crcs(tmp_path, device):
    save_checkpoints(tmp_path, device)


def test_a_signal_handler_saves_its_data_during_any_save(tmp_path, monkeypatch):
    saved, seek = [], _frame.Sink.seek
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(stock_bytes(torch.ones(9))))
    monkeypatch.setattr(
        _frame.Sink, "seek", lambda *a: signal.raise_signal(signal.SIGUSR1) or seek(*a)
    )
    _frame._frame_of_tensor.cache_clear()
    try:
        save_archive(torch.ones(5), tmp_path / "file")
        during_archive = len(saved)
        save_checkpoints(tmp_path, "cpu")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert 0 < during_archive < len(saved)
    assert all(torch.load(io.BytesIO(data)).sum() == 9 for data in saved)


@pytest.mark.parametrize("change", ["wrapped", "another frame"])
def test_pytorch_writes_what_gpudio_cannot_frame(tmp_path, device, monkeypatch, change):
    if change == "wrapped":
        inner = torch.serialization._save
        monkeypatch.setattr(torch.serialization, "_save", lambda *arguments: inner(*arguments))
    else:
        monkeypatch.setattr(_frame, "_DESCRIPTOR", b"none")
        monkeypatch.setattr(_frame, "_frame_of_tensor", _frame._frame_of_tensor.__wrapped__)
    with Moved("write") as written:
        save_archive(value := [random(1000, device=device)], tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == stock_bytes(value) and not written.on(device)
    save_checkpoints(tmp_path, device)


@needs_call_numbers
def test_an_append_only_file_gets_true_crcs_too(tmp_path):
    def save():
        make_fail(["ftruncate"])
        save_checkpoints(tmp_path, "cpu")
        value = [random(5_000_000), torch.empty(0), random(3)]
        save_archive(value, tmp_path / "file")
        assert without_id((tmp_path / "file").read_bytes()) == without_id(stock_bytes(value))

    assert in_child(save) == 0


def test_pytorchs_option_turns_the_crcs_off(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_archive(value := [random(100), random(7)], tmp_path / "file")
        assert (tmp_path / "file").read_bytes() == stock_bytes(value)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("way", ["threads", "no threads", "through the buffer"])
def test_crcs_of_pieces_are_zlibs(device, monkeypatch, way):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_pieces, "_CHUNK_BYTES", 1000)
    if way == "no threads":
        monkeypatch.setattr(threading.Thread, "start", refuse)
    if way == "through the buffer" and device == "cpu":
        monkeypatch.setattr(_pieces._Window, "addresses", _pieces._Window.copy)
    dice = Random(0)
    tensors = [
        random(size, dtype=torch.uint8, device=dice.choice([device, "cpu"]))
        for size in dice.choices([0, 1, 7, 999, 1000, 1001, 54321], k=60)
    ]
    assert _pieces.crc32s(tensors) == [zlib.crc32(one.cpu().numpy()) for one in tensors]


def test_a_failure_on_one_thread_ends_the_visit():
    def visit(pieces, _):
        if pieces[0].start:
            raise MemoryError

    with pytest.raises(MemoryError):
        _pieces.visit_pieces([torch.empty(1 << 25, dtype=torch.uint8)], visit)
    assert "gpudio-pieces" not in [thread.name for thread in threading.enumerate()]
