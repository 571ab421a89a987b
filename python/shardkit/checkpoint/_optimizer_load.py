"""Giving optimizers their saved state: first the checks, then the change."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import placed_as
from shardkit.checkpoint import _full, _quantised, _shards
from shardkit.checkpoint._optimizer import LAST_LAYOUTS, Names, is_elementwise, parameters_of
from shardkit.checkpoint._ranks import fail_together
from shardkit.checkpoint._values import copy_tree

# Options that C++ and older releases of torch may not have saved.
_OPTIONAL = _C.KEPT_GROUP_KEYS | {"differentiable", "maximize", "decoupled_weight_decay"}
# These have a scalar parameter's shape, but are not placed as it is.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_UNOWNED = "_shardkit_unowned"


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """Notes that a load made the tensor, so the first optimizer to be given it need not copy it."""
    private.set_note(tensor, _UNOWNED, id(private.local_of(tensor)))  # A deep copy has another id.
    return tensor


def _claim(tensor: torch.Tensor) -> bool:
    local = private.local_of(tensor)
    return bool(vars(local).pop(_UNOWNED, None) == id(local))


def _follows_parameter(key: object, tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    return tensor.shape == parameter.shape and not (tensor.dim() == 0 and key in _COUNTERS)


def has_own_loader(optimizer: Optimizer) -> bool:
    overrides = type(optimizer).load_state_dict is not Optimizer.load_state_dict
    return overrides or private.has_load_hooks(optimizer)


class _Placer:
    """Makes saved state the optimizer's own: placed as the parameter is, and shared with nobody."""

    def __init__(self, elementwise: bool, steps_on_device: bool) -> None:
        self.elementwise, self.steps_on_device = elementwise, steps_on_device

    def place(self, value: Any, present: Any, parameter: torch.Tensor, key: object) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value is present else self._place_tensor(value, present, parameter, key)
        if isinstance(value, dict):
            now = present if isinstance(present, dict) else {}
            placed = copy.copy(value)
            for name, item in value.items():
                if item is not now.get(name):
                    placed[name] = self.place(item, now.get(name), parameter, name)
            return placed
        if type(value) in (list, tuple):
            return type(value)(self.place(item, None, parameter, key) for item in value)
        return copy.deepcopy(value)

    def _place_tensor(
        self, value: torch.Tensor, present: Any, parameter: torch.Tensor, key: object
    ) -> torch.Tensor:
        follows = _follows_parameter(key, value, parameter)
        dtype = parameter.dtype if follows and self.elementwise else value.dtype
        device = _shards.home_of(parameter, value.device)
        if key == "step" and not follows:
            dtype, device = (
                (torch.float32, device) if self.steps_on_device else (dtype, value.device)
            )
        if follows:
            pattern = parameter
        elif isinstance(present, torch.Tensor) and present.shape == value.shape:
            pattern = present
        elif isinstance(parameter, DTensor) and 0 < value.dim() == parameter.dim():
            # Such as Adafactor's statistics of rows, which meet the gradient in DTensor operations.
            mesh = parameter.device_mesh
            full = torch.empty(value.shape, dtype=dtype, device=device)
            pattern = DTensor.from_local(full, mesh, [Replicate()] * mesh.ndim)
        else:
            pattern = value
        if isinstance(value, DTensor) and isinstance(pattern, DTensor):
            alike = placed_as(value, private.spec_of(pattern))
        else:
            alike = not isinstance(value, DTensor) and not isinstance(pattern, DTensor)
        if alike and value.dtype == dtype and value.device == device and _claim(value):
            return value
        placed = _shards.empty_like(pattern, dtype, device)
        _shards.copy_into(placed, value)
        return placed


def _place_low_bit(
    optimizer: Optimizer, saved: dict[str, Any], present: dict[str, Any], parameter: torch.Tensor
) -> dict[str, Any]:
    def place(key: str, value: Any) -> Any:
        if value is present.get(key):
            return value
        if key == "step":
            return value.clone()
        return _quantised.low_bit_moment(optimizer, parameter, key, value)

    return {key: place(key, value) for key, value in saved.items()}


