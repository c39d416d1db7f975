"""`--load-format gpudio` beside vLLM's default loader, found by the package's entry point."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs make test-python-vllm")
def test_each_rank_reads_only_its_part(tmp_path):
    import torch
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "model", max_shard_size="1MB")
    whole = sum(tensor.nbytes for tensor in model.state_dict().values())

    project = tomllib.loads((HERE / "../../../pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["vllm.general_plugins"]["gpudio"]
    (installed := tmp_path / "gpudio-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: gpudio\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[vllm.general_plugins]\ngpudio = {entry}\n")

    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    env |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, HERE / "ranks.py", tmp_path / "model", tmp_path]
    subprocess.run(command, env=env, check=True, timeout=280)
    for rank in range(2):
        differing, read, size = json.loads((tmp_path / f"{rank}.json").read_text())
        assert not differing and read == [0, size] and size < 0.51 * whole
