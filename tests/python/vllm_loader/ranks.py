"""ranks.py MODEL FOLDER: two CPU ranks load a model with each of the two load formats.

vLLM's loaders, model and parallel layers are the real ones. Its build for CUDA lacks the CPU's
kernels, so the platform's check for them is mocked, and the model is never run.
"""

import json
import sys
from pathlib import Path

import torch
from support import Moved, exit_code, fork
from vllm.config import set_current_vllm_config
from vllm.config.load import LoadConfig
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform

MODEL, FOLDER = sys.argv[1], Path(sys.argv[2])


def rank(number):
    init_distributed_environment(2, number, f"file://{FOLDER}/store", number, "gloo")
    initialize_model_parallel(2)
    states, read = [], []
    for load_config in (LoadConfig(), config.load_config):
        config.compilation_config.static_forward_context.clear()
        loader = get_model_loader(load_config)
        model = loader.create_model(config, config.model_config).to(config.model_config.dtype)
        with Moved("read") as moved:
            loader.load_weights(model, config.model_config)
        states.append(dict(model.named_parameters()))
        read.append(moved.host)
    theirs, ours = states
    differing = [name for name in theirs if not torch.equal(theirs[name], ours[name])]
    size = sum(tensor.nbytes for tensor in ours.values())
    (FOLDER / f"{number}.json").write_text(json.dumps([differing, read, size]))


torch.set_num_threads(1)
type(current_platform).check_and_update_config = lambda *_: None
options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
arguments = EngineArgs(MODEL, load_format="gpudio", tensor_parallel_size=2, **options)
config = arguments.create_engine_config()
with set_current_vllm_config(config):
    ranks = [fork(lambda number=number: rank(number)) for number in range(2)]
sys.exit(any(list(map(exit_code, ranks))))
