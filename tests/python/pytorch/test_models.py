"""`load_file`, `save_file` and `save_sharded`, against safetensors itself."""

import errno
import json
import os
import resource
import zipfile
from random import Random

import numpy as np
import pytest
import safetensors
import safetensors.torch as reference
import torch
from gpudio._file import open_native
from gpudio.torch import (
    FormatError,
    Shard,
    _atomic_file,
    _reader,
    load_file,
    save_file,
    save_sharded,
)
from support import Moved, in_child, python, small_disk
from tensors import assert_same, random, total

DTYPES = [dtype for dtype in reference._SIZE if dtype is not None]


def model(device="cpu", seed=0):
    tensors = {f"layer.{n}": random(40 + n, 257, device=device, seed=seed) for n in range(6)}
    return tensors | {"bias": random(3, dtype=torch.bfloat16, device=device, seed=seed)}


def raw_file(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_every_dtype_gives_the_file_that_safetensors_gives(tmp_path, device):
    tensors = {str(dtype): random(5, 7, dtype=dtype, device=device) for dtype in DTYPES}
    tensors["scalar"] = random(device=device)
    tensors["empty"] = random(0, 3, device=device)
    tensors['odd "name"\n名'] = torch.nn.Parameter(random(1 << 20, device=device))
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    with Moved("write") as written:
        save_file(tensors, ours, {"format": "pt"})
    reference.save_file(tensors, theirs, {"format": "pt"})
    assert ours.read_bytes() == theirs.read_bytes()
    with Moved("read") as read:
        loaded = load_file(theirs, device)
    assert_same(loaded, tensors)
    assert_same(loaded, reference.load_file(ours))
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert read.on(device) == total(tensors) <= written.on(device)


def test_distilgpt2(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    expected = reference.load_file(path)
    with Moved("read") as read:
        loaded = load_file(path)
    assert_same(loaded, expected)
    assert list(loaded) == list(expected)
    assert read.host == total(expected) > 300e6
    save_file(loaded, tmp_path / "saved", {"format": "pt"}, sync=False)
    assert_same(reference.load_file(tmp_path / "saved"), expected)
    (tmp_path / "saved").unlink()


def test_unaligned_tensors(tmp_path, device):
    wide = random(300, 301, dtype=torch.float64)
    header = {"a": entry("U8", [3], 0, 3), "b": entry("F64", [300, 301], 3, 3 + wide.nbytes)}
    text = json.dumps(header).encode().ljust(202)
    path = raw_file(tmp_path / "m", text, b"abc" + wide.numpy().tobytes())
    first = torch.tensor(list(b"abc"), dtype=torch.uint8)
    assert_same(load_file(path, device), {"a": first, "b": wide})
    column = load_file(path, device, keys=["b"], slices={"b": np.s_[:, 7]})
    assert_same(column, {"b": wide[:, 7]})


def test_no_tensors(tmp_path):
    save_file({}, tmp_path / "m")
    assert load_file(tmp_path / "m") == reference.load_file(tmp_path / "m") == {}


def test_only_the_chosen_tensors_are_read(tmp_path, device):
    tensors = model()
    reference.save_file(tensors, tmp_path / "m")
    wanted = {name: tensors[name] for name in ("layer.1", "bias")}
    for keys in (iter(wanted), wanted.__contains__):
        with Moved("read") as read:
            assert_same(load_file(tmp_path / "m", device, keys=keys), wanted)
        assert read.on(device) == total(wanted)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_shards_are_chunks(tmp_path, device, dim):
    whole = random(9, 5, 33, dtype=torch.float8_e4m3fn)
    reference.save_file({"w": whole}, tmp_path / "m")
    chunks = [*whole.view(torch.uint8).chunk(4, dim), whole.narrow(dim, 0, 0)]
    for rank in range(4):
        loaded = load_file(tmp_path / "m", device, slices={"w": Shard(dim, rank, 4)})
        assert_same(loaded, {"w": chunks[rank].view(whole.dtype)})
        assert loaded["w"].untyped_storage().nbytes() == loaded["w"].nbytes


def test_a_rank_reads_only_its_rows_and_its_long_runs(tmp_path, device):
    tensors = {"rows": random(1000, 100), "runs": random(3, 1 << 18)}
    reference.save_file(tensors, tmp_path / "m")
    expected = {"rows": tensors["rows"][250:500], "runs": tensors["runs"].chunk(4, 1)[1]}
    with Moved("read") as read:
        loaded = load_file(
            tmp_path / "m", device, slices=lambda _, shape: Shard(int(shape[0] == 3), 1, 4)
        )
    assert_same(loaded, expected)
    assert read.on(device) == total(expected)


def test_random_slices_through_little_scratch_memory(tmp_path, device, monkeypatch):
    monkeypatch.setattr(_reader, "_SCRATCH_BYTES", 1024)
    monkeypatch.setattr(_reader, "_MAX_CLOSE_STRIDE", 16)
    monkeypatch.setattr(_reader, "_MAX_BATCH_BYTES", 100)
    dice = Random(1)
    tensors, slices = {}, {}
    for name in map(str, range(100)):
        shape = [dice.randint(1, 14) for _ in range(dice.randint(1, 4))]
        tensors[name] = random(*shape, dtype=dice.choice([torch.int8, torch.half, torch.cfloat]))
        slices[name] = tuple(
            dice.choice([dice.randrange(n), slice(None), slice(dice.randrange(n), n, 1 + n % 3)])
            for n in shape
        )
    reference.save_file(tensors, tmp_path / "m")
    expected = {name: tensors[name][part] for name, part in slices.items()}
    assert_same(load_file(tmp_path / "m", device, slices=slices), expected)


def test_any_stored_layout_reaches_any_target(tmp_path, device, monkeypatch):
    monkeypatch.setattr(_reader, "_SCRATCH_BYTES", 1024)
    dice, storage, path = Random(2), torch.arange(30_000, dtype=torch.int32), tmp_path / "storage"
    storage.numpy().tofile(path)
    file, pairs = open_native(path, os.O_RDONLY), []
    with _reader.Reader() as reader:
        for _ in range(300):
            shape = [dice.randint(1, 9) for _ in range(dice.randint(0, 4))]
            strides = [dice.choice([0, 1, 1, 2, 9, 17, 81, dice.randrange(700)]) for _ in shape]
            view = (shape, strides, dice.randrange(99))
            dtype = dice.choice([torch.int32, torch.int32, torch.float64])
            target = torch.zeros(shape, dtype=dtype, device=device)
            target = target.mT.contiguous().mT if len(shape) == 3 else target
            reader.read(_reader.Stored(file, path, 0, storage.to("meta").as_strided(*view)), target)
            pairs.append((target, storage.as_strided(*view)))
    assert all(torch.equal(target.cpu().int(), expected) for target, expected in pairs)


def test_with_a_forced_route_columns_are_read_with_their_gaps(tmp_path):
    reference.save_file({"w": random(2000, 512)}, tmp_path / "m")
    code = """if True:
        import sys, gpudio.torch
        gpudio.torch.load_file(sys.argv[1], slices={"w": gpudio.torch.Shard(1, 3, 8)})
        print(gpudio.stats()["read"]["routes"]["host"]["bytes"])"""
    assert int(python(code, tmp_path / "m", GPUDIO_ROUTE="relay").stdout) > 1999 * 512


def test_columns_are_read_without_their_gaps(tmp_path, device):
    whole = random(2000, 512)
    reference.save_file({"w": whole}, tmp_path / "m")
    expected = {"w": whole.chunk(8, 1)[3]}
    with Moved("read") as read:
        assert_same(load_file(tmp_path / "m", device, slices={"w": Shard(1, 3, 8)}), expected)
    assert read.on(device) == total(expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"keys": ["nope"]}, KeyError, "no tensor 'nope'"),
        ({"keys": "bias"}, TypeError, "pass a list"),
        ({"slices": {"nope": 0}}, KeyError, "no tensor 'nope'"),
        ({"slices": {"bias": 3}}, IndexError, "of 'bias'"),
        ({"slices": {"bias": [0, 2]}}, TypeError, "use a Shard"),
        ({"slices": {"bias": True}}, TypeError, "use a Shard"),
        ({"slices": {"bias": np.s_[::-1]}}, ValueError, "of 'bias'"),
        ({"slices": {"bias": Shard(1, 0, 2)}}, IndexError, "of 'bias'"),
    ],
)
def test_bad_selections(tmp_path, options, error, words):
    save_file(model(), tmp_path / "m", sync=False)
    with pytest.raises(error, match=words):
        load_file(tmp_path / "m", **options)