class Assignment:
    """Which saved options and state go where. Making one checks all and changes nothing."""

    def __init__(self, names: Names, saved: Mapping[str, Any], strict: bool) -> None:
        self.names, saved = names, dict(saved)
        if "param_groups" in saved:
            saved["state"] = dict(saved.get("state", {}))
            saved["param_groups"] = [{**g, "params": [*g["params"]]} for g in saved["param_groups"]]
        # The fields of `Assignment` in src/shardkit/state/optimizer_dict.h.
        options, self.states, self.rest, problems = names.native.assign(saved, strict)
        live = [(o, group) for o in names.optimizers for group in o.param_groups]
        self.groups = [
            (o, group, own or {}) for (o, group), own in zip(live, options, strict=False)
        ]
        if problems := [*problems, *self._misfits()]:
            raise _C.Error("the optimizer's state does not fit:\n  " + "\n  ".join(problems))

    def _misfits(self) -> Iterator[str]:
        for optimizer, group, options in self.groups:
            for parameter in group["params"] if private.is_low_bit(optimizer) else ():
                name = self.names.by_id[id(parameter)]
                if any(
                    map(_quantised.is_cut_for_other_ranks, (self.states.get(name) or {}).values())
                ):
                    yield f'the state of "{name}" was quantised shard by shard, on another mesh'
            if not is_elementwise(optimizer):
                continue
            for parameter in group["params"]:
                name, shape = self.names.by_id[id(parameter)], parameter.shape
                for key, value in (self.states.get(name) or {}).items():
                    if isinstance(value, torch.Tensor) and value.shape not in (shape, ()):
                        yield f'"{name}" is {list(shape)} but its {key} is {list(value.shape)}'
            if options and (lacking := optimizer.defaults.keys() - options.keys() - _OPTIONAL):
                yield f"{sorted(lacking)} were not saved: it was another kind of optimizer"

    def refuse_gaps(self, strict: bool) -> None:
        """For a state dict that `dcp.load` has filled, which adds no entries."""
        has_any = any(state is not None for state in self.states.values())
        lacking = [
            self.names.by_id[id(p)]
            for optimizer, group, options in self.groups
            if not (isinstance(optimizer, torch.optim.SGD) and options.get("momentum") == 0)
            for p in group["params"]
            if p.requires_grad and self.states.get(self.names.by_id[id(p)]) is None
        ]
        if lacking and (strict or not has_any):
            raise _C.Error(
                f"no state was loaded for {len(lacking)} of the optimizer's parameters, such as "
                f'"{lacking[0]}": torch.distributed.checkpoint.load fills only the entries that a '
                "state dict has, and a parameter has none before its first step. Use "
                "shardkit.checkpoint.load, which also reads DCP's checkpoints"
                + ("; or if none was saved for them, pass strict=False" if has_any else "")
            )

    @torch.no_grad()
    def _placed(self, optimizer: Optimizer) -> dict[str, Any]:
        """Its new `param_groups` and `state`."""
        groups, states = [], defaultdict[Any, Any](dict)
        for live, options in ((g, own) for o, g, own in self.groups if o is optimizer):
            groups.append(group := {**live, **copy.deepcopy(options)})
            steps_on_device = bool(group.get("fused") or group.get("capturable"))
            placer = _Placer(is_elementwise(optimizer), steps_on_device)
            for p in group["params"]:
                name, present = self.names.by_id[id(p)], optimizer.state.get(p)
                if self.states.get(name) is not None and private.is_low_bit(optimizer):
                    states[p] = _place_low_bit(optimizer, self.states[name], present or {}, p)
                elif self.states.get(name) is not None:
                    states[p] = placer.place(self.states[name], present, p, None)
                elif name not in self.states and present is not None:
                    states[p] = present
        states.update(copy.deepcopy(self.rest["state"]))
        return {"state": states, "param_groups": groups}

    def by_position(self, optimizer: Optimizer) -> dict[str, Any]:
        """What `optimizer.load_state_dict` takes."""
        states, groups = self._placed(optimizer).values()
        positions = {id(p): i for i, p in enumerate(parameters_of([optimizer]))}
        return {
            **self.rest,
            "state": {positions.get(id(key), key): state for key, state in states.items()},
            "param_groups": [
                {**group, "params": [positions[id(p)] for p in group["params"]]} for group in groups
            ],
        }

    def apply(self) -> None:
        for optimizer in self.names.optimizers:
            if has_own_loader(optimizer):
                optimizer.load_state_dict(self.by_position(optimizer))
            else:
                # The base class's loader takes quadratic time, casts integer and master-weight
                # tensors to the parameter's dtype, and garbles strings.
                optimizer.__setstate__(self._placed(optimizer))


def _shards_to_receive(outline: Assignment, device: torch.device) -> dict[int, torch.Tensor]:
    targets = {}

    def allocate(parameter: torch.Tensor, key: object, meta: torch.Tensor) -> None:
        if _follows_parameter(key, meta, parameter):
            home = _shards.home_of(parameter, device)
            targets[id(meta)] = unowned(_shards.empty_like(parameter, meta.dtype, home))

    for parameter in parameters_of(outline.names.optimizers):
        state = outline.states.get(outline.names.by_id[id(parameter)])
        for key, value in state.items() if isinstance(state, dict) else ():
            copy_tree(value, partial(allocate, parameter, key))
    return targets


def assign(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    state: Mapping[str, Any],
    strict: bool,
    from_rank_0: bool,
) -> Assignment:
    names = Names.in_model(model, optimizers, "set_state_dict")
    known = [getattr(state, "layouts", None), *(vars(o).get(LAST_LAYOUTS) for o in optimizers[:1])]
    filled_by_dcp = any(o and o.watched and o.watched.was_replaced(state or {}) for o in known)
    if from_rank_0:
        broadcast = _full.Broadcast((dict(state or {}), filled_by_dcp))
        with fail_together(broadcast.mesh, "set_state_dict"):
            outline = Assignment(names, broadcast.outline[0], strict)
            targets = _shards_to_receive(outline, broadcast.device)
        state, filled_by_dcp = broadcast.receive(targets)
    assignment = Assignment(names, _full.held_here(state), strict)
    if filled_by_dcp:
        assignment.refuse_gaps(strict)
    return assignment
