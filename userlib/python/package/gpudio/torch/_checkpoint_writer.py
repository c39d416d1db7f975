"""The storage writer: the steps of a save, as `torch.distributed.checkpoint` calls them."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import os
import pickle
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._paths import StrPath, local_path
from . import _checkpoint_data, _checkpoint_ranks, _stager
from ._atomic_file import MAX_OPEN_FILES, AtomicFile
from ._checkpoint_folder import METADATA, CheckpointFolder, metadata_name
from ._checkpoint_ranks import Assignment
from ._filesystem import Permissions, make_folder, names_in, remove_all, sync_folder
from ._transaction import Transaction, next_sequence

_URL_ADVICE = "pass the URL as checkpoint_id with no storage_writer, so that PyTorch uses fsspec"
# A data file to write has a path, its items, and the permissions that it inherits.
_File = tuple[Path, list[dcp.WriteItem], Permissions | None]


@dataclass
class _Save:
    """One rank's state during one save."""

    layout: CheckpointFolder
    sequence: int
    meta: Any
    names_before: set[str] = field(default_factory=set)
    transaction: Transaction | None = None
    """Only a rank that commits has a transaction: the coordinator, or without collectives each."""
    ranks: int = 1
    written: list[Path] = field(default_factory=list)


class _PerThread(threading.local):
    """The save that the current thread is running, and the path of that thread's last `reset`.

    Saves that overlap may share a writer, but PyTorch runs all steps of one save on one thread.
    """

    path: Path | None = None
    save: _Save | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PerThread, ()


