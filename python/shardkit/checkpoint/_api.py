"""`save`, `async_save` and `load`, with the arguments of torch.distributed.checkpoint's."""

import atexit
import os
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from shardkit import _C
from shardkit.checkpoint._dcp import PathLike, path_to_load, path_to_save
from shardkit.checkpoint._objects import engine_state
from shardkit.checkpoint._ranks import fail_together, mesh_for, warn
from shardkit.checkpoint._reader import StorageReader


def save(
    state_dict: Any,
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> None:
    """Writes a checkpoint in the folder `checkpoint_id`, and returns once it is durable.

    Whatever happens meanwhile, the folder holds the old checkpoint or the new one, whole. Every
    rank of `process_group` must call it, unless `no_dist`; a failure on one is raised on all.

    Args:
        state_dict: A tree of tensors, DTensors, modules, optimizers, `Stateful` objects, `PerRank`
            values and plain data.
        storage_writer: PyTorch's `FileSystemWriter`, as another way to give the path.
        allow_pickle: Pickle any other object, where it would be refused. `load` must allow it too.
    """
    mesh = mesh_for(process_group, no_dist)
    with engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "save"):
            path = path_to_save(
                checkpoint_id, storage_writer, planner, use_collectives=not use_collectives
            )
        _C.save(state, path, _C.Options(mesh, warn))


class _PendingSave(Future[None]):
    """Asking for the outcome counts as being told of a failure."""

    def __init__(self, job: _C.SaveJob) -> None:
        super().__init__()
        self._job = job
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, name="shardkit-save").start()

    def _watch(self) -> None:
        if (failure := self._job.outcome()) is None:
            self.set_result(None)
        else:
            self.set_exception(_C.Error(failure.decode(errors="backslashreplace")))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._job.mark_told()
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error


def async_save(
    state_dict: Any,
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> Future[None]:
    """`save`, but it returns once the state has been copied; the caller may then change it.

    It first waits for the group's previous save. If nobody asks the future for its result, a
    failure is raised by the next load, or by the next save once that has done its own work, or at
    exit makes the process's status 1.
    """
    mesh = mesh_for(process_group, no_dist)
    with engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "async_save"):
            path = path_to_save(
                checkpoint_id,
                storage_writer,
                planner,
                use_collectives=not use_collectives,
                async_checkpointer_type=getattr(async_checkpointer_type, "name", "THREAD")
                != "THREAD",
                async_stager=async_stager is not None,
            )
        return _PendingSave(_C.start_save(state, path, mesh))


@atexit.register
def _finish_saves() -> None:
    if not _C.finish_saves():
        # An exception here would not change the exit status, and a lost checkpoint must.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def load(
    state_dict: Any,
    *,
    checkpoint_id: PathLike | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Fills `state_dict` in place from a checkpoint of any format and number of ranks.

    Entries not asked for are passed over; None and an empty dict ask for whatever was saved there.
    If any entry is missing or misshapen, all such are listed. A load that fails changes nothing,
    also if the files are damaged or a `load_state_dict` raises. Only if a file verifies and then
    cannot be read again is the state partly loaded, and the error says so. Every rank must call it,
    unless `no_dist`.

    Args:
        allow_pickle: Unpickle what `save` was allowed to pickle. That can run any code.
    """
    mesh = mesh_for(process_group, no_dist)
    with engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "load"):
            path = path_to_load(checkpoint_id, storage_reader, planner, StorageReader)
        _C.load(state, path, _C.Options(mesh, warn))


def read(
    checkpoint_id: PathLike, keys: Iterable[str] | None = None, *, allow_pickle: bool = False
) -> dict[str, Any]:
    """A checkpoint's contents, with full tensors on the CPU. One process may call it alone.

    Args:
        keys: Dotted paths, such as "step" or "model.head.weight", which are the result's keys.
            By default, everything.
    """
    state = dict.fromkeys([keys] if isinstance(keys, str) else keys or ())
    if state or keys is None:
        load(state, checkpoint_id=checkpoint_id, no_dist=True, allow_pickle=allow_pickle)
    return state
