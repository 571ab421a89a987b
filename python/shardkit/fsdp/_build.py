"""Makes one unit out of modules."""

import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn
from torch.distributed.tensor import Shard

from .. import _C, _mesh, _torch_private
from .._torch_private import Spec
from . import _dtensor
from ._face import Face, face_of
from ._guard import Guard
from ._state import STATE, UnitOptions, UnitState
from ._survey import Survey

#: How a parameter is to be sharded: the leaf's spec, and the dimension that is cut.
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
    survey: Survey,
    options: UnitOptions,
    mesh: _C.Mesh,
    make_plan: Callable[[nn.Parameter, UnitOptions], Plan] = plan_for,
) -> dict[int, Plan]:
    """One for each parameter found that is not sharded yet. All ranks raise unless they agree."""
    lines = []
    problem = ""
    plans = {}
    for key, found in survey.found.items():
        param = found.param
        if (face := face_of(param)) is not None:
            lines.append(f'"{found.name}" tied to a sharded weight')
            if face.mesh is not mesh:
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


def make_face(
    original: torch.Tensor,
    plan: Plan,
    options: UnitOptions,
    mesh: _C.Mesh,
    leaf: nn.Parameter | None = None,
) -> Face:
    home = torch.device("cpu") if options.offload else _mesh.device_of(options.layout.mesh)
    _dtensor.watch_mesh(plan[0].mesh)
    return Face(original, *plan, mesh, home, options.layout.own_dims(), leaf)


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if not buffer.is_meta and buffer.device != device:
            _torch_private.buffers_of(module)[name] = buffer.to(device)


def install_faces(
    survey: Survey, faces: Sequence[Face], state: UnitState | None
) -> dict[Face, str]:
    """Puts each parameter's leaf in its places. Returns those that no other unit owns, named."""
    own = {}
    for found, face in zip(survey.found.values(), faces, strict=True):
        for module, name in found.places:
            face.install(module, name, survey.unit)
        if face.state() in (None, state):
            own[face] = found.name
    survey.found.clear()  # The originals can go before the engine allocates.
    return own


def describe(faces: dict[Face, str]) -> list[tuple[str, Sequence[int], int, _C.FaceBinding]]:
    return [(name, face.shape, face.dim, face.binding) for face, name in faces.items()]


def attach(state: UnitState, survey: Survey, faces: Sequence[Face]) -> None:
    """Ties a unit that has its parameters to the modules, and to the units in and beside them."""
    owners = dict.fromkeys(face.state() for face in faces)
    state.lenders = [owner for owner in owners if owner is not None and owner is not state]
    state.unit.set_lenders([lender.unit for lender in state.lenders])
    for prefix, module in survey.modules:
        _move_buffers(module, state.device)
        state.unset.watch(module, prefix)
    if faces:
        # The guards come and go with any one face, since all are shown together.
        carrier = (state.faces or faces)[0]
        carrier.guards += [
            (weakref.ref(module), Guard(state, has_units)) for module, has_units in survey.guarded
        ]
        _C.show_face(carrier, False)
    state.unit.set_children([(path, child.unit) for path, child in survey.children.values()])
    state.children = [weakref.ref(child) for _, child in survey.children.values()]
    for _, child in survey.children.values():
        child.mirror_unit()
    state.ignored_places = [(weakref.ref(module), name) for module, name in survey.ignored_places]
    state.outlines = survey.outlines()


def build_unit(
    roots: Sequence[nn.Module], options: UnitOptions, ignored: Collection[nn.Parameter]
) -> UnitState:
    """Every rank must call it."""
    layout = options.layout
    mesh = _mesh.training_mesh(layout.mesh, layout.replicas)
    reshard, keep_across = _keep_across(options.reshard_after_forward, mesh.shards)
    survey = Survey(roots, ignored)
    plans = agree_on_plans(survey, options, mesh)
    faces = [
        face_of(found.param) or make_face(found.param, plans[key], options, mesh)
        for key, found in survey.found.items()
    ]
    own = install_faces(survey, faces, None)
    unit = _C.Unit(
        mesh,
        type_name=", ".join(type(root).__name__ for root in roots),
        params=describe(own),
        param_dtype=options.precision.param_dtype,
        reduce_dtype=options.precision.reduce_dtype,
        offload=options.offload,
        pin_memory=options.pin_memory,
        keep_across=keep_across,
    )
    unit.reshard_after_forward = reshard
    state = UnitState(unit, mesh, options, roots)
    state.own(own)
    attach(state, survey, faces)
    for root in roots:
        vars(root)[STATE] = state
    return state