def test_every_truncation_is_named(tmp_path):
    whole = reference.save({"a": random(3), "b": random(2, 2)})
    for size in range(len(whole)):
        (tmp_path / "m").write_bytes(whole[:size])
        with pytest.raises(FormatError, match="truncated"):
            load_file(tmp_path / "m")


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"a": entry("U8", [4], 0, 4)}, 5, "data beyond its tensors"),
        ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 2, 6)}, 6, "offset for tensor `b`"),
        ({"a": entry("U8", [4], 1, 5)}, 5, "offset for tensor `a`"),
        ({"a": entry("F32", [4], 0, 4)}, 4, "invalid shape"),
        ({"a": entry("U8", [2**63, 4], 0, 4)}, 4, "overflow"),
        ({"a": entry("U8", [0, 2**63], 0, 0)}, 0, "impossible shape"),
        ({"a": entry("U8", [2**50], 0, 2**50)}, 4, "truncated"),
        ({"a": entry("Q4", [4], 0, 4)}, 4, "Q4"),
        ({"a": entry("F6_E2M3", [4], 0, 3)}, 3, "no dtype F6_E2M3"),
        ({"a": entry("F4", [2, 3], 0, 3)}, 3, "odd length"),
        (b"{nonsense", 0, "invalid header"),
        (b'{"a":' + b"[" * 1000, 0, "invalid header"),
    ],
)
def test_inconsistent_files(tmp_path, header, size, words):
    with pytest.raises(safetensors.SafetensorError, match=words) as failure:
        load_file(raw_file(tmp_path / "m", header, bytes(size)))
    assert str(tmp_path / "m") in str(failure.value)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("version 1\noid sha256:0\n"), "Git LFS"),
        (lambda path: torch.save(model(), path), "from torch.save"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "torch.save"),
        (lambda path: zipfile.ZipFile(path, "w").open("a", "w").close(), "zip archive"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(99)), "GGUF"),
        (lambda path: path.write_text("<!DOCTYPE html><p>Sign in"), "web page"),
        (lambda path: path.write_text("something else"), "not a safetensors file"),
    ],
)
def test_other_files_are_recognised(tmp_path, make, words):
    make(tmp_path / "m")
    with pytest.raises(FormatError, match=words):
        load_file(tmp_path / "m")


