"""unchanged.py SCENARIO DEVICE FOLDER OTHER [ARGUMENT...]: programs that know nothing of gpudio.

A scenario saves into FOLDER, and loads what another run has saved into OTHER, which may be the same
folder. What it has observed goes to FOLDER/observed.json.
"""

import hashlib
import io
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from random import Random

import torch
from objects import observed, random_object, records
from tensors import bits, random

SCENARIO, DEVICE, FOLDER, OTHER = sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
TOKENS = torch.tensor([[5, 17, 3, 60, 8]])


def digest(value):
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()


def described(tensors):
    return [
        [
            name,
            str(one.dtype),
            str(one.device),
            list(one.shape),
            digest(bits(one).numpy().tobytes()),
        ]
        for name, one in tensors.items()
    ]


def files(folder):
    return {path.name: digest(path.read_bytes()) for path in folder.glob("*.safetensors*")}


def outcome(function, *args, **kwargs):
    try:
        return digest(observed(function(*args, **kwargs)))
    except Exception as error:
        text = str(error).replace(str(FOLDER), "").replace(str(OTHER), "")
        return [type(error).__name__, text.splitlines()[0] if text else ""]


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return int, (Counted.pickled,)


class Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        args = [torch.bfloat16 if one is torch.half else one for one in args]
        return func(*args, **kwargs or {})


def scripted(tensor: torch.Tensor, path: str):
    torch.save(tensor, path)


