"""Giving optimizers their saved state: first the checks, then the change."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _full, _hints, _shards
from shardkit.checkpoint._optimizer import (
    Names,
    is_elementwise,
    parameters_of,
    unflatten,
)
from shardkit.checkpoint._placer import Placer, follows_parameter

# Options that C++ and older releases of torch may not have saved.
_OPTIONAL = _C.KEPT_GROUP_KEYS | {"differentiable", "maximize", "decoupled_weight_decay"}


def _same_options(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return all(
        key in _C.KEPT_GROUP_KEYS
        or isinstance(value, torch.Tensor)  # A load may not have read it yet.
        or value is b.get(key)
        or value == b.get(key)
        for key, value in a.items()
    )


def has_own_loader(optimizer: Optimizer) -> bool:
    overrides = type(optimizer).load_state_dict is not Optimizer.load_state_dict
    return overrides or private.has_load_hooks(optimizer)


class Assignment:
    """Which saved options and state go where. Making one checks all and changes nothing."""

    def __init__(
        self, optimizers: Sequence[Optimizer], names: Names, saved: Mapping[str, Any], strict: bool
    ) -> None:
        self.optimizers, self.names = optimizers, names
        nested = saved if "param_groups" in saved else unflatten(saved, names)
        groups, states = nested["param_groups"], nested.get("state", {})
        live = [group for optimizer in optimizers for group in optimizer.param_groups]
        members = [[names.by_id[id(p)] for p in group["params"]] for group in live]
        matched, problems = _C.match_groups(
            members,
            [list(group["params"]) for group in groups],
            names.aliases,
            lambda a, b: _same_options(groups[a], groups[b]),
            strict,
        )
        self.extras = {k: v for k, v in nested.items() if k not in ("state", "param_groups")}
        # DCP turns positions into strings, as keys of the state.
        keys = {form for group in groups for key in group["params"] for form in (key, str(key))}
        # Some optimizers keep counters of their own beside the parameters' state.
        self.counters = {key: state for key, state in states.items() if key not in keys}
        # By name. None for a parameter that was saved with no state.
        self.states: dict[Any, Any] = {
            name: states.get(key, states.get(str(key)))
            for own, (_, found) in zip(members, matched, strict=False)
            for name, key in zip(own, found, strict=True)
            if key is not None
        }
        options: Iterator[Mapping[str, Any]] = (
            {} if at is None else groups[at] for at, _ in matched
        )
        self.options: list[list[Mapping[str, Any]]] = [
            [next(options, {}) for _ in optimizer.param_groups] for optimizer in optimizers
        ]
        problems += self._misfits()
        if problems:
            raise _C.Error("the optimizer's state does not fit:\n  " + "\n  ".join(problems))
        if strict or not states:
            self._check_nothing_was_skipped(saved, has_any=bool(states))

    def _groups(self) -> Iterator[tuple[Optimizer, dict[str, Any], Mapping[str, Any]]]:
        """Each live group, with its saved options."""
        for optimizer, saved in zip(self.optimizers, self.options, strict=True):
            for group, options in zip(optimizer.param_groups, saved, strict=True):
                yield optimizer, group, options

    def _misfits(self) -> Iterator[str]:
        for optimizer, group, options in self._groups():
            if not is_elementwise(optimizer):
                continue
            for parameter in group["params"]:
                name, shape = self.names.by_id[id(parameter)], parameter.shape
                for key, value in (self.states.get(name) or {}).items():
                    if isinstance(value, torch.Tensor) and value.shape not in (shape, ()):
                        yield f'"{name}" is {list(shape)} but its {key} is {list(value.shape)}'
            if options and (lacking := optimizer.defaults.keys() - options.keys() - _OPTIONAL):
                yield f"{sorted(lacking)} were not saved: it was another kind of optimizer"

    def _passed_another_loader(self, saved: Mapping[str, Any], has_any: bool) -> bool:
        if isinstance(saved, _hints.OptimizerStateDict):
            return saved.passed_another_loader()
        if has_any or not self.optimizers or self.optimizers[0] not in _hints.stateless:
            return False
        group, option, original = _hints.stateless[self.optimizers[0]]
        return any(o.get(option) is not original for o in self.options[0][group : group + 1])

    def _check_nothing_was_skipped(self, saved: Mapping[str, Any], has_any: bool) -> None:
        """Other loaders fill only the entries that are there, and a fresh optimizer has none."""
        if not self._passed_another_loader(saved, has_any):
            return
        lacking = [
            self.names.by_id[id(p)]
            for optimizer, group, options in self._groups()
            if not (isinstance(optimizer, torch.optim.SGD) and options.get("momentum") == 0)
            for p in group["params"]
            if p.requires_grad and self.states.get(self.names.by_id[id(p)]) is None
        ]
        if lacking:
            raise _C.Error(
                f"no state was loaded for {len(lacking)} of the optimizer's parameters, such as "
                f'"{lacking[0]}": torch.distributed.checkpoint.load fills only the entries that a '
                "state dict has, and a parameter has none before its first step. Use "
                "shardkit.checkpoint.load, which also reads DCP's checkpoints"
                + ("; or if none was saved for them, pass strict=False" if has_any else "")
            )

    @torch.no_grad()
    def placed(self, position: int) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
        """The new `param_groups` and `state` of one of the optimizers."""
        optimizer = self.optimizers[position]
        groups, states = [], defaultdict[Any, Any](dict)
        elementwise = is_elementwise(optimizer)
        for live, saved in zip(optimizer.param_groups, self.options[position], strict=True):
            options = {k: v for k, v in saved.items() if k not in _C.KEPT_GROUP_KEYS}
            group = {**live, **copy.deepcopy(options)}
            groups.append(group)
            placer = Placer(elementwise, bool(group.get("fused") or group.get("capturable")))
            for p in group["params"]:
                name, present = self.names.by_id[id(p)], optimizer.state.get(p)
                if self.states.get(name) is not None:
                    states[p] = placer.place(self.states[name], present, p, None)
                elif name not in self.states and present is not None:
                    states[p] = present
        states.update(copy.deepcopy(self.counters))
        return groups, states

    def by_position(
        self, optimizer: Optimizer, groups: list[dict[str, Any]], states: dict[Any, Any]
    ) -> dict[str, Any]:
        """What `optimizer.load_state_dict` takes."""
        positions = {id(p): i for i, p in enumerate(parameters_of([optimizer]))}
        return {
            **self.extras,
            "state": {positions.get(id(key), key): state for key, state in states.items()},
            "param_groups": [
                {**group, "params": [positions[id(p)] for p in group["params"]]} for group in groups
            ],
        }

    def apply(self) -> None:
        for position, optimizer in enumerate(self.optimizers):
            groups, states = self.placed(position)
            if has_own_loader(optimizer):
                optimizer.load_state_dict(self.by_position(optimizer, groups, states))
            else:
                # The base class's loader takes quadratic time, casts integer and master-weight
                # tensors to the parameter's dtype, and garbles strings.
                optimizer.__setstate__({"state": states, "param_groups": groups})


def _receive(state: Mapping[str, Any], optimizers: Sequence[Optimizer], names: Names) -> Any:
    """This rank's part of rank 0's full state."""
    by_name = {names.by_id[id(p)]: p for p in parameters_of(optimizers)}
    parameters = {alias: by_name.get(name) for alias, name in names.aliases.items()}
    parameters.update(enumerate(parameters_of(optimizers)))

    def target_for(meta: torch.Tensor, path: _full.Path) -> torch.Tensor | None:
        parameter = parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None
        if parameter is None or not follows_parameter(path[-1], meta, parameter):
            return None
        device = _shards.home_of(parameter, _full.wire_device())
        target = _shards.empty_like(parameter, meta.dtype, device)
        _hints.unowned.add(target)
        return target

    # Only rank 0 can tell an empty state from one that a loader skipped.
    complete = isinstance(state, _hints.OptimizerStateDict) and not state.passed_another_loader()
    if _full.is_rank_zero() and "param_groups" not in state:
        state = unflatten(state, names)
    received = _full.broadcast(dict(state or {}), target_for)
    return _hints.OptimizerStateDict(received) if _full.rank_zero_says(complete) else received


def assign(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    state: Mapping[str, Any],
    *,
    strict: bool,
    broadcast: bool,
) -> Assignment:
    names = Names({"": model}, optimizers).require_all(optimizers, "set_state_dict")
    received = _receive(state, optimizers, names) if broadcast else _full.held_here(state)
    return Assignment(optimizers, names, received, strict)
