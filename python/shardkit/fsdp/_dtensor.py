"""Mends what DTensor gets silently wrong, once a model has been sharded.

Shards must be of that very class, or torch's foreach optimizers pass them by. So the class itself
is changed.
"""

import functools
import re
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _C, _mesh, _torch_private
from .._torch_private import hide_from_compiler
from . import _row_views
from ._param import fsdp_param_of

aten = torch.ops.aten

_DRAW_IN_PLACE = (
    aten.normal_.default,
    aten.uniform_.default,
    aten.bernoulli_.float,
    aten.cauchy_.default,
    aten.exponential_.default,
    aten.geometric_.default,
    aten.log_normal_.default,
    *(getattr(aten.random_, overload) for overload in ("default", "from", "to")),
)
_DRAW_LIKE = (
    aten.rand_like.default,
    aten.randn_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
)

_FOREACH_IN_PLACE = [
    getattr(operator, overload)
    for operator in (getattr(aten, n) for n in dir(torch) if re.fullmatch(r"_foreach_\w+_", n))
    for overload in operator.overloads()
]

_meshes: "weakref.WeakSet[DeviceMesh]" = weakref.WeakSet()


def watch_mesh(mesh: DeviceMesh) -> None:
    _meshes.add(mesh)
    _install()


@functools.cache
def _install() -> None:
    DTensor.data = property(_get_data, _set_data)  # type: ignore[assignment]
    for operator in (*_DRAW_IN_PLACE, *_DRAW_LIKE):
        _torch_private.handle_dtensor_operator(operator, _draw)
    _torch_private.handle_dtensor_operator(aten.view_as_real.default, _view_as_real)
    _torch_private.handle_dtensor_operator(torch.ops.c10d.allreduce_.default, _all_reduce)
    for operator in _FOREACH_IN_PLACE:
        _torch_private.handle_dtensor_operator(operator, _report_edits)
    for operator in _row_views.OPERATORS:
        _torch_private.handle_dtensor_operator(operator, _view_rows)


@hide_from_compiler
def _get_data(tensor: DTensor) -> torch.Tensor:
    """Edits of the result count for nothing in autograd, but the engine must see them."""
    alias: torch.Tensor = _torch_private.TENSOR_DATA.__get__(tensor)
    _C.watch_alias(alias, _torch_private.local_of(tensor))
    return alias


@hide_from_compiler
def _set_data(tensor: Any, value: torch.Tensor) -> None:
    """torch's own setter changes the wrapper alone, and leaves the values as they were."""
    fsdp_param = fsdp_param_of(tensor)
    if (
        fsdp_param is not None
        and tensor is not fsdp_param.unsharded
        and isinstance(value, torch.Tensor)
    ):
        value = fsdp_param.as_data(value)
    _torch_private.TENSOR_DATA.__set__(tensor, value)
    _C.report_edit(_torch_private.local_of(tensor))
    _torch_private.take_local(tensor, value)


def _view_as_real(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For uneven shards torch's is a gathered copy, so Adam's step on a complex weight is lost."""
    (tensor,) = args
    if not _is_on_our_mesh(tensor):
        return NotImplemented
    local = operator(_torch_private.local_of(tensor))
    pattern = operator(_blank_like(tensor, "meta"))
    spec = _torch_private.make_spec(tensor.device_mesh, tensor.placements, pattern, local.dtype)
    return _torch_private.make_dtensor(local, spec)


def _all_reduce(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """FSDP2 leaves an added parameter plain, so programs reduce its gradient by hand. Here that is
    a DTensor and the mean already: all ranks hold the same one, which a sum only scales."""
    (tensor,), group, *rest = args
    ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
    if (
        not _is_on_our_mesh(tensor)
        or any(placement.is_partial() for placement in tensor.placements)
        or not set(ranks) <= set(_mesh.ranks_of(tensor.device_mesh))
    ):
        return NotImplemented
    probe = torch.tensor([1.0, 2.0], device=_mesh.device_of(tensor.device_mesh))
    _, work = operator([probe], group, *rest, **kwargs)
    if work is not None:
        work.wait()
    factor, twice = probe.tolist()
    if twice != 2 * factor:
        raise NotImplementedError("all_reduce of a DTensor takes a sum, mean, minimum or maximum")
    return [tensor if factor == 1 else tensor.mul_(factor)], work


def _report_edits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Foreach operators count no edits of DTensors, and clipping changes gradients with them."""
    for tensor in args[0]:
        _C.report_edit(_torch_private.local_of(tensor))
    return NotImplemented


def _view_rows(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (
        _row_views.view_rows(operator, args, kwargs) if _is_on_our_mesh(args[0]) else NotImplemented
    )


def _is_on_our_mesh(tensor: DTensor) -> bool:
    return type(_torch_private.local_of(tensor)) is torch.Tensor and tensor.device_mesh in _meshes


def _blank_like(tensor: DTensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _draw(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On CPUs each rank would draw its shard by itself, and with one seed all the same numbers.

    Here each draws the full tensor and keeps its rows. So one seed gives the plain model's values,
    and the ranks' generators stay in step.
    """
    tensor = args[0]
    local = _torch_private.local_of(tensor)
    if not (local.is_cpu and _is_on_our_mesh(tensor)) or any(
        placement.is_partial() for placement in tensor.placements
    ):
        return NotImplemented
    full = operator(_blank_like(tensor, "cpu"), *args[1:], **kwargs)
    cut = distribute_tensor(full, tensor.device_mesh, tensor.placements, src_data_rank=None)
    rows = _torch_private.local_of(cut)
    if operator in _DRAW_IN_PLACE:
        local.copy_(rows)
        return tensor
    return _torch_private.dtensor_like(
        tensor, torch.empty_like(local, dtype=rows.dtype).copy_(rows)
    )
