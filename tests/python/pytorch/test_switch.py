"""Unchanged programs, with and without the switch: the results are equal, and the routes differ."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpudio.torch import accelerate, load_file
from support import GPU_ROUTES, by_route, python
from tensors import total

HERE = Path(__file__).parent
# An installed wheel has the command beside the interpreter.
GPUDIO = (
    shutil.which("gpudio", path=Path(sys.executable).parent) or HERE / "../../../build/bin/gpudio"
)
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
OBSERVED = "a tracer, a mode or a wrapper sees its copies"
SAVE_AND_LOAD = """
import sys, torch
torch.save(torch.ones(1000), sys.argv[1])
assert torch.load(sys.argv[1]).sum() == 1000
"""


def run(*command, status=0, **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stderr
    return done


class Report:
    """Runs Python under `gpudio run`, and holds the report."""

    def __init__(self, folder, switch, *arguments, **options):
        path = folder / "report.json"
        command = [GPUDIO, "run", *switch, "--report", "--report-json", path, "--", sys.executable]
        self.done = run(*command, *arguments, **options)
        self.json = json.loads(path.read_text())

    def served(self, call, field="bytes"):
        return sum(row[field] for row in self._rows(call) if row["passed_by"] is None)

    def reasons(self, call):
        return {row["passed_by"] for row in self._rows(call)} - {None}

    def moved(self, direction, device):
        routes = by_route(self.json["total"], direction)
        return sum(routes[route] for route in (["host"] if device == "cpu" else GPU_ROUTES))

    def _rows(self, call):
        return [row for row in self.json["calls"] if row["call"] == call]


def compare(tmp_path, scenario, device, *arguments, switch=None):
    """Runs a scenario as it is, and then under the switch, loading what the first run has saved."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    stock.mkdir(), ours.mkdir()
    program = [HERE / "unchanged.py", scenario, device]
    run(sys.executable, *program, stock, stock, *arguments)
    switch = switch or ("--accelerate=all" if device == "cpu" else "--accelerate")
    report = Report(tmp_path, [switch], *program, ours, stock, *arguments)
    expected, actual = (json.loads((one / "observed.json").read_text()) for one in (stock, ours))
    assert actual == expected and expected
    return report


