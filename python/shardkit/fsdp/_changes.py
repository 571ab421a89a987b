"""Follows what a program does to its modules after sharding: adapters, a new head, a new tie."""

import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from .. import _C, _mesh
from .._subclasses import gathers_itself
from .._torch_private import hide_from_compiler
from . import _build, _row_views, _superseded
from ._param import FSDPParam, fsdp_param_of
from ._scan import ModuleScan
from ._state import UnitOptions, UnitState, living_places


@hide_from_compiler
def before_pass(reference: "weakref.ref[UnitState]", caller: _C.Caller) -> None:
    root = reference()
    assert root is not None
    _row_views.write_back()
    for state in _states_to_run(root, caller):
        for show_edits in state.summons:
            show_edits()
        for fsdp_param in state.params if state.options.subclasses else ():
            fsdp_param.follow_subclass()
            if fsdp_param.subclass is not None:
                fsdp_param.subclass.check(fsdp_param.name, state.mesh)
        if state.unset.watched and caller != _C.Caller.UNSHARD:
            state.unset.check(state.unit.name)


def register_sharded_for_unsharded(
    module: nn.Module, name: str, param: nn.Parameter
) -> nn.Parameter | None:
    """After a forward, ``a.weight = b.weight`` reads the unsharded form; the tie gets the other."""
    fsdp_param = fsdp_param_of(param)
    return (
        fsdp_param.sharded
        if fsdp_param is not None and param is fsdp_param.unsharded and fsdp_param.is_shown()
        else None
    )


def _states_to_run(state: UnitState, caller: _C.Caller) -> Iterator[UnitState]:
    rescan(state, may_shard=caller != _C.Caller.COMPILED_GRAPH)
    yield state
    for reference in state.children:
        if (child := reference()) is not None:
            yield from _states_to_run(child, caller)


@hide_from_compiler
def rescan(state: UnitState, may_shard: bool = True) -> None:
    """Every rank must call it if the unit has gained or lost a parameter."""
    if state.is_unchanged():
        return
    state.unit.keep_writes()
    for owner in (state, *state.tied_owners):
        for fsdp_param in owner.params:
            fsdp_param.take_replacement()
    roots = [root for reference in state.roots if (root := reference()) is not None]
    scan = (
        ModuleScan(roots, (), state.living_ignored_places())
        if state.fixed_places is None
        else ModuleScan.of_part(roots, living_places(state.fixed_places))
    )
    new = [found for found in scan.found.values() if fsdp_param_of(found.param) is None]
    if new and not may_shard:
        raise RuntimeError(
            f"{new[0].name!r} was added to unit {state.unit.name!r} after this graph was compiled; "
            "call the model's state_dict() once, which shards it"
        )
    plans = _build.agree_on_plans(scan, state.options, state.mesh, _plan_added) if new else {}
    fsdp_params = [
        fsdp_param_of(found.param) or _shard_added(found.param, plans[key], state)
        for key, found in scan.found.items()
    ]
    if new:
        _superseded.update_optimizers()

    state.unit.reshard()  # Only now, since a new parameter may lie in unsharded memory.
    _build.detach(state, scan)
    own = _build.install_params(scan, fsdp_params, state)
    # One stays if another unit's modules use it, or if its gradient may not be complete yet.
    pending = state.unit.has_pending
    own |= {
        fsdp_param: fsdp_param.name
        for fsdp_param in state.params
        if (fsdp_param.places or pending) and fsdp_param not in own
    }
    if set(own) != set(state.params):
        state.set_params(own)
    _build.attach(state, scan, fsdp_params)


def _lies_on_shards(param: torch.Tensor, options: UnitOptions) -> bool:
    """Whether it is a DTensor on the unit's own mesh, as a copy of a sharded parameter is."""
    layout = options.layout
    return isinstance(param, DTensor) and layout.outer is None and param.device_mesh == layout.mesh


def _blank_like(param: torch.Tensor) -> nn.Parameter:
    blank = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype, device="meta")
    return nn.Parameter(blank, param.requires_grad)


def _plan_added(param: nn.Parameter, options: UnitOptions) -> _build.Plan:
    if not isinstance(param, nn.Parameter):
        raise TypeError(
            f"it was replaced by a {type(param).__name__} of {list(param.shape)} that is no "
            "Parameter. To call the model with other weights, give it DTensors like its own"
        )
    if options.subclasses or gathers_itself(param):
        raise TypeError("a tensor subclass cannot come or go after sharding; convert it before")
    if not _lies_on_shards(param, options):
        return _build.plan_for(param, options)
    if isinstance(param, DTensor) and isinstance(placement := param.placements[-1], Shard):
        return _build.Plan(
            options.layout.spec_for(_blank_like(param), placement.dim), placement.dim
        )
    return _build.plan_for(_blank_like(param), options)


@torch.inference_mode(False)
@torch.no_grad()
def _shard_added(param: nn.Parameter, plan: _build.Plan, state: UnitState) -> FSDPParam:
    options, mesh = state.options, state.options.layout.mesh
    if not _lies_on_shards(param, options):
        # Ranks may well have other seeds by now, and a gradient so far is each rank's own.
        fsdp_param = _build.make_param(_mesh.over_ranks(param, mesh), plan, options, state.mesh)
        if state.mesh.any("fully_shard", param.grad is not None):
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            fsdp_param.sharded.grad = fsdp_param.cut(_mesh.over_ranks(grad, mesh, mean=True))
    elif isinstance(param, DTensor) and _mesh.placed_as(param, plan.spec):
        return _build.make_param(_blank_like(param), plan, options, state.mesh, sharded=param)
    else:
        full = nn.Parameter(_mesh.full_tensor(param), param.requires_grad)
        vars(full).update(vars(param))
        fsdp_param = _build.make_param(full, plan, options, state.mesh)
    _superseded.supersede(param, fsdp_param)
    return fsdp_param
