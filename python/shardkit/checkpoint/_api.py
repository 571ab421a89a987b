"""`save`, `async_save` and `load`, with the arguments of torch.distributed.checkpoint's."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _dcp, _reader, _torch_driver
from shardkit.checkpoint._dcp import CheckpointError, PathLike, errors_as_dcps
from shardkit.checkpoint._objects import engine_state
from shardkit.checkpoint._ranks import fail_together, mesh_for, warn

Format = Literal["shardkit", "dcp"]
Rename = Mapping[str, str] | Callable[[str], str | None]


class LoadResult(NamedTuple):
    """Dotted keys, the same on all ranks."""

    missing_keys: list[str]
    """Asked for, and not in the checkpoint."""
    unexpected_keys: list[str]
    """In the checkpoint, and passed over."""


def save(
    state_dict: Any,
    storage_writer: Any = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
    format: Format | None = None,
) -> Metadata:
    """Writes a checkpoint in the folder `checkpoint_id`, and returns once it is durable.

    Whatever happens meanwhile, the folder holds the old checkpoint or the new one, whole. Every
    rank of `process_group` must call it, unless `no_dist`; a failure on one is raised on all. The
    result is read from the folder when it is first used.

    Args:
        state_dict: A tree of tensors, DTensors, modules, optimizers, `Stateful` objects, `PerRank`
            values and plain data.
        storage_writer: PyTorch's `FileSystemWriter`, as another way to give the path. With any
            other writer or planner than PyTorch's default, without `use_collectives`, or for a URL
            other than s3://, PyTorch's own `save` gets the call.
        allow_pickle: Pickle any other object, where it would be refused. `load` must allow it too.
        format: "dcp" for a checkpoint that PyTorch opens too. By default "shardkit".
    """
    if not _dcp.engine_saves(checkpoint_id, storage_writer, planner, use_collectives):
        return _torch_driver.save(  # type: ignore[no-any-return]
            state_dict,
            format,
            background=False,
            checkpoint_id=checkpoint_id,
            storage_writer=storage_writer,
            planner=planner,
            process_group=process_group,
            no_dist=no_dist,
            use_collectives=use_collectives,
        )
    mesh = mesh_for(process_group, no_dist)
    with errors_as_dcps(), engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "save"):
            path = _dcp.path_to_save(checkpoint_id, storage_writer)
            options = _C.Options(mesh, warn, format or "shardkit")
        _C.save(state, path, options)
    return _reader.SavedMetadata.at(path)


class _PendingSave(Future[Metadata]):
    """Asking for the outcome counts as being told of a failure."""

    def __init__(self, job: _C.SaveJob, metadata: Metadata) -> None:
        super().__init__()
        self._job = job
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, args=(metadata,), name="shardkit-save").start()

    def _watch(self, metadata: Metadata) -> None:
        if (failure := self._job.outcome()) is None:
            self.set_result(metadata)
        else:
            self.set_exception(CheckpointError(failure.decode(errors="backslashreplace")))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._job.mark_told()
        return error

    def result(self, timeout: float | None = None) -> Metadata:
        self.exception(timeout)
        return super().result()


def async_save(
    state_dict: Any,
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: AsyncCheckpointerType | None = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
    format: Format | None = None,
) -> Any:
    """`save`, but it returns a future once the state has been copied, which may then change.

    It first waits for the group's previous save. If nobody asks the future for its result, a
    failure is raised by the next load, or by the next save once that has done its own work, or at
    exit makes the process's status 1.

    Args:
        async_checkpointer_type: Either kind gets a thread, which never needs the GIL.
        async_stager: The engine stages in place of PyTorch's stagers. As in PyTorch, one that
            stages in the background makes the result an `AsyncSaveResponse`.
    """
    if not _dcp.engine_saves(checkpoint_id, storage_writer, planner, use_collectives, async_stager):
        return _torch_driver.save(
            state_dict,
            format,
            background=True,
            checkpoint_id=checkpoint_id,
            storage_writer=storage_writer,
            planner=planner,
            process_group=process_group,
            async_checkpointer_type=async_checkpointer_type or AsyncCheckpointerType.THREAD,
            async_stager=async_stager,
            no_dist=no_dist,
            use_collectives=use_collectives,
        )
    mesh = mesh_for(process_group, no_dist)
    with errors_as_dcps(), engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "async_save"):
            path = _dcp.path_to_save(checkpoint_id, storage_writer)
            options = _C.Options(mesh, warn, format or "shardkit")
        pending = _PendingSave(_C.start_save(state, path, options), _reader.SavedMetadata.at(path))
    if not private.stages_in_background(async_stager):
        return pending
    staged: Future[None] = Future()
    staged.set_result(None)
    return AsyncSaveResponse(staged, pending)  # type: ignore[arg-type]


@atexit.register
def _finish_saves() -> None:
    if not _C.finish_saves():
        # An exception here would not change the exit status, and a lost checkpoint must.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def load(
    state_dict: Any,
    storage_reader: Any = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: Any = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
    rename: Rename | None = None,
    strict: bool = True,
) -> LoadResult | None:
    """Fills `state_dict` in place from a checkpoint of any format and number of ranks.

    Entries not asked for are passed over; None and an empty dict ask for whatever was saved there.
    If any entry is missing or misshapen, all such are listed. A load that fails changes nothing,
    also if the files are damaged or a `load_state_dict` raises. Only if a file verifies and then
    cannot be read again is the state partly loaded, and the error says so. Every rank must call it,
    unless `no_dist`.

    Args:
        planner: `DefaultLoadPlanner(allow_partial_load=True)` leaves what is missing as it is. With
            another planner, or a reader of another storage, PyTorch's own `load` gets the call.
        allow_pickle: Unpickle what `save` was allowed to pickle. That can run any code.
        rename: From the checkpoint's dotted keys to those wanted. A mapping replaces a key, or the
            longest part of one before a dot. A function gets each key, and may return None to leave
            the entry out.
        strict: If false, what is missing is left as it is, and the result lists that and what was
            passed over.
    """
    if _dcp.is_fsspec_url(checkpoint_id) or not (
        _reader.engine_reads(storage_reader) and _dcp.engine_plans_load(planner)
    ):
        if rename is not None or not strict:
            raise _C.Error(
                "rename and strict=False need PyTorch's default planner and reader, and a path or "
                "an s3:// URL"
            )
        _torch_driver.load(
            state_dict,
            checkpoint_id=checkpoint_id,
            storage_reader=_reader.for_torch_driver(checkpoint_id, storage_reader, allow_pickle),
            planner=planner,
            process_group=process_group,
            no_dist=no_dist,
        )
        return None
    mesh = mesh_for(process_group, no_dist)
    with errors_as_dcps(), engine_state(state_dict, mesh, allow_pickle) as state:
        with fail_together(mesh, "load"):
            path = _dcp.path_of(checkpoint_id, storage_reader)
            renaming = None if rename is None else _renaming(rename)
        partial = not strict or (planner is not None and planner.allow_partial_load)
        keys = _C.load(state, path, _C.Options(mesh, warn, "shardkit"), not partial, renaming)
    return None if strict else LoadResult(*keys)


def _renaming(rename: Rename) -> Callable[[str], str | None]:
    if isinstance(rename, Mapping):
        return _C.rename_by_prefix(dict(rename))

    def checked(key: str) -> str | None:
        if not isinstance(new := rename(key), str | None):
            raise TypeError(f"rename gave {new!r} for {key!r}; expected a key or None")
        return new

    return checked


def read(
    checkpoint_id: PathLike, keys: Iterable[str] | None = None, *, allow_pickle: bool = False
) -> dict[str, Any]:
    """A checkpoint's contents, with full tensors on the CPU. One process may call it alone.

    Args:
        keys: Dotted paths, such as "step" or "model.head.weight", which are the result's keys.
            By default, everything.
    """
    state = dict.fromkeys([keys] if isinstance(keys, str) else keys or ())
    if _dcp.is_fsspec_url(checkpoint_id):
        raise _C.Error("read needs a path or an s3:// URL; for another URL, load into a state")
    if state or keys is None:
        load(state, checkpoint_id=checkpoint_id, no_dist=True, allow_pickle=allow_pickle)
    return state
