"""Makes one unit out of modules."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import Shard

from .. import _C, _mesh, _subclasses, _torch_private
from .._torch_private import Spec, SpmdTypes
from . import _direct_calls, _dtensor
from ._layout import Layout
from ._param import FSDPParam, fsdp_param_of
from ._scan import ModuleScan
from ._state import STATE, Compression, UnitOptions, UnitState, owner_of
from ._subclass_gather import Subclass


class Plan(NamedTuple):
    """How a parameter is to be sharded."""

    spec: Spec
    dim: int
    spmd_types: SpmdTypes | None = None


#: The options of a unit's part, and its parameters.
Part = tuple[UnitOptions, list[nn.Parameter]]


def _check_subclass(param: torch.Tensor, dim: int, layout: Layout) -> None:
    local = _torch_private.local_of(param).detach()
    name = type(local).__name__
    if not _subclasses.gathers_itself(local):
        if not _torch_private.is_ordinary_tensor(local):
            raise TypeError(
                f"it is a {name} with no fsdp_pre_all_gather; list it in ignored_params"
            )
    elif not layout.shards or local.ndim == 0:
        raise TypeError(f"it is a {name}, which can only be sharded; list it in ignored_params")
    else:
        _subclasses.chunk_of(local, dim, layout.mesh.size(layout.mesh.ndim - 1), 0)


def refuse_grad_dtype(param: torch.Tensor) -> None:
    wanted = getattr(param, "grad_dtype", None)
    if _torch_private.REDUCES_IN_OWN_DTYPE and wanted not in (None, param.dtype):
        raise ValueError(
            f"a parameter of {param.dtype} has grad_dtype {wanted}, but gradients have their "
            "parameter's dtype here; keep it in the wider one, and set mp_policy.param_dtype"
        )


def _shard_dim(param: nn.Parameter, options: UnitOptions) -> int:
    wanted, placement = options.for_param(param)
    if wanted is not options:
        raise ValueError("it was added to a unit, and cannot have another mesh or dtype than that")
    if placement is None:
        return 0
    if not isinstance(placement, Shard):
        raise TypeError(
            "shard_placement_fn must return a Shard, a ShardPlacementResult or None, not "
            f"{type(placement).__name__}"
        )
    if param.ndim > 0 and not -param.ndim <= placement.dim < param.ndim:
        raise ValueError(f"it has {param.ndim} dimensions, so it cannot be placed as {placement}")
    return placement.dim % max(param.ndim, 1)


def plan_for(param: nn.Parameter, options: UnitOptions) -> Plan:
    dim = _shard_dim(param, options)
    layout = options.layout
    _check_subclass(param, dim, layout)
    refuse_grad_dtype(param)
    if not SpmdTypes.annotate(param):
        return Plan(layout.spec_for(param, dim), dim)
    types = SpmdTypes(param, layout.outer, layout.dims)
    stored = _torch_private.make_dtensor(param.detach(), types.spec)
    return Plan(layout.spec_for(stored, dim), dim, types)


def _keep_across(reshard: bool | int | None, shards: int) -> tuple[bool | None, int]:
    if reshard is None or isinstance(reshard, bool):
        return reshard, 0
    if not isinstance(reshard, int) or not 1 <= reshard <= shards or shards % reshard != 0:
        raise ValueError(
            f"fully_shard: reshard_after_forward must be a bool or divide {shards}, not {reshard!r}"
        )
    return reshard > 1, reshard if 1 < reshard < shards else 0


def _compression_problem(scan: ModuleScan, options: UnitOptions) -> str:
    if options.subclasses:
        return "compression cannot serve tensor subclasses, which are gathered by their own code"
    dtypes = [found.param.dtype for found in scan.found.values()]
    dtypes += filter(None, (options.precision.param_dtype, options.precision.reduce_dtype))
    return _C.compression_problem(
        (options.compression.weights, options.compression.gradients), dtypes
    )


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
            plans[key] = _, dim, _ = make_plan(param, options)
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f'"{found.name}": {error}'
            break
        kind = f"{str(param.dtype).removeprefix('torch.')} {list(param.shape)}"
        lines.append(f'"{found.name}" {kind}{f" on dimension {dim}" * bool(dim)}')
        lines[-1] += " on the meta device" * param.is_meta
    precision = options.precision
    lines.append(f"param_dtype {precision.param_dtype} and reduce_dtype {precision.reduce_dtype}")
    lines.append(f"reshard_after_forward {options.reshard_after_forward}")
    if options.compression != Compression():
        lines.append(repr(options.compression))
        problem = problem or _compression_problem(scan, options)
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
    _dtensor.watch_mesh(plan.spec.mesh)
    summed_dims = options.layout.own_dims()
    subclass = None
    if options.subclasses:
        shape = _torch_private.local_of(original).shape
        subclass = Subclass(shape, plan.dim, options.layout, options.precision)
    return FSDPParam(
        original, plan.spec, plan.dim, mesh, home, summed_dims, sharded, plan.spmd_types, subclass
    )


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
    for prefix, module in scan.modules if state.fixed_places is None else ():
        _move_buffers(module, state.device)
        state.unset.watch(module, prefix)
    for module, has_units in scan.callable_alone:
        _direct_calls.add_hook(state, module, has_units)
    children = [*scan.children.values(), *((p.params[0].name, p) for p in state.parts if p.params)]
    state.unit.set_children([(path, child.unit) for path, child in children])
    state.children = [weakref.ref(child) for _, child in children]
    for _, child in children:
        child.mirror_unit()
    state.ignored_places = [(weakref.ref(module), name) for module, name in scan.ignored_places]
    state.snapshots = scan.snapshots()


def _find_parts(scan: ModuleScan, options: UnitOptions) -> list[Part]:
    parts: list[Part] = []
    for found in scan.found.values():
        wanted = options
        # Planning asks again, and then all ranks hear of it.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if fsdp_param_of(found.param) is None:
                wanted, _ = options.for_param(found.param)
        if wanted is options:
            continue
        params = next((params for known, params in parts if known == wanted), None)
        if params is None:
            parts.append((wanted, params := []))
        params.append(found.param)
    return parts


def _host_of(scan: ModuleScan, options: UnitOptions, outer: Layout) -> _C.Mesh | None:
    """A part on another mesh shares its unit's passes if it lies within the unit's ranks, and the
    others of those have a like one. Else it has passes of its own."""
    if options.layout == outer:
        return None
    mesh = _mesh.training_mesh(outer.mesh, outer.replicas)
    inside = set(_mesh.ranks_of(options.layout.mesh)) <= set(_mesh.ranks_of(outer.mesh))
    shapes = [_torch_private.local_of(found.param).shape for found in scan.found.values()]
    return mesh if mesh.all_equal("fully_shard", repr(shapes) * inside) else None


def _prepare(
    roots: Sequence[nn.Module], scan: ModuleScan, options: UnitOptions, outer: Layout
) -> Callable[[], tuple[UnitState, list[FSDPParam]]]:
    """Raises on all ranks, or returns what makes the unit."""
    mesh = _mesh.training_mesh(options.layout.mesh, options.layout.replicas)
    reshard, keep_across = _keep_across(options.reshard_after_forward, mesh.shards)
    plans = agree_on_plans(scan, options, mesh)
    host = _host_of(scan, options, outer)

    def make() -> tuple[UnitState, list[FSDPParam]]:
        fsdp_params = [
            fsdp_param_of(found.param) or make_param(found.param, plans[key], options, mesh)
            for key, found in scan.found.items()
        ]
        state = UnitState(
            mesh, options, roots, install_params(scan, fsdp_params, None), keep_across, host
        )
        state.unit.reshard_after_forward = reshard
        state.mirror_unit()
        return state, fsdp_params

    return make


def build_unit(
    roots: Sequence[nn.Module],
    options: UnitOptions,
    ignored: Collection[nn.Parameter],
    parts: Sequence[Part] | None = None,
) -> UnitState:
    """Every rank must call it. By default the options decide on the parts."""
    scan = ModuleScan(roots, ignored)
    parts = _find_parts(scan, options) if parts is None else parts
    places = [
        [place for p in params for place in scan.found[id(fsdp_param_of(p) or p)].places]
        for _, params in parts
    ]
    if parts:
        scan = ModuleScan(roots, [*ignored, *(p for _, params in parts for p in params)])
    scans = [scan, *(ModuleScan.of_part(roots, own) for own in places)]
    all_options = [options, *(own for own, _ in parts)]
    makers = [
        _prepare(roots, *each, options.layout) for each in zip(scans, all_options, strict=True)
    ]
    made = [make() for make in makers]
    state = made[0][0]
    state.parts = [part for part, _ in made[1:]]
    for part, own in zip(state.parts, places, strict=True):
        part.fixed_places = [(weakref.ref(module), name) for module, name in own]
    for (each, fsdp_params), own_scan in zip(made, scans, strict=True):
        attach(each, own_scan, fsdp_params)
    for root in roots:
        vars(root)[STATE] = state
    return state
