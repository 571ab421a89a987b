"""Moving between full tensors and shards."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkit import _C, _subclasses
from shardkit import _torch_private as private
from shardkit._mesh import full_tensor, placed_as
from shardkit._parts import parts_of


class Layouts:
    """`parts_of` for many tensors, most of which are sharded alike."""

    def __init__(self) -> None:
        self._known: dict[Any, _C.Layout] = {}

    def of(self, tensor: DTensor) -> _C.Layout:
        local_shape = private.local_of(tensor).shape
        key = (id(tensor.device_mesh), tensor.placements, tensor.shape, local_shape)
        layout = self._known.get(key)
        if layout is None or (len(tensor.placements) > 1 and private.has_own_shard_order(tensor)):
            layout = self._known[key] = _C.Layout(list(tensor.shape), parts_of(tensor))
        return layout


def keep_one_term(tensor: DTensor) -> None:
    """Makes a partial tensor, of which every rank holds the total, reduce to that total."""
    coordinate = tensor.device_mesh.get_coordinate()
    for position, placement in zip(coordinate or (), tensor.placements, strict=False):
        identity = {"sum": 0, "product": 1}.get(getattr(placement, "reduce_op", ""))
        if position > 0 and identity is not None:
            private.local_of(tensor).detach().fill_(identity)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies a tensor of equal full shape, under `no_grad`. Only unlike DTensors communicate."""
    if isinstance(source, DTensor) and not (
        isinstance(target, DTensor) and placed_as(source, private.spec_of(target))
    ):
        source = full_tensor(source)
    if not isinstance(target, DTensor):
        target.copy_(source)
        return
    local = _subclasses.unwrapped(private.local_of(target))
    if isinstance(source, DTensor):
        local.copy_(_subclasses.unwrapped(private.local_of(source)))
    elif not private.is_ordinary_tensor(source := _subclasses.unwrapped(source)):
        local.copy_(_chunk_like(target, source))
    elif not private.is_ordinary_tensor(local):
        values = private.dtensor_like(target, source.new_empty(local.shape, device=local.device))
        copy_into(values, source)
        local.copy_(private.local_of(values))
    else:
        for here, there in _slices_of(target):
            local[here].copy_(source[there])
        keep_one_term(target)


def _slices_of(tensor: DTensor) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """For each part, where it is in the local tensor and in the full one."""
    for offsets, sizes, local_offsets in parts_of(tensor):
        yield tuple(
            tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
            for starts in (local_offsets, offsets)
        )


def _chunk_like(target: DTensor, full: torch.Tensor) -> torch.Tensor:
    mesh = target.device_mesh
    for mesh_dim, placement in enumerate(target.placements):
        if (factor := private.split_factor_of(placement)) is None:
            continue
        if factor > 1:
            raise _C.Error(f"a full {type(full).__name__} cannot be cut as {target.placements}")
        dim = placement.dim  # type: ignore[attr-defined]
        full = _subclasses.chunk_of(full, dim, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim))
    return full


def copy_own_part(full: torch.Tensor, source: torch.Tensor) -> None:
    """Into a plain tensor of the full shape. Of a DTensor it gets only what this rank holds."""
    if not isinstance(source, DTensor):
        full.copy_(source)
        return
    for here, there in _slices_of(source):
        full[there].copy_(private.local_of(source)[here])


def home_of(tensor: torch.Tensor, otherwise: torch.device) -> torch.device:
    """The tensor's device, or for a meta tensor where it will be once it has memory."""
    if not tensor.is_meta:
        return tensor.device
    return (
        torch.device(tensor.device_mesh.device_type) if isinstance(tensor, DTensor) else otherwise
    )


def empty_like(pattern: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    local = private.local_of(pattern)
    if private.is_ordinary_tensor(_subclasses.unwrapped(local)):
        local = torch.empty_like(local, dtype=dtype, device=device, requires_grad=False)
    else:
        local = _subclasses.blank_like(local.detach(), device)
    return private.dtensor_like(pattern, local) if isinstance(pattern, DTensor) else local