def archives():
    for seed in range(12):
        torch.save(random_object(Random(seed), DEVICE), FOLDER / f"{seed}.pt")
        yield digest(records(FOLDER / f"{seed}.pt"))
        yield outcome(torch.load, OTHER / f"{seed}.pt")
        yield outcome(torch.load, f=str(OTHER / f"{seed}.pt"), map_location=DEVICE, mmap=True)
    value, path = [random(999, device=DEVICE)], FOLDER / "file"
    with tempfile.NamedTemporaryFile() as open_file:
        torch.save(obj=value, f=open_file.name)
        yield outcome(torch.load, open_file)
    (FOLDER / "link").symlink_to("file")
    for place in (FOLDER / "link", "/dev/null", io.BytesIO()):
        yield outcome(torch.save, [value, Counted()], place), Counted.pickled
    for place in (FOLDER / "missing/file", FOLDER, 7, f"{FOLDER}/new/", FOLDER / ".pt"):
        yield outcome(torch.save, value, place)
    yield (FOLDER / "link").is_symlink(), path.stat().st_mode, outcome(torch.load, path)
    for options in ({"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}, {"x": 1}):
        yield outcome(torch.save, value, path, **options)
        yield outcome(torch.load, path, weights_only=False), outcome(torch.load, path)
    yield outcome(torch.load, path, lambda storage, _: storage, weights_only=False)
    yield outcome(torch.load, FOLDER / "missing"), outcome(torch.load, FOLDER / "0.pt", "nowhere")
    yield outcome(torch.save, [value, lambda: 0], path)[0]
    yield pickle.loads(pickle.dumps(torch.save)) is torch.save, torch.load.__name__
    yield "aten::save" in str(torch.jit.script(scripted).graph)
    # Libraries wrap these functions too, and not always with `functools.wraps`.
    save, load, calls = torch.save, torch.load, []
    torch.save = torch.serialization.save = lambda obj, f: calls.append("save") or save(obj, f)
    torch.load = torch.serialization.load = lambda f: calls.append("load") or load(f)
    yield outcome(torch.save, value, path), outcome(torch.load, path), calls


def safetensors_calls():
    import safetensors.torch as st
    from safetensors import safe_open

    tensors = {"b": random(50, 60), "a": random(7, dtype=torch.int8), "c": random(0, 2)}
    tensors = {name: one.to(DEVICE) for name, one in tensors.items()} | {"d": random()}
    st.save_file(tensors, FOLDER / "a.safetensors", {"format": "pt"})
    yield files(FOLDER), (FOLDER / "a.safetensors").stat().st_mode
    yield described(st.load_file(OTHER / "a.safetensors", device=DEVICE))
    with safe_open(OTHER / "a.safetensors", framework="pt", device=DEVICE) as file:
        yield isinstance(file, safe_open), file.keys(), file.metadata()
        yield described({name: file.get_tensor(name) for name in file.offset_keys()})
        part = file.get_slice("b")
        yield part.get_shape(), part.get_dtype()
        for index in (3, -1, (..., slice(5, 20)), slice(1, None, 7), [1, 2], 99, (0, 0, 0), "x"):
            yield outcome(lambda index=index: described({"": part[index]}))
        yield outcome(file.get_tensor, "missing")
    yield outcome(file.get_tensor, "a")
    with safe_open(OTHER / "a.safetensors", "pt", DEVICE, backend="pread") as file:
        yield outcome(lambda: file.get_slice("b")[5:99])
    with safe_open(OTHER / "a.safetensors", "numpy") as file:
        yield file.get_tensor("a").tolist()
    (FOLDER / "bad").write_bytes(b"nonsense" * 9)
    yield outcome(st.load_file, FOLDER / "bad", DEVICE), outcome(st.load_file, FOLDER / "missing")
    square = tensors["b"][:50, :50]
    for bad in ({"a": square}, {"a": tensors["b"], "b": tensors["b"]}, {"a": 1}, [1]):
        yield outcome(st.save_file, bad, FOLDER / "bad")[0]
    yield outcome(st.save_file, tensors, FOLDER / "missing/file")[0]
    yield outcome(st.save_file, tensors, FOLDER / "bad", {"a": 1})


def checkpoints():
    import torch.distributed.checkpoint as dcp

    class Own(dcp.FileSystemWriter):
        pass

    def state(seed):
        return {"a": random(300, 70, device=DEVICE, seed=seed), "b": {"step": seed}}

    dcp.save(state(1), checkpoint_id=FOLDER / "1")
    dcp.save(state(2), storage_writer=dcp.FileSystemWriter(FOLDER / "2", thread_count=3))
    future = dcp.async_save(changing := state(3), checkpoint_id=str(FOLDER / "3"))
    changing["a"].zero_()
    future.result()
    dcp.save(
        state(4), storage_writer=(writer := dcp.FileSystemWriter("")), checkpoint_id=FOLDER / "4"
    )
    dcp.save(state(5), storage_writer=Own(FOLDER / "5"))
    dcp.save(state(6), checkpoint_id="memory://6")
    yield writer.path.name, sorted(os.listdir(FOLDER / "2"))
    readers = [{"storage_reader": dcp.FileSystemReader(OTHER / name)} for name in "12"]
    places = [*(OTHER / name for name in "345"), "memory://6"]
    for options in readers + [{"checkpoint_id": place} for place in places]:
        dcp.load(loaded := state(0), **options)
        yield digest(observed(loaded))
    try:
        dcp.save(state(7), storage_writer=dcp.FileSystemWriter(FOLDER / "1", overwrite=False))
    except dcp.CheckpointException as error:
        yield "already exists" in str(error)


def load_and_run(kind, folder, **options):
    model = kind.from_pretrained(folder, device_map=DEVICE, **options)
    inputs = {"decoder_input_ids": TOKENS.to(DEVICE)} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        logits = model(TOKENS.to(DEVICE), **inputs).logits
    assert logits.isfinite().all()
    return model, described(model.state_dict() | {"logits": logits})


def hub_models(*folders):
    import transformers

    for number, folder in enumerate(folders):
        config = transformers.AutoConfig.from_pretrained(folder)
        model, seen = load_and_run(getattr(transformers, config.architectures[0]), folder)
        model.save_pretrained(FOLDER / str(number), max_shard_size="200MB")
        yield seen, files(FOLDER / str(number))
        yield load_and_run(type(model), OTHER / str(number))[1]
        if DEVICE == "cuda":
            yield described(type(model).from_pretrained(folder).to(DEVICE).state_dict())


def tiny_model(kind):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def tiny_models():
    for kind in ("llama", "mixtral"):
        model = tiny_model(kind).to(DEVICE)
        model.save_pretrained(FOLDER / kind, max_shard_size="40KB")
        yield files(FOLDER / kind)
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            options = {"experts_implementation": "eager"} if kind == "mixtral" else {}
            yield load_and_run(type(model), OTHER / kind, dtype=dtype, **options)[1]
        yield described(type(model).from_pretrained(OTHER / kind).state_dict())


def pickled_model():
    model = tiny_model("llama")
    model.config.save_pretrained(FOLDER)
    torch.save(model.state_dict(), FOLDER / "pytorch_model.bin")
    for dtype in (torch.float32, torch.bfloat16):
        yield load_and_run(type(model), OTHER, dtype=dtype)[1]


def modules():
    """Maps a model's file, and only then moves the model, or copies into one on the device."""

    def network():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.LSTM(1024, 256))
        layers.append(torch.nn.Conv2d(512, 512, 2)).append(torch.nn.Linear(1024, 1024))
        layers[3].weight = layers[0].weight
        layers.register_buffer("table", torch.rand(1 << 20))
        return layers

    def mapped():
        model = network()
        model.load_state_dict(torch.load(OTHER / "file", mmap=True), assign=True)
        return model

    def seen(model):
        tensors = [*model.parameters(), *model.buffers()]
        kinds = [[str(type(one)), one.requires_grad, one.stride()] for one in tensors]
        return described(model.state_dict()), kinds

    torch.save({name: one + 1 for name, one in network().state_dict().items()}, FOLDER / "file")
    # On the CPU, only a conversion makes a copy.
    yield seen(mapped().to(DEVICE, torch.bfloat16))
    yield seen(mapped().to(DEVICE, torch.float64))
    yield seen(mapped().to(device=DEVICE, dtype=torch.half, memory_format=torch.channels_last))
    (changed := mapped()).table.numpy()[100_000] = 7
    yield seen(changed.to(DEVICE, torch.half, non_blocking=True))
    model = network().to(DEVICE)
    yield str(model.load_state_dict(torch.load(OTHER / "file", mmap=True))), seen(model)
    if DEVICE == "cuda":
        yield seen(mapped().to("cuda")), seen(mapped().cuda()), seen(mapped().cuda(0))
    yield outcome(mapped().to, "nowhere"), outcome(mapped().to, torch.int8)
    yield outcome(mapped().cuda, "cpu"), outcome(model.load_state_dict, [1])
    yield outcome(model.load_state_dict, {"table": mapped()[0].weight}, strict=False)
    yield outcome(torch.nn.Module.to, 7), outcome(model.load_state_dict)
    compiled = torch.compile(lambda x: model[0].to(x.device)(x), backend="eager", fullgraph=True)
    yield outcome(lambda: compiled(torch.ones(1024, device=DEVICE)).detach())


def observed_modules():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def holding(tensor):
        (model := torch.nn.Module()).register_buffer("w", tensor)
        return model

    def state():
        return torch.load(OTHER / "file", mmap=True)

    def moving():
        model = holding(state()["w"])
        return lambda x: x + model.to(DEVICE, torch.half).w

    torch.save({"w": random(1 << 20).nan_to_num(1, 1, 1).clamp(-9, 9)}, FOLDER / "file")
    zeros = torch.zeros(1 << 20, device=DEVICE)
    yield outcome(make_fx(moving())(zeros), zeros)
    yield outcome(torch.jit.trace(moving(), zeros, check_trace=False), zeros)
    yield outcome(torch.func.functionalize(moving()), zeros)
    move, model, saved = moving(), holding(zeros.clone()), state()
    with Widening():
        result = move(zeros)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.load_state_dict(saved)
    yield described({"widened": result, "faked": model.w})
    compiled, seen = torch.compile(lambda x: x.to(torch.half), backend="eager", fullgraph=True), []
    model.register_load_state_dict_pre_hook(lambda model, *_: seen.append(compiled(model.w)))
    model.load_state_dict(saved)
    yield digest(observed(seen))
    # PyTorch makes this test before it takes a fused kernel.
    model.register_load_state_dict_post_hook(
        lambda *_: seen.append(torch.overrides.has_torch_function([zeros]))
    )
    model.load_state_dict(saved)
    yield seen[-1], described(model.state_dict())
    calls, to = [], torch.Tensor.to
    torch.Tensor.to = lambda *arguments: calls.append(1) or to(*arguments)
    yield digest(observed(moving()(zeros))), len(calls)


def wrapped_to():
    import safetensors.torch

    model, to = tiny_model("llama"), torch.Tensor.to
    model.save_pretrained(FOLDER / "model")

    def widening(*args, **kwargs):
        kwargs = {key: torch.float if one is torch.half else one for key, one in kwargs.items()}
        return to(*args, **kwargs)

    torch.Tensor.to = widening
    model = type(model).from_pretrained(OTHER / "model", device_map=DEVICE, dtype=torch.half)
    yield described(model.state_dict())
    yield described(safetensors.torch.load_file(OTHER / "model/model.safetensors", DEVICE))


def tensor_parallel():
    model = tiny_model("mixtral")
    model.save_pretrained(FOLDER / "apart")
    model.save_pretrained(FOLDER / "fused", save_original_format=False)
    torch.multiprocessing.spawn(tensor_parallel_rank, nprocs=2)
    for rank in range(2):
        yield json.loads((FOLDER / f"rank-{rank}").read_text())


def tensor_parallel_rank(rank):
    import transformers
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    store = f"file://{FOLDER}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    # The parts of a packed weight lie apart in the file, and transformers joins them.
    styles = {"mlp.experts.gate_up_proj": "packed_colwise", "mlp.experts.down_proj": "rowwise"}
    styles |= {"self_attn.q_proj": "colwise", "self_attn.o_proj": "rowwise"}
    plan, seen = {f"model.layers.*.{name}": style for name, style in styles.items()}, []
    for name, dtype in (("apart", None), ("fused", None), ("fused", torch.bfloat16)):
        model = transformers.MixtralForCausalLM.from_pretrained(
            OTHER / name, distributed_config=DistributedConfig(tp_size=2, tp_plan=plan), dtype=dtype
        )
        state = model.state_dict()
        parts = {key: one.to_local() for key, one in state.items() if hasattr(one, "to_local")}
        assert parts
        seen.append(described(state | parts))
    (FOLDER / f"rank-{rank}").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()


def trainer():
    import transformers

    data = [{"input_ids": TOKENS[0] + n % 4, "labels": TOKENS[0]} for n in range(8)]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    options |= {"use_cpu": DEVICE == "cpu", "full_determinism": True, "report_to": "none"}
    for name, start in (("whole", None), ("resumed", OTHER / "whole/checkpoint-2")):
        model = tiny_model("llama")
        arguments = transformers.TrainingArguments(FOLDER / name, **options)
        transformers.Trainer(model, arguments, train_dataset=data).train(start and str(start))
        last = FOLDER / name / "checkpoint-4"
        yield described(model.state_dict()), files(last)
        yield outcome(torch.load, last / "optimizer.pt")


def accelerate_calls():
    import accelerate

    def network():
        return torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.Linear(50, 3))

    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu")
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    model(torch.ones(40, device=DEVICE)).sum().backward()
    optimizer.step()
    accelerator.save_state(FOLDER / "state")
    accelerator.save_model(model, FOLDER / "model", max_shard_size="4KB")
    optimizer.step()
    accelerator.load_state(OTHER / "state")
    yield files(FOLDER / "model"), digest(records(FOLDER / "state/optimizer.bin"))
    yield described(model.state_dict()), described(optimizer.state_dict()["state"][0])
    place = 0 if DEVICE == "cuda" else DEVICE
    for places in ({"": place}, {"0": place, "1": "cpu"}):
        with accelerate.init_empty_weights():
            model = network()
        accelerate.load_checkpoint_in_model(model, str(OTHER / "model"), device_map=places)
        yield described(model.state_dict())