def test_the_meta_device_reads_no_data(tmp_path):
    save_sharded(model(), tmp_path, max_shard_size=100_000, sync=False)
    with Moved("read") as read:
        loaded = load_file(tmp_path, "meta", slices={"layer.0": np.s_[:, :7]})
    expected = model() | {"layer.0": torch.empty(40, 7)}
    assert read.host == 0 and all(tensor.is_meta for tensor in loaded.values())
    for name, tensor in expected.items():
        assert (loaded[name].shape, loaded[name].dtype) == (tensor.shape, tensor.dtype)


def test_a_file_that_shrinks_during_the_load(tmp_path):
    save_file(model(), tmp_path / "m", sync=False)
    with pytest.raises(FormatError, match="while it was being read"):
        load_file(tmp_path / "m", slices=lambda *_: os.truncate(tmp_path / "m", 2000))


def test_sharded_models(tmp_path, device):
    tensors = model(device)
    index = save_sharded(tensors, tmp_path, max_shard_size=100_000)
    shards = json.loads(index.read_text())["weight_map"]
    assert sorted(set(shards.values())) == [f"model-0000{n}-of-00003.safetensors" for n in "123"]
    assert_same({k: reference.load_file(tmp_path / f)[k] for k, f in shards.items()}, tensors)
    assert_same(load_file(index, device), tensors)
    assert_same(load_file(tmp_path, device), tensors)
    (tmp_path / shards["layer.0"]).unlink()
    assert_same(load_file(tmp_path, device, keys=["bias"]), {"bias": tensors["bias"]})
    with pytest.raises(FileNotFoundError, match="00001-of"):
        load_file(tmp_path, device)


