"""The steps that saves and loads share. Every rank must take them."""

import atexit
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import mesh_of_group, solo_mesh
from shardkit.checkpoint import _hints, _shards
from shardkit.checkpoint._collector import collector_paused
from shardkit.checkpoint._describe import Description
from shardkit.checkpoint._owners import Change
from shardkit.checkpoint._restore import Restoration
from shardkit.checkpoint._values import Mark

_LOADED_WHOLE = (
    "optimizer.state_dict() does not show how state that it lacks is sharded, so that is loaded "
    "whole; for a sharded model, pass the optimizer itself or use get_optimizer_state_dict"
)


def mesh_for(group: dist.ProcessGroup | None, no_dist: bool) -> _C.Mesh:
    return solo_mesh() if no_dist else mesh_of_group(group)


_turns: "WeakKeyDictionary[_C.Mesh, threading.RLock]" = WeakKeyDictionary()


def turn(mesh: _C.Mesh) -> "threading.RLock":
    """Hold it for the whole of a save or a load: a mesh serves one thread at a time."""
    return _turns.setdefault(mesh, threading.RLock())


@contextlib.contextmanager
def together(mesh: _C.Mesh, operation: str) -> Iterator[None]:
    """If the block raises on any rank, all raise the lowest such rank's reason."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, _C.Error) else f"{type(error).__name__}: {error}"
        _C.agree(mesh, operation, reason.encode(errors="backslashreplace"))
        raise
    _C.agree(mesh, operation, None)


def warn_of(operation: str, lines: Iterable[str], stacklevel: int = 4) -> None:
    for line in lines:
        warnings.warn(f"{operation}: {line}", stacklevel=stacklevel)


def describe(state: object, mesh: _C.Mesh, operation: str, allow_pickle: bool) -> _C.StateDict:
    with together(mesh, operation), collector_paused():
        described = Description(state, mesh.rank, loading=False, allow_pickle=allow_pickle)
        warn_of(operation, described.warnings)
    return described.native


def _loads_sharded_state_whole(asked: Description, match: _C.Match) -> bool:
    if not asked.lacks_placements:
        return False
    sharded = {tensor.shape for tensor in asked.tensors if isinstance(tensor, DTensor)}
    return any(like is None and local.shape in sharded for local, like in match.new_tensors())


def fill(state: Any, source: _C.Source, mesh: _C.Mesh, allow_pickle: bool) -> None:
    with together(mesh, "load"), collector_paused():
        asked = Description(state, mesh.rank, loading=True, allow_pickle=allow_pickle)
    match = _C.match(asked.native, source, mesh)
    with together(mesh, "load"), collector_paused():
        tensors = list(asked.tensors)
        for local, like in match.new_tensors():
            pattern = None if like is None else tensors[like]
            tensor = private.dtensor_like(pattern, local) if isinstance(pattern, DTensor) else local
            _hints.unowned.add(tensor)
            tensors.append(tensor)
        restoration = Restoration(tensors.__getitem__, asked.owners, allow_pickle)
        if restoration.build(match.tree(Mark), state, "", True) is not state:
            raise _C.Error("the state must be a dict or a Stateful, and so must the checkpoint's")
    warn_of("load", match.warnings())
    if _loads_sharded_state_whole(asked, match):
        warn_of("load", [_LOADED_WHOLE])
    undo = _plan_undo(asked, restoration, mesh)
    match.read(source, mesh)
    try:
        with together(mesh, "load"), collector_paused():
            for position in match.filled():
                filled: torch.Tensor = tensors[position]
                if isinstance(filled, DTensor) and any(p.is_partial() for p in filled.placements):
                    _shards.keep_one_term(filled)
            _apply_all(restoration.changes)
    except Exception as error:
        try:
            _apply_all(undo)
        except Exception as again:
            raise _C.Error(
                f"{error}; putting back the earlier state failed too: {again}"
            ) from error
        raise


def _plan_undo(asked: Description, restoration: Restoration, mesh: _C.Mesh) -> list[Change]:
    """Nothing, unless some rank will run a setter that may refuse what was loaded."""
    if not _C.any_rank(mesh, "load", any(owner.may_refuse() for owner in asked.owners.values())):
        return []
    with together(mesh, "load"), collector_paused():
        backup = _C.Backup([private.awaited(private.local_of(t)) for t in asked.tensors])
        return [backup.put_back, *restoration.plan_undo()]


def _apply_all(changes: Iterable[Change]) -> None:
    """The other ranks may wait for this one in a later change, so all run before one raises."""
    # What is set now has come through this loader, or was never loaded.
    _hints.stateless.clear()
    errors = []
    for change in changes:
        try:
            change()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


@atexit.register
def _finish_saves() -> None:
    if not _C.finish_saves():
        # An exception here would not change the exit status, and a lost checkpoint must.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
