"""Makes one unit out of modules."""

import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn
from torch.distributed.tensor import Shard

from .. import _C, _mesh, _torch_private
from .._torch_private import Spec
from . import _direct_calls, _dtensor
from ._param import FSDPParam, fsdp_param_of
from ._scan import ModuleScan
from ._state import STATE, UnitOptions, UnitState, owner_of

#: How a parameter is to be sharded: its spec, and the dimension that is cut.
Plan = tuple[Spec, int]


def _refuse_subclass(param: torch.Tensor) -> None:
    local = _torch_private.local_of(param)
    if not _torch_private.is_ordinary_tensor(local):
        raise TypeError(
            f"it is a {type(local).__name__}, and only ordinary tensors and DTensors can be "
            "sharded; list it in ignored_params"
        )


def _shard_dim(param: nn.Parameter, options: UnitOptions) -> int:
    placement = options.placement_fn(param) if options.placement_fn else None
    if placement is None:
        return 0
    if not isinstance(placement, Shard):
        raise TypeError(
            f"shard_placement_fn must return a Shard or None, not {type(placement).__name__}; to "
            "put parameters on another mesh, call fully_shard on their module with that mesh"
        )
    if param.ndim > 0 and not -param.ndim <= placement.dim < param.ndim:
        raise ValueError(f"it has {param.ndim} dimensions, so it cannot be placed as {placement}")
    return placement.dim % max(param.ndim, 1)


def plan_for(param: nn.Parameter, options: UnitOptions) -> Plan:
    _refuse_subclass(param)
    dim = _shard_dim(param, options)
    return options.layout.spec_for(param, dim), dim


def _keep_across(reshard: bool | int | None, shards: int) -> tuple[bool | None, int]:
    if reshard is None or isinstance(reshard, bool):
        return reshard, 0
    if not isinstance(reshard, int) or not 1 <= reshard <= shards or shards % reshard != 0:
        raise ValueError(
            f"fully_shard: reshard_after_forward must be a bool or divide {shards}, not {reshard!r}"
        )
    return reshard > 1, reshard if 1 < reshard < shards else 0


def agree_on_plans(
    scan: ModuleScan,
    options: UnitOptions,
    mesh: _C.Mesh,
    make_plan: Callable[[nn.Parameter, UnitOptions], Plan] = plan_for,
) -> dict[int, Plan]:
    """One for each parameter found that is not sharded yet. All ranks raise unless they agree."""
    lines = []
    problem = ""
    plans = {}
    for key, found in scan.found.items():
        param = found.param
        if (fsdp_param := fsdp_param_of(param)) is not None:
            lines.append(f'"{found.name}" tied to a sharded weight')
            if fsdp_param.mesh is not mesh:
                problem = f'"{found.name}" is tied to a weight on another mesh'
            continue
        try:
            plans[key] = _, dim = make_plan(param, options)
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f'"{found.name}": {error}'
            break
        kind = f"{str(param.dtype).removeprefix('torch.')} {list(param.shape)}"
        lines.append(f'"{found.name}" {kind}{f" on dimension {dim}" * bool(dim)}')
        lines[-1] += " on the meta device" * param.is_meta
    precision = options.precision
    lines.append(f"param_dtype {precision.param_dtype} and reduce_dtype {precision.reduce_dtype}")
    lines.append(f"reshard_after_forward {options.reshard_after_forward}")
    _C.Unit.check_same_everywhere(mesh, lines, problem)
    return plans


def make_param(
    original: torch.Tensor,
    plan: Plan,
    options: UnitOptions,
    mesh: _C.Mesh,
    sharded: nn.Parameter | None = None,
) -> FSDPParam:
    home = torch.device("cpu") if options.offload else _mesh.device_of(options.layout.mesh)
    _dtensor.watch_mesh(plan[0].mesh)
    return FSDPParam(original, *plan, mesh, home, options.layout.own_dims(), sharded)


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if not buffer.is_meta and buffer.device != device:
            _torch_private.buffers_of(module)[name] = buffer.to(device)


def install_params(
    scan: ModuleScan, fsdp_params: Sequence[FSDPParam], state: UnitState | None
) -> dict[FSDPParam, str]:
    """Puts each sharded parameter in its places. Returns those that no other unit owns, named."""
    own = {}
    for found, fsdp_param in zip(scan.found.values(), fsdp_params, strict=True):
        for module, name in found.places:
            fsdp_param.install(module, name, scan.unit)
        if owner_of(fsdp_param) in (None, state):
            own[fsdp_param] = found.name
    scan.found.clear()  # The originals can go before the engine allocates.
    return own


def detach(state: UnitState, scan: ModuleScan) -> None:
    """Forgets where the unit's modules had their parameters."""
    _direct_calls.remove_hooks(state)
    for owner in (state, *state.tied_owners):
        for fsdp_param in owner.params:
            fsdp_param.places = [place for place in fsdp_param.places if place.unit != scan.unit]


def attach(state: UnitState, scan: ModuleScan, fsdp_params: Sequence[FSDPParam]) -> None:
    """Ties a unit that has its parameters to the modules, and to the units in and beside them."""
    owners = dict.fromkeys(map(owner_of, fsdp_params))
    state.tied_owners = [owner for owner in owners if owner is not None and owner is not state]
    state.unit.set_tied_owners([owner.unit for owner in state.tied_owners])
    for prefix, module in scan.modules:
        _move_buffers(module, state.device)
        state.unset.watch(module, prefix)
    for module, has_units in scan.callable_alone:
        _direct_calls.add_hook(state, module, has_units)
    state.unit.set_children([(path, child.unit) for path, child in scan.children.values()])
    state.children = [weakref.ref(child) for _, child in scan.children.values()]
    for _, child in scan.children.values():
        child.mirror_unit()
    state.ignored_places = [(weakref.ref(module), name) for module, name in scan.ignored_places]
    state.snapshots = scan.snapshots()


def build_unit(
    roots: Sequence[nn.Module], options: UnitOptions, ignored: Collection[nn.Parameter]
) -> UnitState:
    """Every rank must call it."""
    layout = options.layout
    mesh = _mesh.training_mesh(layout.mesh, layout.replicas)
    reshard, keep_across = _keep_across(options.reshard_after_forward, mesh.shards)
    scan = ModuleScan(roots, ignored)
    plans = agree_on_plans(scan, options, mesh)
    fsdp_params = [
        fsdp_param_of(found.param) or make_param(found.param, plans[key], options, mesh)
        for key, found in scan.found.items()
    ]
    state = UnitState(mesh, options, roots, install_params(scan, fsdp_params, None), keep_across)
    state.unit.reshard_after_forward = reshard
    state.mirror_unit()
    attach(state, scan, fsdp_params)
    for root in roots:
        vars(root)[STATE] = state
    return state