def needs(*libraries):
    missing = [one for one in libraries if importlib.util.find_spec(one) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def test_torch_save_and_load(tmp_path, device):
    report = compare(tmp_path, "archives", device)
    for call, direction in (("torch.save", "write"), ("torch.load", "read")):
        assert report.moved(direction, device) > report.served(call) / 4 > 1 << 17
    assert {
        "the file is no regular file",
        "the file is not given by its path",
        "gpudio could not write: No such file or directory",
        "it asks for another format",
        "it has arguments that gpudio does not know",
    } <= report.reasons("torch.save")
    assert "map_location is a function" in report.reasons("torch.load")
    assert "passed by: map_location is a function" in report.done.stderr


def test_safetensors(tmp_path, device):
    report = compare(tmp_path, "safetensors_calls", device)
    size = total(load_file(tmp_path / "ours/a.safetensors"))
    assert report.served("safetensors.save_file") == size
    assert report.moved("write", device) >= size - 4
    assert report.moved("read", device) >= report.served("safetensors.safe_open") > 2 * size


def test_distributed_checkpoints(tmp_path, device):
    report = compare(tmp_path, "checkpoints", device)
    counts = [report.served(f"dcp.{call}", "count") for call in ("save", "async_save", "load")]
    assert counts == [4, 1, 5]
    assert (
        report.moved("read", device) == 5 * 84_000 and report.moved("write", device) >= 3 * 84_000
    )
    assert report.reasons("dcp.save") == {
        "it has its own storage, of the class Own",
        "the checkpoint is not in a local folder",
    }


@needs("transformers", "accelerate")
def test_three_models_from_the_hub(tmp_path, device):
    import huggingface_hub as hub

    try:
        # A GPU machine may have no network, so there the models must be in the cache.
        paths = [
            Path(hub.hf_hub_download(model, name, local_files_only=device == "cuda"))
            for model in MODELS
            for name in ("config.json", "model.safetensors")
        ]
    except hub.errors.LocalEntryNotFoundError:
        if device == "cpu":
            raise
        pytest.skip("needs the three models in Hugging Face's cache")
    report = compare(tmp_path, "hub_models", device, *(path.parent for path in paths[::2]))
    models = [load_file(tmp_path / "ours" / name, "meta") for name in "012"]
    saved = sum(map(total, models))
    large = sum(one.nbytes for model in models for one in model.values() if one.nbytes >= 4 << 20)
    shutil.rmtree(tmp_path / "ours"), shutil.rmtree(tmp_path / "stock")
    assert report.moved("write", device) >= report.served("safetensors.save_file") == saved > 800e6
    assert report.served("transformers.from_pretrained") == 2 * saved
    assert report.moved("read", device) == 2 * saved + report.served("Module.to")
    assert report.served("Module.to") == (large if device == "cuda" else 0)
    assert report.reasons("transformers.from_pretrained") <= {"the tensors are on the device cpu"}


@needs("transformers", "accelerate")
def test_transformers_loads_a_pickled_model(tmp_path, device):
    report = compare(tmp_path, "pickled_model", device)
    size = total(torch.load(tmp_path / "ours/pytorch_model.bin"))
    assert report.served("transformers.from_pretrained") == (1 if device == "cpu" else 2) * size


def test_a_mapped_model_is_read_when_it_moves(tmp_path, device):
    report = compare(tmp_path, "modules", device)
    # The network has five tensors of 4 MiB, and one of them is a convolution's.
    moves = 5 + 4 + 4 + (5 if device == "cuda" else 0)
    assert report.served("Module.to") == moves << 22
    assert report.served("Module.cuda") == (10 << 22 if device == "cuda" else 0)
    assert report.served("Module.load_state_dict") == 5 << 22
    assert report.reasons("Module.to") == {
        "it converts torch.float32 to torch.float64",
        "a tensor is not mapped from a file, or has been changed",
    }


def test_tracers_modes_and_wrappers_see_a_models_copies(tmp_path, device):
    report = compare(tmp_path, "observed_modules", device)
    assert report.reasons("Module.to") == {OBSERVED}
    assert report.served("Module.load_state_dict") == 1 << 22
    assert "the module has a hook that runs after the load" in report.reasons(
        "Module.load_state_dict"
    )


@needs("transformers", "accelerate")
def test_a_wrapper_sees_the_copies_of_a_load(tmp_path, device):
    report = compare(tmp_path, "wrapped_to", device)
    # The report of a program that never uses the engine lists no routes.
    assert not any(by_route(report.json["total"], "read").values())
    for call in ("transformers.from_pretrained", "safetensors.safe_open"):
        assert OBSERVED in report.reasons(call) and not report.served(call)


@needs("transformers", "accelerate")
def test_transformers_converts_dtypes_and_joins_experts(tmp_path, device):
    report = compare(tmp_path, "tiny_models", device)
    saved = sum(total(load_file(tmp_path / "ours" / name)) for name in ("llama", "mixtral"))
    assert report.served("safetensors.save_file") == saved
    assert report.moved("read", device) == (3 if device == "cpu" else 2) * saved
    reasons = report.reasons("transformers.from_pretrained") - {"the tensors are on the device cpu"}
    assert reasons == {"it converts torch.float32 to torch.float64"}


@needs("transformers", "accelerate")
def test_each_spawned_rank_reads_only_its_part(tmp_path, device):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("transformers takes the GPU for tensor parallelism if there is one")
    report = compare(tmp_path, "tensor_parallel", device)
    size = total(load_file(tmp_path / "ours/fused"))
    assert 3 * size <= report.moved("read", device) < 3 * 1.2 * size
    assert not report.reasons("transformers.from_pretrained")


@needs("transformers", "accelerate")
def test_a_trainer_saves_and_resumes(tmp_path, device):
    report = compare(tmp_path, "trainer", device)
    size = total(load_file(tmp_path / "ours/whole/checkpoint-4"))
    assert report.served("safetensors.save_file") == 3 * size
    assert report.served("torch.save") >= 3 * 2 * size
    assert report.served("torch.load") >= 2 * 2 * size


@needs("accelerate")
def test_accelerate(tmp_path, device):
    report = compare(tmp_path, "accelerate_calls", device)
    size = total(load_file(tmp_path / "ours/model"))
    assert report.served("safetensors.save_file") == 2 * size
    assert report.served("torch.save") >= 2 * size
    assert report.moved("read", device) >= report.served("safetensors.safe_open") > 1.5 * size


@needs("diffusers", "accelerate")
def test_diffusers(tmp_path, device):
    report = compare(tmp_path, "diffusers_calls", device)
    size = total(load_file(tmp_path / "ours/whole"))
    assert report.served("safetensors.save_file") == 2 * size
    assert 3 * size > report.moved("read", device) == report.served("diffusers.from_pretrained")
    assert report.moved("read", device) > 2.7 * size
    assert report.reasons("diffusers.from_pretrained") - {"CPU tensors share their memory"} == {
        OBSERVED,
        "it converts torch.float32 to torch.float64",
        "a tensor is not mapped from a file, or has been changed",
    }


def test_cpu_tensors_are_passed_by_unless_all_are_asked_for(tmp_path):
    program = f"""if 1:
        import safetensors.torch as st, sys, torch
        # As in a program that uses a GPU, the object is pickled before its tensors are known.
        torch.cuda.is_initialized = lambda: True
        exec({SAVE_AND_LOAD!r})
        st.save_file(dict(a=torch.ones(9)), sys.argv[1])
        assert st.load_file(sys.argv[1])["a"].sum() == 9
    """
    report = Report(tmp_path, ["--accelerate"], "-c", program, tmp_path / "file")
    calls = ["safetensors.safe_open", "safetensors.save_file", "torch.load", "torch.save"]
    assert [row["call"] for row in report.json["calls"]] == calls
    assert {row["passed_by"] for row in report.json["calls"]} == {
        "the tensors are on the device cpu"
    }
    assert report.json["processes"] == [] and "--accelerate=all those" in report.done.stderr


def test_a_plain_run_patches_nothing(tmp_path):
    program = SAVE_AND_LOAD + "assert 'gpudio' not in sys.modules"
    report = Report(tmp_path, [], "-c", program, tmp_path / "file")
    assert report.json["processes"] == [] and "calls" not in report.json


def test_a_users_sitecustomize_runs_and_startup_is_otherwise_as_it_was(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    program = """if 1:
        import sitecustomize, sys
        print(sitecustomize.__file__, sys.runs, sys.path, sorted(sys.modules))
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    report = Report(tmp_path, ["--accelerate"], "-c", program, PYTHONPATH=path)
    assert report.done.stdout == run(sys.executable, "-c", program, PYTHONPATH=path).stdout
    assert "saw no load or save" in report.done.stderr


def test_a_python_without_the_package_runs_and_says_so(tmp_path):
    (tmp_path / "gpudio.py").write_text("raise ImportError('it is broken')")
    program = "import safetensors; print(1)"
    report = Report(tmp_path, ["--accelerate"], "-c", program, PYTHONPATH=str(tmp_path))
    assert report.done.stdout == "1\n" and "not accelerated: it is broken" in report.done.stderr


def test_unknown_releases_and_bad_settings_go_to_the_original_code(tmp_path):
    program = f"""if 1:
        from gpudio._versions import KNOWN
        KNOWN["safetensors"] = (0, 1), (0, 2)
        import safetensors
        assert safetensors.safe_open.__module__ != "gpudio._switch._safetensors_open"
        exec({SAVE_AND_LOAD!r})
    """
    arguments = ["-c", program, tmp_path / "file"]
    report = Report(tmp_path, ["--accelerate=all"], *arguments, GPUDIO_ROUTE="nonsense")
    (release,), (setting,) = report.reasons("import safetensors"), report.reasons("torch.load")
    assert release.endswith("gpudio knows only 0.1 to 0.2") and "GPUDIO_ROUTE" in setting


def test_a_killed_program_is_reported_and_leaves_no_archive_that_loads(tmp_path):
    program = f"""if 1:
        exec({SAVE_AND_LOAD!r})
        import os, gpudio.torch._frame as frame
        frame.Frame.end = lambda *_: os.kill(os.getpid(), 9)
        torch.save(torch.ones(1000), sys.argv[1])
    """
    report = Report(tmp_path, ["--accelerate=all"], "-c", program, tmp_path / "file", status=137)
    assert report.served("torch.save") == report.served("torch.load") == 4000
    with pytest.raises((OSError, RuntimeError)):
        torch.load(tmp_path / "file")


def test_pytorch_finishes_a_save_that_has_emptied_the_file_and_failed(tmp_path):
    program = f"""if 1:
        import gpudio.torch._writer as writer

        def fail(_):
            raise RuntimeError("out of memory")

        writer.crc32s = fail
        exec({SAVE_AND_LOAD!r})
    """
    report = Report(tmp_path, ["--accelerate=all"], "-c", program, tmp_path / "file")
    assert report.reasons("torch.save") == {"gpudio could not write: out of memory"}


def test_a_signal_handler_may_save_and_load_during_a_save(tmp_path):
    program = f"""if 1:
        import signal, sys, torch, gpudio.torch._frame as frame

        def handler(*_):
            torch.save(torch.full([1000], 7), sys.argv[2])
            assert torch.load(sys.argv[2]).sum() == 7000

        def seek(*arguments, original=frame.Sink.seek):
            frame.Sink.seek = original
            signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        signal.signal(signal.SIGTERM, handler)
        frame.Sink.seek = seek
        exec({SAVE_AND_LOAD!r})
    """
    files = tmp_path / "file", tmp_path / "by the handler"
    report = Report(tmp_path, ["--accelerate=all"], "-c", program, *files)
    assert torch.load(files[1]).sum() == 7000 and report.served("torch.save") == 12_000


@pytest.mark.parametrize("failure", ["KeyboardInterrupt", "TimeoutError", "Preempted"])
def test_a_signal_handlers_exception_reaches_the_program(tmp_path, failure):
    program = f"""if 1:
        import itertools, sys, torch, gpudio.torch._frame as frame, gpudio.torch._writer as writer

        class Preempted(RuntimeError):
            pass

        def interrupt(owner, name, at):
            calls, original = itertools.count(), getattr(owner, name)

            def call(*arguments):
                if next(calls) == at:
                    setattr(owner, name, original)
                    raise {failure}
                return original(*arguments)

            setattr(owner, name, call)

        for place in [(frame.Sink, "write", at) for at in range(30)] + [(writer, "crc32s", 0)]:
            interrupt(*place)
            try:
                torch.save(torch.ones(1000), sys.argv[1])
            except {failure}:
                continue
            sys.exit(f"lost at {{place}}")
    """
    Report(tmp_path, ["--accelerate=all"], "-c", program, tmp_path / "file")


@pytest.mark.parametrize("failure", ["RuntimeError", "InterruptedError"])
def test_a_signal_handler_may_raise_what_a_failure_would(tmp_path, failure):
    program = f"""if 1:
        import os, signal, sys, threading, torch, gpudio.torch, safetensors.torch as st
        import gpudio.torch._safe_open as safe_open, gpudio.torch._writer as writer

        def handler(*_):
            raise {failure}("preempted")

        def interrupt_after(owner, name):
            original = getattr(owner, name)

            def call(*args, **kwargs):
                setattr(owner, name, original)
                original(*args, **kwargs)
                signal.raise_signal(signal.SIGTERM)

            setattr(owner, name, call)

        signal.signal(signal.SIGTERM, handler)
        os.sched_getaffinity = lambda _: {{0, 1}}
        state, archive, model = dict(w=torch.ones(4 << 20)), *sys.argv[1:]
        save = lambda: torch.save(state, archive)
        shards = dict(a=torch.ones(9), b=torch.ones(9))
        save(), st.save_file(state, model)
        for owner, name, call in [
            (threading.Thread, "start", save),
            (writer, "crc32s", save),
            (os, "write", lambda: gpudio.torch.save_sharded(shards, model + "s", max_shard_size=1)),
            (st, "_evaluate_tensors_for_save", lambda: st.save_file(state, model)),
            (safe_open.safe_open, "__init__", lambda: st.load_file(model)),
        ]:
            interrupt_after(owner, name)
            try:
                call()
            except {failure} as error:
                assert str(error) == "preempted"
                continue
            sys.exit(f"lost in {{name}}")
    """
    Report(tmp_path, ["--accelerate=all"], "-c", program, tmp_path / "archive", tmp_path / "model")


def test_the_call_serves_earlier_imports_and_later_children(tmp_path):
    program = f"""if 1:
        import json, subprocess, sys, torch
        from safetensors.torch import load_file, save_file
        from torch import load, save
        import gpudio

        gpudio.torch.accelerate()
        gpudio.torch.accelerate("all")
        save_file(dict(a=torch.ones(9)), sys.argv[1]), load_file(sys.argv[1])
        save(torch.ones(5), sys.argv[1]), load(sys.argv[1])
        mapped = load(sys.argv[1], mmap=True)
        save(mapped.clone(), sys.argv[1])
        show = "print(__import__('gpudio').stats()['read']['routes']['host']['bytes'])"
        subprocess.run([sys.executable, "-c", {SAVE_AND_LOAD!r} + show, sys.argv[1]], check=True)
        print(json.dumps(gpudio.torch.accelerated_calls()))
    """
    done = python(program, tmp_path / "file")
    assert done.returncode == 0, done.stderr
    child, calls = map(json.loads, done.stdout.splitlines())
    assert child == 4000
    assert [tuple(row.values()) for row in calls] == [
        ("safetensors.save_file", None, 1, 36),
        ("safetensors.safe_open", None, 1, 36),
        ("torch.save", None, 1, 20),
        ("torch.load", None, 1, 20),
        ("torch.load", "mmap=True maps CPU tensors", 1, 0),
        ("torch.save", "the program has mapped the file", 1, 0),
    ]


def test_a_wrong_choice_of_tensors_is_refused():
    with pytest.raises(ValueError, match="choose 'gpu' or 'all'"):
        accelerate(True)
    assert "gpu, all" in run(GPUDIO, "run", "--accelerate=cpu", "true", status=2).stderr