def test_more_shards_than_descriptors(tmp_path):
    tensors = {str(n): random(n + 1) for n in range(500)}

    def child():
        limit = len(os.listdir("/proc/self/fd")) + 300
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        save_sharded(tensors, tmp_path, max_shard_size=1, sync=False)
        assert_same(load_file(tmp_path), tensors)

    assert in_child(child) == 0


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "weight_map"),
        ('{"weight_map": {"a": "../m"}}', "outside its folder"),
        ('{"weight_map": {"a": ""}}', "no file name"),
        ('{"weight_map": {"a": "m"}}', "lacks it"),
        ("version 1", "Git LFS"),
    ],
    ids=range(7),
)
def test_bad_indexes(tmp_path, index, words):
    save_file(model(), tmp_path / "m", sync=False)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(FormatError, match=words):
        load_file(tmp_path)


SHARED = torch.zeros(8)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error"),
    [
        ([], None, ValueError),
        ({"a": 1}, None, ValueError),
        ({"a": torch.zeros(2, 3).T}, None, ValueError),
        ({"a": torch.zeros(2).to_sparse()}, None, ValueError),
        ({"a": SHARED, "b": SHARED[7:]}, None, RuntimeError),
        ({"a": SHARED}, {"step": 1}, TypeError),
    ],
)
def test_saves_are_refused_as_safetensors_refuses_them(tmp_path, tensors, metadata, error):
    for save in (save_file, reference.save_file):
        with pytest.raises(error):
            save(tensors, tmp_path / "m", metadata)
    assert not os.listdir(tmp_path)


def test_views_are_saved_by_value(tmp_path, device):
    base = torch.arange(8, device=device) * (1 + 2j)
    save_file({"low": base[:4], "high": base[4:].conj()}, tmp_path / "m")
    assert_same(load_file(tmp_path / "m"), {"low": base[:4], "high": base[4:].conj_physical()})


def test_a_save_keeps_the_mode_and_spares_special_files(tmp_path):
    (tmp_path / "m").touch(0o640)
    save_file(model(), tmp_path / "m")
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o640
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        save_file(model(), tmp_path / "pipe")


SAVES = {
    "file": lambda tensors, folder: save_file(tensors, folder / "model.safetensors"),
    "sharded": lambda tensors, folder: save_sharded(tensors, folder, max_shard_size=100_000),
}


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_full_disk_leaves_the_old_model(tmp_path, device, monkeypatch, save, nameless):
    if not nameless:
        monkeypatch.setattr(_atomic_file, "_open_tmpfile", lambda *_: None)
    with small_disk(tmp_path, 16 << 20):
        save(model(), tmp_path)
        before = sorted(os.listdir(tmp_path))
        with pytest.raises(OSError) as failure:
            save({"big": torch.ones(32 << 20, device=device)}, tmp_path)
        assert failure.value.errno == errno.ENOSPC
        assert sorted(os.listdir(tmp_path)) == before
        assert_same(load_file(tmp_path), model())
        save(model(seed=1), tmp_path)  # The space has come back, though the error lives on.


def test_a_folder_with_an_index_and_a_whole_file_of_its_name_is_ambiguous(tmp_path):
    index = save_sharded({"w": torch.zeros(1)}, tmp_path)
    save_file({"w": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert load_file(tmp_path)["w"] == 0
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="several models"):
        load_file(tmp_path)
    assert load_file(index)["w"] == 0


def test_arguments_as_people_write_them(tmp_path):
    tensors = {"w": torch.arange(6).reshape(3, 2)}
    with pytest.raises(IsADirectoryError):
        save_file(tensors, f"{tmp_path}/new/")
    assert os.listdir(tmp_path) == []
    save_file(tensors, tmp_path / "model")
    assert load_file(tmp_path / "model", slices={"w": np.int64(1)})["w"].tolist() == [2, 3]
