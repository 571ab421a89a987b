"""Optimizer state keyed by parameter name. Nothing here takes a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from shardkit import _C
from shardkit.checkpoint import _hints, _model
from shardkit.checkpoint._hints import OptimizerStateDict

# Keys of a group that are not options.
_MEMBERSHIP = ("params", "param_names")
# torch.optim's classes whose state, scalars apart, has the parameter's shape and dtype.
_ELEMENTWISE = frozenset(
    [
        "ASGD",
        "Adadelta",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "Muon",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
        "SparseAdam",
    ]
)


def is_elementwise(optimizer: Optimizer) -> bool:
    """A subclass from elsewhere may keep anything under the usual keys."""
    kind = type(optimizer)
    return kind.__module__.startswith(("torch.optim.", "shardkit.")) and (
        kind.__name__ in _ELEMENTWISE
    )


def parameters_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


def members_of(state: object) -> list[list[Any]] | None:
    """The names or positions in each group; None for anything but an optimizer's nested state."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return None
    groups = state.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) for group in groups):
        return None
    members = [group.get("params") for group in groups]
    return members if members and all(isinstance(m, list) for m in members) else None


def has_stock_layout(optimizer: Optimizer, state: object) -> bool:
    """A subclass may make its own state dict, and still key it by position."""
    if (members := members_of(state)) is None or not hasattr(optimizer, "state"):
        return False
    sizes = [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]
    return sizes == [len(m) for m in members] and all(type(k) is int for m in members for k in m)


class Names:
    """The optimizers' parameters' plain keys, or with no model their positions."""

    def __init__(self, models: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self.by_id: dict[int, Any] = {}
        self.aliases: dict[Any, Any] = {}  # Every name in the models; a tied weight has several.
        wanted = parameters_of(optimizers)
        if not models:
            self.by_id = {id(p): position for position, p in enumerate(wanted)}
            return
        self._read(models, {id(p) for p in wanted})
        if self.unnamed(optimizers):
            # After a forward with no backward, PyTorch's FSDP2 shows the gathered parameters.
            for module in (m for model in models.values() for m in model.modules()):
                if isinstance(module, FSDPModule):
                    module.reshard()
            self._read(models, {id(p) for p in wanted})

    def _read(self, models: Mapping[str, nn.Module], wanted: set[int]) -> None:
        listed = {path: list(_model.plain_parameters(model)) for path, model in models.items()}
        listed = {k: v for k, v in listed.items() if any(id(p) in wanted for _, p in v)} or listed
        owners: dict[str, int] = {}
        clash = len(listed) > 1 and any(
            owners.setdefault(name, id(p)) != id(p)
            for parameters in listed.values()
            for name, p in parameters
            if id(p) in wanted
        )
        self.by_id, self.aliases = {}, {}
        for path, parameters in listed.items():
            for name, parameter in parameters:
                full = f"{path}.{name}" if clash else name
                first = self.by_id.setdefault(id(parameter), full)
                if full not in self.aliases or id(parameter) in wanted:
                    self.aliases[full] = first

    def unnamed(self, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
        return [p for p in parameters_of(optimizers) if id(p) not in self.by_id]

    def require_all(self, optimizers: Sequence[Optimizer], operation: str) -> "Names":
        if unnamed := self.unnamed(optimizers):
            raise _C.Error(
                f"{operation}: the optimizer has {len(unnamed)} parameter(s) that the model lacks, "
                f"the first of {list(unnamed[0].shape)}; make the optimizer after sharding the "
                "model, and pass the module that holds all of its parameters"
            )
        return self


def _copy_containers(value: Any) -> Any:
    """So that filling the state dict's mappings does not change the optimizer's."""
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if type(value) is list else value


def get_state(
    optimizers: Sequence[Optimizer], names: Names, given: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`given` stands in for the `state_dict()` of a single optimizer."""
    nested: dict[str, Any] = {"state": {}, "param_groups": []}
    seen: set[Any] = set()
    for optimizer in optimizers:
        own = dict(optimizer.state_dict() if given is None else given)
        name_of: dict[int, Any] = {}
        for saved, live in zip(own.pop("param_groups"), optimizer.param_groups, strict=True):
            members = [names.by_id[id(p)] for p in live["params"]]
            name_of.update(zip(saved["params"], members, strict=True))
            nested["param_groups"].append({**_copy_containers(saved), "params": members})
        if shared := seen.intersection(name_of.values()):
            raise _C.Error(
                f'get_optimizer_state_dict: "{min(shared)}" is in two of the optimizers, so its '
                "name cannot key both states; get each optimizer's state dict by itself"
            )
        seen.update(name_of.values())
        for key, state in own.pop("state").items():
            # Looking a parameter up in optimizer.state leaves an empty entry behind.
            if not (isinstance(state, dict) and not state):
                nested["state"][name_of.get(key, key)] = _copy_containers(state)
        if clash := own.keys() & nested.keys():
            raise _C.Error(
                f'get_optimizer_state_dict: two of the optimizers save "{min(clash)}"; '
                "get each optimizer's state dict by itself"
            )
        nested.update(own)
    return nested


def with_hints(
    state: dict[str, Any], optimizers: Sequence[Optimizer], names: Names, *, flat: bool, full: bool
) -> OptimizerStateDict:
    hinted = OptimizerStateDict(flatten(state) if flat else state)
    hinted.flat = flat
    hinted.parameters = {}
    for optimizer in optimizers:
        elementwise = is_elementwise(optimizer)
        for p in parameters_of([optimizer]):
            pattern = torch.empty(p.shape, dtype=p.dtype, device="meta") if full else p
            hinted.parameters[names.by_id[id(p)]] = (pattern, elementwise)
    for position, group in enumerate(state["param_groups"]):
        # The last float, since the first is the learning rate, which callers do edit.
        floats = [
            key for key, value in group.items() if type(value) is float and key != "initial_lr"
        ]
        if floats and group["params"]:
            nested_keys = ("param_groups", position, floats[-1])
            keys = (f"param_groups.{group['params'][0]}.{floats[-1]}",) if flat else nested_keys
            hinted.witness = (keys, group[floats[-1]])
            if not state["state"] and position < len(optimizers[0].param_groups):
                _hints.stateless[optimizers[0]] = (position, floats[-1], group[floats[-1]])
            break
    _hints.record(hinted)
    return hinted


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Ranks that hold different parameters can merge these keys, where they cannot merge groups."""
    flat = {key: value for key, value in nested.items() if key not in ("state", "param_groups")}
    for name, state in nested["state"].items():
        if not isinstance(state, dict) or not all(type(key) is str for key in state):
            raise _C.Error(
                f'get_optimizer_state_dict: the state of "{name}" is not a mapping with string '
                "keys, so it cannot be flattened"
            )
        flat.update({f"state.{name}.{key}": value for key, value in state.items()})
    for group in nested["param_groups"]:
        options = [(key, value) for key, value in group.items() if key not in _MEMBERSHIP]
        for name in group["params"]:
            flat.update({f"param_groups.{name}.{key}": value for key, value in options})
    return flat


def unflatten(flat: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """Gives each parameter a group of its own, and passes over those of other models."""
    nested: dict[str, Any] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        if section not in ("state", "param_groups"):
            nested[key] = value
            continue
        name = rest.rpartition(".")[0]
        while name and name not in names.aliases:
            name = name.rpartition(".")[0]
        if name:
            nested[section].setdefault(name, {})[rest[len(name) + 1 :]] = value
    groups = nested["param_groups"].items()
    nested["param_groups"] = [{**options, "params": [name]} for name, options in groups]
    return nested
