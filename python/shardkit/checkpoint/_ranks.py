"""What the calls that every rank makes have in common."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardkit import _C
from shardkit._mesh import mesh_of_group, solo_mesh

_locks: "WeakKeyDictionary[_C.Mesh, threading.RLock]" = WeakKeyDictionary()


def mesh_for(group: dist.ProcessGroup | None, no_dist: bool) -> _C.Mesh:
    return solo_mesh() if no_dist else mesh_of_group(group)


def lock_of(mesh: _C.Mesh) -> "threading.RLock":
    """Hold it for the whole of a save or a load: a mesh serves one thread at a time."""
    return _locks.setdefault(mesh, threading.RLock())


def reason_of(error: BaseException) -> bytes:
    reason = str(error) if isinstance(error, _C.Error) else f"{type(error).__name__}: {error}"
    return reason.encode(errors="backslashreplace")


@contextlib.contextmanager
def fail_together(mesh: _C.Mesh, operation: str) -> Iterator[None]:
    """If the block raises on any rank, all raise the lowest such rank's reason."""
    try:
        yield
    except Exception as error:
        _C.agree(mesh, operation, reason_of(error))
        raise
    _C.agree(mesh, operation, None)


def warn(line: str) -> None:
    """For a public function, and for the engine while that calls it."""
    warnings.warn(line, stacklevel=3)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk over a state makes many objects and no cycles, and a collection scans the model."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
