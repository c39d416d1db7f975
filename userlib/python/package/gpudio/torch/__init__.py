"""Loads and saves PyTorch models in the safetensors format, and feeds their training.

`load_file`, `save_file`, `load_model`, `save_model`, `load`, `save` and `safe_open` stand in for
those of safetensors, and `save_sharded` writes a model as several files. `gpudio.torch.checkpoint`
serves `torch.distributed.checkpoint`, and `save_archive` and `load_archive` stand in for
`torch.save` and `torch.load`. `accelerate` sends an unchanged program's calls to all of these.
`Loader` yields batches of `Records`, `NpyArrays`, `Files` or `TarShards`.

The private modules form layers, and each uses only its own layer and those below it:

- `_modules`, `_mapped_copies`, `_safe_open` and `_in_memory` build on the next ones.
- The main entry points are `_load`, `_save`, `_archive_load`, `_archive_save`, `_checkpoint_reader`
  and `_checkpoint_writer`. The last two get help from `_checkpoint_data`, `_checkpoint_ranks` and
  `_planners`, and from `_stager` with its `_staging_memory`.
- `_loader` is an entry point too. It takes the order of its samples from `_epoch`, and their places
  in files from `_records`, `_files` and `_tar_shards`, which build on `_source`.
- `_model_folder`, `_shard_folder` and `_checkpoint_folder` know the names of a folder's files.
  `_archive` and `_frame` know how `torch.save` stores a tensor, and `_rebinding` runs its code.
- `_mappings` finds the file of a mapped tensor, from what `_pagemap` learns from the kernel.
- `_reader` and `_writer` turn tensors into batches of requests for the engine. `_pieces` lets
  threads copy or checksum them, and `_progress` shows how far they are.
- `_atomic_file` replaces one file in one step, and `_transaction` does so for a set of files. Both
  keep hidden files, from `_markers`, so that saves can find each other. `_output` is any file that
  is being written.
- `_format` reads and writes safetensors headers and indexes, `_file_kinds` recognizes other files,
  `_memory` tells which tensors the engine can reach, and `_filesystem` wraps the calls that some
  file systems lack.
"""

# _supported comes first, because with an old PyTorch the other modules would fail less clearly.
from . import _supported  # noqa: F401

# isort: split
from .._switch import accelerate
from .._switch._calls import accelerated_calls
from ._archive_load import load_archive
from ._archive_save import save_archive
from ._files import Files
from ._format import FormatError
from ._in_memory import load, save
from ._load import Shard, load_file
from ._loader import Loader
from ._modules import load_model, save_model
from ._records import NpyArrays, Records
from ._safe_open import safe_open
from ._save import save_file, save_sharded
from ._source import Blobs
from ._tar_shards import TarShards

__all__ = [
    "Blobs",
    "Files",
    "FormatError",
    "Loader",
    "NpyArrays",
    "Records",
    "Shard",
    "TarShards",
    "accelerate",
    "accelerated_calls",
    "load",
    "load_archive",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_archive",
    "save_file",
    "save_model",
    "save_sharded",
]
