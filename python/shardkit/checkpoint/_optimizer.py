"""Optimizer state keyed by parameter name. Nothing here takes a step."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _full, _model, _quantised
from shardkit.checkpoint._dcp import WatchedOption
from shardkit.checkpoint._values import copy_tree

# torch.optim's classes whose state, scalars apart, has the parameter's shape and dtype.
_ELEMENTWISE = {"Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam", "SGD", "ASGD"}
_ELEMENTWISE |= {"Adadelta", "Adagrad", "Muon", "RMSprop", "Rprop"}


class ParamLayouts(NamedTuple):
    """What a load and a setter need to know of the optimizers that a state dict came from."""

    # By name: a tensor that is sharded as the state must be, and `is_elementwise`.
    parameters: dict[Any, tuple[torch.Tensor, bool]]
    flat: bool = False
    watched: WatchedOption | None = None


class OptimizerStateDict(_full.GettersDict):
    layouts: ParamLayouts
    fresh: Sequence["weakref.ref[Optimizer]"] = ()  #: Its optimizers that had no state.

    def add_initial_state(self) -> None:
        """Has those take a step of size zero, and adds the state that they get."""
        names = {id(p): name for name, (p, _) in self.layouts.parameters.items()}
        for optimizer in filter(None, (reference() for reference in self.fresh)):
            private.take_empty_step(optimizer)
            states = {names[id(p)]: dict(s) for p, s in optimizer.state.items() if id(p) in names}
            if self.layouts.flat:
                self.update(_C.flatten({"state": states, "param_groups": []}))
            else:
                self["state"].update(states)


# An optimizer's attribute for the layouts of its last state dict, which a copy of that lacks.
LAST_LAYOUTS = "_shardkit_layouts"


def is_elementwise(optimizer: Optimizer) -> bool:
    """A subclass from elsewhere may keep anything under the usual keys."""
    kind = type(optimizer)
    return (
        kind.__module__.startswith(("torch.optim.", "shardkit.")) and kind.__name__ in _ELEMENTWISE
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
        self.optimizers = optimizers
        self._read(models)
        if self.unnamed:
            # After a forward with no backward, PyTorch's FSDP2 shows the unsharded parameters.
            for module in (m for model in models.values() for m in model.modules()):
                if isinstance(module, FSDPModule):
                    module.reshard()
            self._read(models)

    def _read(self, models: Mapping[str, nn.Module]) -> None:
        self.native = _C.ParameterNames(
            [(k, [(n, id(p)) for n, p in _model.plain_parameters(m)]) for k, m in models.items()],
            [[list(map(id, group["params"])) for group in o.param_groups] for o in self.optimizers],
        )
        parameters = parameters_of(self.optimizers)
        names = (name for group in self.native.groups() for name in group)
        self.by_id = dict(zip(map(id, parameters), names, strict=True))
        self.unnamed = [p for p in parameters if self.by_id[id(p)] is None]

    @staticmethod
    def in_model(model: nn.Module, optimizers: Sequence[Optimizer], operation: str) -> "Names":
        names = Names({"": model}, optimizers)
        if unnamed := names.unnamed:
            raise _C.Error(
                f"{operation}: the optimizer has {len(unnamed)} parameter(s) that the model lacks, "
                f"the first of {list(unnamed[0].shape)}; make the optimizer after sharding the "
                "model, and pass the module that holds all of its parameters"
            )
        return names

    def layouts(self, full: bool = False) -> ParamLayouts:
        parameters = {}
        for optimizer in self.optimizers:
            elementwise = is_elementwise(optimizer)
            for p in parameters_of([optimizer]):
                pattern = torch.empty(p.shape, dtype=p.dtype, device="meta") if full else p
                parameters[self.by_id[id(p)]] = (pattern, elementwise)
        return ParamLayouts(parameters)


def _add_low_bit_state(optimizer: Optimizer, names: Names, states: dict[Any, Any]) -> None:
    """A load needs tensors of the quantised class to fill, and zeros are as good as no state."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            name = names.by_id[id(p)]
            if name not in states and p.requires_grad and not p.is_meta:
                states[name] = _quantised.blank_state(optimizer, p, group["amsgrad"])
            if name in states:
                states[name] = {k: _quantised.as_on_all_ranks(v) for k, v in states[name].items()}


def keyed_by_name(names: Names, given: dict[str, Any] | None) -> dict[str, Any]:
    """In new containers, so that filling it changes no optimizer. `given` stands in for the
    `state_dict()` of a single one."""
    nested: dict[str, Any] = {"state": {}, "param_groups": []}
    for optimizer in names.optimizers:
        own = dict(optimizer.state_dict() if given is None else given)
        name_of: dict[int, Any] = {}
        for saved, live in zip(own.pop("param_groups"), optimizer.param_groups, strict=True):
            members = [names.by_id[id(p)] for p in live["params"]]
            name_of.update(zip(saved["params"], members, strict=True))
            nested["param_groups"].append(
                copy_tree({**saved, "params": None}) | {"params": members}
            )
        for key, state in own.pop("state").items():
            # Looking a parameter up in optimizer.state leaves an empty entry behind.
            if not (isinstance(state, dict) and not state):
                nested["state"][name_of.get(key, key)] = copy_tree(state)
        if private.is_low_bit(optimizer):
            _add_low_bit_state(optimizer, names, nested["state"])
        if clash := own.keys() & nested.keys():
            raise _C.Error(
                f'get_optimizer_state_dict: two of the optimizers save "{min(clash)}"; '
                "get each optimizer's state dict by itself"
            )
        nested.update(own)
    return nested


def get_state_dict(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    form: _full.Form,
    *,
    flat: bool = False,
    own: dict[str, Any] | None = None,
) -> dict[str, Any]:
    names = Names.in_model(model, optimizers, "get_state_dict")
    nested = _full.gather(keyed_by_name(names, own), form)
    if isinstance(nested, _full.OnRankZero):
        return nested
    if flat:
        nested["state"] = {
            k: dict(v) if isinstance(v, dict) else v for k, v in nested["state"].items()
        }
    state = OptimizerStateDict(_C.flatten(nested) if flat else nested)
    state.layouts = names.layouts(form.full)._replace(
        flat=flat, watched=WatchedOption.add_to(state)
    )
    state.fresh = [weakref.ref(optimizer) for optimizer in optimizers if not optimizer.state]
    # If it has state, the caller may rebuild the dict by hand, so a missing note proves nothing.
    last = state.layouts._replace(watched=None) if nested["state"] else state.layouts
    for optimizer in optimizers:
        setattr(optimizer, LAST_LAYOUTS, last)
    return state
