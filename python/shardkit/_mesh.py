"""The engine's meshes, which have communicators of their own beside torch's process groups."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from hashlib import sha256
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from . import _C, _torch_private
from ._torch_private import PrefixStore, Store, TCPStore

_CPU = torch.device("cpu")

# Connecting takes all ranks, and they need not drop a model at the same time. So a mesh stays until
# the default process group goes.
_meshes: WeakKeyDictionary[object, dict[str, _C.Mesh]] = WeakKeyDictionary()
_device_meshes: dict[tuple[str, tuple[int, ...]], DeviceMesh] = {}
_trains_on_cpus = threading.Event()

#: By device type: how to make a communicator whose own collectives are used. It is given a store,
#: this rank, their number, the timeout, their ranks in the job, and the device.
BACKENDS: dict[str, Callable[..., object]] = {"cuda": _torch_private.nccl_backend}


@atexit.register
def _close() -> None:
    _C.close_communicators(hasattr(sys, "last_value"))  # That is an uncaught exception.
    # A worker of torch's Gloo group needs the GIL to drop the tensors of its last collective, and
    # aborts the process if Python is finalising by then. A DeviceMesh keeps those alive past
    # `destroy_process_group`, and nothing can join them, so they are given a moment.
    if _trains_on_cpus.is_set():
        time.sleep(0.1)


def _store_host(store: Store) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else ""


def _known_meshes() -> dict[str, _C.Mesh]:
    """Forgets those of an earlier default process group."""
    if dist.group.WORLD not in _meshes:
        _device_meshes.clear()
        _meshes.clear()
    return _meshes.setdefault(dist.group.WORLD, {})


def _name_of(purpose: str, ranks: Sequence[int], device: torch.device) -> str:
    """What one rank might get wrong is left out, so that the others hear of it."""
    return sha256(repr((purpose, list(ranks), device.type)).encode()).hexdigest()[:16]


def _connect(purpose: str, ranks: Sequence[int], replicas: int, device: torch.device) -> _C.Mesh:
    if device.type != "cpu" and device.type not in BACKENDS:
        raise NotImplementedError(f"shardkit runs on cpu and cuda meshes, not on {device.type}")
    if dist.get_rank() not in ranks:
        raise ValueError(f"rank {dist.get_rank()} is not among the mesh's ranks {list(ranks)}")
    name = _name_of(purpose, ranks, device)
    key = f"{name}/{replicas}/{os.environ.get('SHARDKIT_TRANSPORT', '')}"
    known = _known_meshes()
    if key not in known:
        if device.type == "cpu" and (purpose == "training" or default_device_type() == "cpu"):
            _trains_on_cpus.set()
        store = _torch_private.default_store()
        simulated = purpose != "checkpoint" and dist.get_backend() == "fake"
        backend = _torch_private.fake_backend if simulated else BACKENDS.get(device.type)
        known[key] = _C.Mesh(
            store=None if simulated else PrefixStore(f"shardkit/{name}", store),
            rank=ranks.index(dist.get_rank()),
            job_ranks=ranks,
            replicas=replicas,
            device=device,
            timeout=_torch_private.default_timeout(),
            master_host=_store_host(store),
            rank_0_hosts_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            make_backend=backend and partial(backend, device=device),
            trains=purpose == "training",
        )
    return known[key]


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return _CPU
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())


def full_tensor(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """A DTensor's full tensor, also if its shards are offloaded. Every rank must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = _torch_private.local_of(tensor).detach()
    moved = local if local.is_meta else local.to(device_of(tensor.device_mesh), copy=copy)
    return _torch_private.make_dtensor(moved, _torch_private.spec_of(tensor)).full_tensor()


def placed_as(tensor: torch.Tensor, spec: _torch_private.Spec) -> bool:
    own = _torch_private.spec_of(tensor)
    return own is spec or (own.mesh == spec.mesh and own.placements == spec.placements)


def over_ranks(tensor: torch.Tensor, mesh: DeviceMesh, mean: bool = False) -> torch.Tensor:
    """Gives a tensor that is not sharded the first rank's values, or the ranks' mean."""
    local = _torch_private.local_of(tensor).detach()
    if local.is_meta:
        return tensor
    moving = local.to(device_of(mesh), copy=True, memory_format=torch.contiguous_format)
    for group in mesh.get_all_groups():
        if mean:
            dist.all_reduce(moving.div_(group.size()), group=group)
        else:
            dist.broadcast(moving, group=group, group_src=0)
    local.copy_(moving)
    return tensor


def ranks_of(mesh: DeviceMesh) -> list[int]:
    return mesh.mesh.flatten().tolist()


def training_mesh(mesh: DeviceMesh, replicas: int) -> _C.Mesh:
    """The first call for a mesh is collective."""
    return _connect("training", ranks_of(mesh), replicas, device_of(mesh))


def mesh_on_device(ranks: Sequence[int], like: DeviceMesh) -> _C.Mesh:
    """For small things that stay on an accelerator. The first call is collective."""
    device = device_of(like)
    name = _name_of("training", ranks, device)
    known = (mesh for key, mesh in _known_meshes().items() if key.startswith(name))
    return next(known, None) or _connect("training", ranks, 1, device)


def mesh_of_ranks(ranks: Sequence[int]) -> _C.Mesh:
    """For agreeing on small things, apart from training. The first call is collective."""
    return _connect("agreement", ranks, 1, _CPU)


def mesh_of_group(group: dist.ProcessGroup | None = None) -> _C.Mesh:
    """For checkpoints, which a thread may save during training. One rank if there is no group."""
    if not dist.is_initialized():
        return solo_mesh()
    return _connect("checkpoint", dist.get_process_group_ranks(group or dist.group.WORLD), 1, _CPU)


_solo: dict[int, _C.Mesh] = {}


def solo_mesh() -> _C.Mesh:
    """This process alone."""
    if os.getpid() not in _solo:
        _solo[os.getpid()] = _C.Mesh(None, 0, [0], 1, _CPU, timedelta(minutes=10), "", True, None)
    return _solo[os.getpid()]


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def world_device_mesh(device_type: str, shards: int | None = None) -> DeviceMesh:
    """All ranks, in one row or in rows of ``shards``. The first call is collective."""
    if not dist.is_initialized():
        return init_device_mesh(device_type, (int(os.environ.get("WORLD_SIZE", "1")),))
    _known_meshes()
    size = dist.get_world_size()
    shape = (size,) if shards is None else (size // shards, shards)
    if (device_type, shape) not in _device_meshes:
        names = None if shards is None else ("replicate", "shard")
        _device_meshes[device_type, shape] = init_device_mesh(
            device_type, shape, mesh_dim_names=names
        )
    return _device_meshes[device_type, shape]