class FileSystemWriter(dcp.FileSystemWriter):
    """Writes a checkpoint straight from the state's tensors, on a GPU or in host memory.

    A save over an older checkpoint is atomic: it writes files under new names, replaces `.metadata`
    in one step, and only then removes the old files.

    On each thread, a save passes through these states:

    - Staged, for `async_save` only: `stage` has fixed its folder and its place in the order.
    - Started: `set_up_storage_writer` has run.
    - Planned: the coordinator has begun a transaction, and has named each rank's files.
    - Written: `write_data` has written this rank's files.
    - Finished: `finish` has committed it, or has dropped it in favour of a later save.

    These races are allowed:

    - Saves to one folder may overlap, through one writer or several. The one that began last
      remains. An earlier one that finishes after it returns without error, and commits nothing.
    - A rank is not told that a save has failed on another rank. It ends that save when its thread
      starts the next one with this writer, or when the writer is dropped.

    Args:
        path: the checkpoint's folder. The other arguments are those of PyTorch's class.

    Raises:
        ValueError: `path` is a URL.
    """

    _synchronize_after_execute = True

    def __init__(self, path: StrPath, *args: Any, **kwargs: Any) -> None:
        super().__init__(local_path(path, _URL_ADVICE), *args, **kwargs)
        self._thread = _PerThread()
        self._reset_paths: collections.deque[Path] = collections.deque(maxlen=64)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        """Points the writer at the folder `checkpoint_id`, if given. A URL is a ValueError."""
        if checkpoint_id:
            self._thread.path = Path(local_path(checkpoint_id, _URL_ADVICE))
            self._reset_paths.append(self._thread.path)
        super().reset(checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies the state as a `Stager` does, and fixes that save's folder and its order."""
        is_private = _checkpoint_ranks.is_called_by_async_save()
        return _stager.stage(state_dict, Path(self.path), on_gpu=False, is_private=is_private)

    def synchronize_staging(self) -> None:
        """Ties the staged copy to its save, as a `Stager` does."""
        _stager.Stager().synchronize_staging()

    def close(self) -> None:
        """Frees the staging memory that no save is using, as `Stager.close` does."""
        _stager.Stager().close()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Starts a save on this rank."""
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        _checkpoint_ranks.forget_assignment()
        self._start(None if kwargs.get("use_collectives", True) else kwargs.get("rank"))

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """Makes the folder, and checks that a checkpoint in it may be replaced.

        Raises:
            RuntimeError: the folder holds a checkpoint, and `overwrite` is False.
            PermissionError: the old checkpoint is write-protected.
        """
        save = self._save()
        make_folder(save.layout.folder, sync=self.sync_files)
        save.names_before = names_in(save.layout.folder)
        self._require_overwrite(save.layout, save.names_before)
        save.layout.require_writable(save.names_before)
        if _checkpoint_ranks.staged() is not None:
            # The metadata would call the staged copies pinned, and loads may allocate by it.
            for item in plan.items:
                if item.tensor_data is not None:
                    item.tensor_data.properties.pin_memory = False
        return super(FileSystemWriter, self._copy_for(save)).prepare_local_plan(plan)

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Begins the transaction, and tells each rank how to name its files."""
        save = self._save()
        begun, collective = self._transaction(save), (save.layout.folder / METADATA).exists()
        save.ranks = len(plans)
        return [
            dataclasses.replace(
                plan,
                storage_data=Assignment(
                    plan.storage_data.prefix,
                    begun.tag,
                    begun.lease_name,
                    begun.snapshot,
                    collective,
                ),
            )
            for plan in super().prepare_global_plan(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's items, and returns a finished future of where they lie.

        If a write fails, this removes the rank's new files and raises.
        """
        save = self._save()
        files: list[_File] = []
        try:
            prefix = self._prefix(save, plan)
            files = self._files(save, prefix, plan)
            if self._needs_pytorchs_streams:
                results = self._write_by_pytorch(save, prefix, files, plan, planner)
            else:
                results = self._write_files(save, files, planner)
            if self.sync_files:
                sync_folder(save.layout.folder)
        except BaseException:
            remove_all(path for path, _, _ in files)
            # Other ranks may still be writing. If their file names have no tag, the coordinator
            # keeps its lease, so that no other save takes those names.
            if save.ranks == 1 or (save.transaction and save.transaction.tag):
                self._end(save)
            raise
        save.written = [path for path, _, _ in files]
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Commits the checkpoint, then removes the files of the one that it replaces.

        Raises:
            FileNotFoundError: the save's files were removed before it could commit.
            RuntimeError: another save has committed meanwhile, and `overwrite` is False.
        """
        save = self._save()
        metadata = dataclasses.replace(
            metadata,
            version=filesystem.CURRENT_DCP_VERSION,
            storage_data={result.index: result.storage_data for rank in results for result in rank},
            storage_meta=save.meta,
        )
        # If the files were written without a transaction, no lease has protected them. The commit
        # then checks that the first rank's files still exist.
        if save.transaction is None and results:
            names = {result.storage_data.relative_path for result in results[0]}
            save.written = [save.layout.folder / name for name in names]
        try:
            self._commit(save, pickle.dumps(metadata))
        finally:
            self._end(save)

    @property
    def _needs_pytorchs_streams(self) -> bool:
        """Whether stream extensions or another format leave the writing to PyTorch's code."""
        return bool(self.transforms.extensions) or self.serialization_format.value != "torch_save"

    def _start(self, rank: int | None) -> _Save:
        """Starts a save on this thread. `rank` is None for a save with collectives."""
        thread = self._thread
        # A save is left over if it failed on another rank, which PyTorch does not tell us.
        if thread.save is not None:
            self._end(thread.save)
        path = Path(local_path(self.path, _URL_ADVICE))
        staged = _checkpoint_ranks.staged()
        # A path from `reset` may be that of another thread's save. So this thread's own `reset`
        # comes first, and then the path at staging.
        if path in self._reset_paths.copy():
            path = thread.path or (None if staged is None else staged.path) or path
        thread.path = None
        meta = self.storage_meta()
        if meta is not None and meta.checkpoint_id == self.path:
            meta = dataclasses.replace(meta, checkpoint_id=path)
        # The program may change its working directory during an async save.
        folder = path.absolute()
        sequence = next_sequence() if staged is None else staged.sequence
        thread.save = _Save(CheckpointFolder(folder, rank), sequence, meta)
        return thread.save

    def _save(self) -> _Save:
        return self._thread.save or self._start(None if self.use_collectives else self.rank)

    def _transaction(self, save: _Save) -> Transaction:
        if save.transaction is None:
            make_folder(save.layout.folder, sync=self.sync_files)
            save.transaction = Transaction(save.layout, save.sequence)
        return save.transaction

    def _end(self, save: _Save) -> None:
        self._thread.save = None
        if save.transaction is not None:
            save.transaction.close()

    def _copy_for(self, save: _Save) -> "FileSystemWriter":
        """Returns a copy on which to call PyTorch's methods, which no other save can change."""
        writer = copy.copy(self)
        writer.path, writer.use_collectives = save.layout.folder, save.layout.rank is None
        # `_require_overwrite` does this check. PyTorch's own would mistake the metadata that rank 0
        # has just committed for an old checkpoint.
        writer.overwrite = True
        return writer

    def _require_overwrite(self, layout: CheckpointFolder, names: set[str]) -> None:
        if not self.overwrite and layout.metadata(names):
            raise RuntimeError(f"Checkpoint already exists in {layout.folder} and overwrite=False.")

    def _prefix(self, save: _Save, plan: dcp.SavePlan) -> str:
        """Returns the start of this rank's file names.

        A rank that cannot see the coordinator's lease has a disk of its own, and first removes
        older checkpoints' leftovers from it.
        """
        prefix: str = plan.storage_data.prefix
        assignment = _checkpoint_ranks.take_assignment(plan.storage_data)
        leased = assignment is not None and (save.layout.folder / assignment.lease_name).exists()
        if assignment is not None and not leased:
            save.layout.remove_leftovers(
                save.names_before, assignment.snapshot, assignment.replaces_collective
            )
        tag = "" if assignment is None else assignment.tag
        # The coordinator has checked that the names are free only in its own folder. Without its
        # lease, an old checkpoint may be using them, and this rank then picks its own tag.
        taken = not leased and any(name.startswith(prefix) for name in save.names_before)
        if not tag and (assignment is None or taken):
            tag = os.urandom(6).hex()
        return f"{prefix}{tag}_" if tag else prefix

    def _files(self, save: _Save, prefix: str, plan: dcp.SavePlan) -> list[_File]:
        """Plans this rank's data files. Each inherits the permissions of an old data file."""
        if not self.single_file_per_rank:
            groups = [[item] for item in plan.items]
        elif self._needs_pytorchs_streams:
            groups = [[] for _ in range(self.thread_count)]
        else:
            groups = _checkpoint_data.split(plan.items, self.thread_count)
        old = save.layout.data_files(save.names_before, plan.storage_data.prefix)
        return [
            (
                save.layout.folder / f"{prefix}{number}{filesystem.DEFAULT_SUFFIX}",
                group,
                Permissions.of_first(itertools.chain(old[number : number + 1], old)),
            )
            for number, group in enumerate(groups)
        ]

    def _write_files(
        self, save: _Save, files: list[_File], planner: dcp.SavePlanner
    ) -> list[WriteResult]:
        results = []
        for first in range(0, len(files), MAX_OPEN_FILES):
            batch = files[first : first + MAX_OPEN_FILES]
            with contextlib.ExitStack() as stack:
                outputs = [
                    stack.enter_context(AtomicFile(path, permissions, save.layout.scope))
                    for path, _, permissions in batch
                ]
                results += _checkpoint_data.write_items(outputs, [f[1] for f in batch], planner)
                for output in outputs:
                    output.close(sync=self.sync_files)
                    output.publish()
        return results

    def _write_by_pytorch(
        self,
        save: _Save,
        prefix: str,
        files: list[_File],
        plan: dcp.SavePlan,
        planner: dcp.SavePlanner,
    ) -> list[WriteResult]:
        # PyTorch overwrites an existing file in place, so creating empty files first carries the
        # old permissions over.
        self._write_files(save, [(path, [], old) for path, _, old in files if old], planner)
        renamed = dataclasses.replace(plan, storage_data=filesystem._StoragePrefix(prefix))
        results = super(FileSystemWriter, self._copy_for(save)).write_data(renamed, planner).wait()
        if len(results) != len(plan.items):  # PyTorch only prints the errors of its threads.
            raise OSError(f"a thread failed to write to {save.layout.folder}: see its traceback")
        return results

    def _commit(self, save: _Save, pickled: bytes) -> None:
        """Puts the pickled metadata in place, unless a save that began later has committed."""
        layout, transaction = save.layout, self._transaction(save)
        path = layout.folder / metadata_name(layout.rank)
        old = (layout.folder / name for name in layout.metadata(names_in(layout.folder)))
        with AtomicFile(path, Permissions.of_first(old), layout.scope) as output:
            output.append(pickled)
            output.close(sync=self.sync_files)
            with transaction.committing():
                self._require_overwrite(layout, names_in(layout.folder))
                if layout.holds_later_save(transaction):
                    return
                if lost := [file for file in save.written if not file.exists()]:
                    raise FileNotFoundError(f"{lost[0]} was removed during the save: save again")
                output.publish()
                if self.sync_files:
                    sync_folder(layout.folder)
                if layout.rank is None:
                    layout.remove_rank_metadata(transaction)
        if layout.rank is not None:
            layout.remove_collective_metadata(
                transaction, _checkpoint_ranks.world_size(), sync=self.sync_files
            )