def diffusers_calls():
    from diffusers import UNet2DModel
    from diffusers.models import model_loading_utils as loading

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks).to(DEVICE)
    model.save_pretrained(FOLDER / "whole")
    model.save_pretrained(FOLDER / "shards", max_shard_size="200KB")
    yield files(FOLDER / "whole"), files(FOLDER / "shards")
    for name, dtype in (("whole", None), ("shards", torch.bfloat16), ("whole", torch.float64)):
        model = UNet2DModel.from_pretrained(OTHER / name, device_map={"": DEVICE}, dtype=dtype)
        yield described(model.state_dict())
    with Widening():
        widened = UNet2DModel.from_pretrained(
            OTHER / "whole", device_map={"": DEVICE}, dtype=torch.half
        )
    yield described(widened.state_dict())
    state = loading.load_state_dict(str(next(OTHER.glob("whole/*.safetensors"))))
    state["conv_in.weight"].mul_(2)
    state["conv_in.bias"].data = torch.ones(32)
    state["time_embedding.linear_2.weight"].data.add_(1)
    state["conv_norm_out.bias"] = state["conv_norm_out.weight"]
    loading.load_model_dict_into_meta(model.float(), state, device_map={"": DEVICE})
    yield described(model.state_dict())
    yield model.conv_norm_out.bias.data_ptr() == model.conv_norm_out.weight.data_ptr()


if __name__ == "__main__":
    torch.set_num_threads(1)
    (FOLDER / "observed.json").write_text(json.dumps(list(globals()[SCENARIO](*sys.argv[5:]))))
