"""Giving optimizers their saved state: first the checks, then the change."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _full, _hints, _shards
from shardkit.checkpoint._optimizer import (
    MEMBERSHIP,
    Names,
    is_elementwise,
    parameters_of,
    unflatten,
)
from shardkit.checkpoint._placer import Placer, follows_parameter

# Options that C++ and older releases of torch may not have saved.
_OPTIONAL = frozenset(
    {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}
)


def _same_options(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a is b or all(
        key in MEMBERSHIP
        or isinstance(value, torch.Tensor)  # A load may not have read it yet.
        or value is b.get(key)
        or value == b.get(key)
        for key, value in a.items()
    )


def _by_name(saved: Mapping[str, Any], optimizers: Sequence[Optimizer], names: Names) -> Any:
    """The nested form, with the names that `names` gives."""
    if "param_groups" not in saved:
        return unflatten(saved, names)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    renamed = names.aliases
    if all(type(key) is int for key in keys):
        # What `optimizer.state_dict()` gives. DCP turns the keys of its state into strings.
        found = [len(group["params"]) for group in saved["param_groups"]]
        expected = [len(g["params"]) for optimizer in optimizers for g in optimizer.param_groups]
        if found != expected:
            raise _C.Error(
                f"the saved groups hold {found} parameters, by position, and the optimizer's "
                f"hold {expected}"
            )
        own = [names.by_id[id(p)] for p in parameters_of(optimizers)]
        renamed = dict(zip([*keys, *map(str, keys)], own * 2, strict=True))
    elif not names.aliases:
        raise _C.Error("the optimizer's state was saved by parameter name, so pass the model too")
    return {
        **saved,
        "state": {renamed.get(key, key): value for key, value in saved.get("state", {}).items()},
        "param_groups": [
            {**group, "params": [renamed.get(key, key) for key in group["params"]]}
            for group in saved["param_groups"]
        ],
    }


class Assignment:
    """Which saved options and state go where. Making one checks all and changes nothing."""

    def __init__(
        self, optimizers: Sequence[Optimizer], names: Names, saved: Mapping[str, Any], strict: bool
    ) -> None:
        self.optimizers, self.names = optimizers, names
        nested = _by_name(saved, optimizers, names)
        self.states: dict[Any, Any] = nested["state"]
        self.extras = {k: v for k, v in nested.items() if k not in ("state", "param_groups")}
        self.problems: list[str] = []
        self.unclaimed = {n: group for group in nested["param_groups"] for n in group["params"]}
        self.saved_names = set(self.unclaimed)
        self.empty_groups = [group for group in nested["param_groups"] if not group["params"]]
        self.options = [
            [self._claim(optimizer, group, strict) for group in optimizer.param_groups]
            for optimizer in optimizers
        ]
        # A whole group of this model's parameters may be another optimizer's.
        claimed = {id(group) for groups in self.options for group in groups}
        self.problems += [
            f'"{name}" was saved, but is not in the optimizer; strict=False passes over it'
            for name, group in self.unclaimed.items()
            if strict and (id(group) in claimed or name not in names.aliases)
        ]
        if self.problems:
            raise _C.Error("the optimizer's state does not fit:\n  " + "\n  ".join(self.problems))
        self._check_nothing_was_skipped(saved)

    def _claim(self, optimizer: Optimizer, group: dict[str, Any], strict: bool) -> dict[str, Any]:
        if not group["params"]:
            return self.empty_groups.pop(0) if self.empty_groups else {}
        options: dict[str, Any] = {}
        elementwise = is_elementwise(optimizer)
        for parameter in group["params"]:
            name = self.names.by_id[id(parameter)]
            if name not in self.saved_names and strict:
                self.problems.append(
                    f'"{name}" was not in the saved optimizer; strict=False leaves it as it is'
                )
            if (saved := self.unclaimed.pop(name, None)) is None:
                continue
            options = options or saved
            if strict and not _same_options(saved, options):
                self.problems.append(f'"{name}" was saved with other options than its group\'s')
            shape = parameter.shape
            self.problems += [
                f'"{name}" is {list(shape)} but its {key} is {list(value.shape)}'
                for key, value in (self.states.get(name, {}).items() if elementwise else ())
                if isinstance(value, torch.Tensor) and value.shape not in (shape, ())
            ]
        if (
            options
            and elementwise
            and (lacking := optimizer.defaults.keys() - options.keys() - _OPTIONAL)
        ):
            self.problems.append(
                f"{sorted(lacking)} were not saved: it was another kind of optimizer"
            )
        return options

    def _check_nothing_was_skipped(self, saved: Mapping[str, Any]) -> None:
        """Other loaders fill only the entries that are there, and a fresh optimizer has none."""
        ours = isinstance(saved, _hints.OptimizerStateDict)
        if isinstance(saved, _hints.OptimizerStateDict) and not saved.passed_another_loader():
            return
        lacking = [
            self.names.by_id[id(p)]
            for optimizer, saved_groups in zip(self.optimizers, self.options, strict=True)
            for group, options in zip(optimizer.param_groups, saved_groups, strict=True)
            if not (isinstance(optimizer, torch.optim.SGD) and options.get("momentum") == 0)
            for p in group["params"]
            if p.requires_grad and self.names.by_id[id(p)] not in self.states
        ]
        if not lacking:
            return
        advice = (
            "torch.distributed.checkpoint.load fills only the entries that a state dict has, and "
            "a parameter has none before its first step. Use shardkit.checkpoint.load, which also "
            "reads DCP's checkpoints"
        )
        if ours and not self.states:
            raise _C.Error(f"no state was loaded for the optimizer: {advice}")
        if ours or not self.states:
            warnings.warn(
                f"the state dict has no optimizer state for {len(lacking)} parameter(s), such as "
                f'"{lacking[0]}". If the checkpoint has: {advice}',
                stacklevel=7,
            )

    @torch.no_grad()
    def placed(self, position: int) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
        """The new `param_groups` and `state` of one of the optimizers."""
        optimizer = self.optimizers[position]
        groups, states = [], defaultdict[Any, Any](dict)
        elementwise = is_elementwise(optimizer)
        for live, saved in zip(optimizer.param_groups, self.options[position], strict=True):
            options = {key: value for key, value in saved.items() if key not in MEMBERSHIP}
            group = {**live, **copy.deepcopy(options)}
            groups.append(group)
            placer = Placer(elementwise, bool(group.get("fused") or group.get("capturable")))
            for p in group["params"]:
                name, present = self.names.by_id[id(p)], optimizer.state.get(p)
                if name in self.states:
                    states[p] = placer.place(self.states[name], present, p, None)
                elif name not in self.saved_names and present is not None:
                    states[p] = present
        # Some optimizers keep counters of their own beside the parameters' state.
        for key in self.states.keys() - self.saved_names:
            states[key] = copy.deepcopy(self.states[key])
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
            overrides = type(optimizer).load_state_dict is not Optimizer.load_state_dict
            if overrides or private.has_load_hooks(optimizer):
                optimizer.load_state_dict(self.by_position(optimizer, groups, states))
            else:
                # The base class's loader takes quadratic time, casts integer and master-weight
                # tensors to the parameter's dtype, and garbles strings.
                optimizer.__setstate__({"state": states, "param_groups": groups})


def _receive(state: Mapping[str, Any], optimizers: Sequence[Optimizer], names: Names) -> Any:
    """This rank's part of rank 0's full state."""
    parameters = {names.by_id[id(p)]: p for p in parameters_of(optimizers)}

    def target_for(meta: torch.Tensor, path: _full.Path) -> torch.Tensor | None:
        name = names.aliases.get(path[1]) if len(path) > 2 and path[0] == "state" else None
        parameter = parameters.get(name)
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
