"""The steps that saves and loads share. Every rank must take them."""

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import mesh_of_group, solo_mesh
from shardkit.checkpoint import _hints, _shards
from shardkit.checkpoint._describe import Description
from shardkit.checkpoint._restore import Restoration
from shardkit.checkpoint._values import Mark


def mesh_for(group: dist.ProcessGroup | None, no_dist: bool) -> _C.Mesh:
    return solo_mesh() if no_dist else mesh_of_group(group)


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


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes many objects and no cycles, and a full collection scans the whole model."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def warn_of(operation: str, lines: Iterable[str]) -> None:
    for line in lines:
        warnings.warn(f"{operation}: {line}", stacklevel=4)


def describe(state: object, mesh: _C.Mesh, operation: str, allow_pickle: bool) -> _C.StateDict:
    with together(mesh, operation), collector_paused():
        return Description(state, mesh.rank, loading=False, allow_pickle=allow_pickle).native


def fill(state: Any, source: _C.Source, mesh: _C.Mesh, allow_pickle: bool) -> None:
    # A rank that holds nothing asks for a mapping that need not exist, and takes its part.
    wanted = {None: {}} if isinstance(state, _hints.OnRankZero) else state
    with together(mesh, "load"), collector_paused():
        asked = Description(wanted, mesh.rank, loading=True, allow_pickle=allow_pickle)
    match = _C.match(asked.native, source, mesh)
    with together(mesh, "load"), collector_paused():
        tensors = list(asked.tensors)
        for local, like in match.new_tensors():
            pattern = None if like is None else tensors[like]
            tensor = private.dtensor_like(pattern, local) if isinstance(pattern, DTensor) else local
            _hints.unowned.add(tensor)
            tensors.append(tensor)
        restoration = Restoration(tensors.__getitem__, asked.owners, allow_pickle)
        if restoration.build(match.tree(Mark), wanted, "", True) is not wanted:
            raise _C.Error("the state must be a dict or a Stateful, and so must the checkpoint's")
    warn_of("load", match.warnings())
    match.read(source, mesh)
    with together(mesh, "load"), collector_paused():
        for position in match.filled():
            filled: torch.Tensor = tensors[position]
            if isinstance(filled, DTensor) and any(p.is_partial() for p in filled.placements):
                _shards.keep_one_term(filled)
        for change in restoration.changes:
            change()


@atexit.register
def _finish_saves() -> None:
    if not _C.finish_saves():
        # An exception here would not change the exit status, and a lost checkpoint must.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
