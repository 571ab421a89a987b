"""Makes one unit out of modules."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.tensor import Shard

from .. import _C, _mesh, _torch_private
from ._face import Face, face_of
from ._guard import Guard
from ._state import STATE, UnitOptions, UnitState, state_of


@dataclass
class _Found:
    name: str
    param: nn.Parameter
    places: list[tuple[nn.Module, str]] = field(default_factory=list)


class Survey:
    """What modules hold outside the units inside them. Making one changes nothing."""

    def __init__(self, roots: Sequence[nn.Module], ignored: Collection[nn.Parameter]) -> None:
        self.found: dict[int, _Found] = {}
        self.ignored: list[nn.Parameter] = []
        self.children: dict[int, tuple[str, UnitState]] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        self.guarded: list[nn.Module] = []
        self._ignored_ids = {id(param) for param in ignored}
        self._uses_params: dict[int, bool] = {}
        for index, root in enumerate(roots):
            self._visit(root, f"{index}." if len(roots) > 1 else "")
        self.guarded = [m for m in self.guarded if not any(m is root for root in roots)]

    def _visit(self, module: nn.Module, prefix: str) -> bool:
        if id(module) in self._uses_params:
            return self._uses_params[id(module)]
        self._uses_params[id(module)] = uses_params = False
        self.modules.append((prefix, module))
        for name, param in _torch_private.parameters_of(module).items():
            if param is not None and id(param) in self._ignored_ids:
                self.ignored.append(param)
            elif param is not None:
                found = self.found.setdefault(id(param), _Found(prefix + name, param))
                found.places.append((module, name))
                uses_params = True
        for name, child in module.named_children():
            if (state := state_of(child)) is not None:
                self.children.setdefault(id(state), (prefix + name, state))
            else:
                uses_params |= self._visit(child, f"{prefix}{name}.")
        if uses_params:
            self.guarded.append(module)
        self._uses_params[id(module)] = uses_params
        return uses_params


def _refuse_subclass(param: nn.Parameter) -> None:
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


def _keep_across(reshard: bool | int | None, shards: int) -> tuple[bool | None, int]:
    if reshard is None or isinstance(reshard, bool):
        return reshard, 0
    if not isinstance(reshard, int) or not 1 <= reshard <= shards or shards % reshard != 0:
        raise ValueError(
            f"fully_shard: reshard_after_forward must be a bool or divide {shards}, not {reshard!r}"
        )
    return reshard > 1, reshard if 1 < reshard < shards else 0


def _make_faces(survey: Survey, options: UnitOptions, mesh: _C.Mesh) -> list[Face]:
    """One for each parameter found. All ranks raise unless they agree; no module is changed."""
    layout = options.layout
    home = torch.device("cpu") if options.offload else _mesh.device_of(layout.mesh)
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
            _refuse_subclass(param)
            dim = _shard_dim(param, options)
            plans[key] = layout.spec_for(param, dim), dim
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
    return [
        face_of(found.param) or Face(found.param, *plans[key], mesh, home, layout.own_dims())
        for key, found in survey.found.items()
    ]


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if not buffer.is_meta and buffer.device != device:
            _torch_private.buffers_of(module)[name] = buffer.to(device)


def build_unit(
    roots: Sequence[nn.Module], options: UnitOptions, ignored: Collection[nn.Parameter]
) -> UnitState:
    """Every rank must call it."""
    layout = options.layout
    mesh = _mesh.training_mesh(layout.mesh, layout.replicas)
    reshard, keep_across = _keep_across(options.reshard_after_forward, mesh.shards)
    survey = Survey(roots, ignored)
    faces = _make_faces(survey, options, mesh)
    lenders = [face.state() for face in faces]
    params = []
    for found, face, lender in zip(survey.found.values(), faces, lenders, strict=True):
        for module, name in found.places:
            face.install(module, name)
        if lender is None:
            params.append((found.name, face.shape, face.dim, face))
    survey.found.clear()  # The originals can go before the engine allocates.

    unit = _C.Unit(
        mesh,
        type_name=", ".join(type(root).__name__ for root in roots),
        params=params,
        children=[(path, child.unit) for path, child in survey.children.values()],
        param_dtype=options.precision.param_dtype,
        reduce_dtype=options.precision.reduce_dtype,
        offload=options.offload,
        pin_memory=options.pin_memory,
        keep_across=keep_across,
    )
    unit.reshard_after_forward = reshard
    state = UnitState(unit, options, [param[3] for param in params], survey.ignored, len(roots))
    for lender in lenders:
        if lender is not None:
            state.borrow_from(lender)
    for prefix, module in survey.modules:
        _move_buffers(module, _mesh.device_of(layout.mesh))
        state.unset_buffers.watch(module, prefix)
    if faces:
        # The guards come and go with any one face, since all are shown together.
        carrier, guard = (state.faces or faces)[0], Guard(state)
        carrier.guards += [(weakref.ref(module), guard) for module in survey.guarded]
        _C.show_face(carrier, False)
    for root in roots:
        vars(root)[STATE] = state
    for _, child in survey.children.values():
        child.mirror_unit()
    return state
