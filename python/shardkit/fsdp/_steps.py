"""Tells the engine of each optimizer's step, and refuses one that would be wrong."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._torch_private import hide_from_compiler
from . import _outside, _superseded
from ._build import refuse_grad_dtype
from ._changes import rescan
from ._param import FSDPParam, fsdp_param_of
from ._state import UnitState, living_states, owner_of


@dataclass
class _Stepped:
    """How a list of parameters falls into units."""

    key: tuple[int, ...]
    indices: list[tuple["weakref.ref[UnitState]", list[int]]]
    others: list[torch.Tensor]  #: Those that are in no unit.
    #: Plain modules that hold both a unit and some of `others`. Nothing reduces those gradients, so
    #: the first step checks that they are equal on all ranks.
    wrappers: list["weakref.ref[nn.Module]"] = field(default_factory=list)

    @staticmethod
    def of(params: Iterable[torch.Tensor], key: tuple[int, ...] = ()) -> "_Stepped":
        indices: dict[weakref.ref[UnitState], list[int]] = defaultdict(list)
        others = []
        for param in params:
            fsdp_param = fsdp_param_of(param)
            if fsdp_param and fsdp_param.sharded is param and (owner := owner_of(fsdp_param)):
                refuse_grad_dtype(param)
                indices[weakref.ref(owner)].append(fsdp_param.index)
            else:
                others.append(param)
        return _Stepped(key, list(indices.items()), others)


_known: "weakref.WeakKeyDictionary[Optimizer, _Stepped]" = weakref.WeakKeyDictionary()


def _avoid_foreach_on_mixed_groups(optimizer: Optimizer) -> None:
    """On a GPU it is the default, and takes no plain parameters beside DTensors. FSDP1's are all
    plain, so its programs give one optimizer both the sharded and the ignored ones."""
    for group in optimizer.param_groups:
        kinds = {isinstance(param, DTensor) for param in group["params"] if not param.is_cpu}
        if len(kinds) > 1 and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = False


def _stepped_by(optimizer: Optimizer) -> _Stepped:
    def params() -> list[torch.Tensor]:
        return [param for group in optimizer.param_groups for param in group["params"]]

    known = _known.get(optimizer)
    if known is None or known.key != (FSDPParam.generation, *map(id, params())):
        _superseded.update_optimizer(optimizer)
        known = _known[optimizer] = _Stepped.of(
            params(), (FSDPParam.generation, *map(id, params()))
        )
        if known.indices and known.others:
            _avoid_foreach_on_mixed_groups(optimizer)
        known.wrappers = [*map(weakref.ref, _outside.wrappers_holding(known.others))]
    return known


def _refuse_unsharded(param: torch.Tensor) -> None:
    fsdp_param = fsdp_param_of(param)
    state = None if fsdp_param is None else owner_of(fsdp_param)
    if fsdp_param is not None and state is not None and fsdp_param.sharded.grad is not None:
        raise RuntimeError(
            f"the optimizer holds an unsharded {fsdp_param.name!r} of unit {state.unit.name!r}, "
            "so its step would train nothing. Build it after fully_shard, from the model's "
            "parameters()"
        )


def _shard_if_added(params: list[torch.Tensor]) -> bool:
    """One that was added to a model since its last pass began has this rank's own gradient."""
    if all(param.grad is None for param in params):
        return False
    changed = [s for s in living_states() if s.unit.is_idle and s.may_have_gained(params)]
    for state in changed:
        rescan(state)
    return bool(changed)


@hide_from_compiler
def _announce(optimizer: Optimizer) -> None:
    stepped = _stepped_by(optimizer)
    if _shard_if_added(stepped.others):
        stepped = _stepped_by(optimizer)
    for param in stepped.others:
        if param.grad is None:
            _refuse_unsharded(param)
    stepped.wrappers = [w for w in stepped.wrappers if _outside.awaits_gradients(w())]
    for reference, indices in stepped.indices:
        if (owner := reference()) is not None:
            owner.unit.before_step(indices)


@hide_from_compiler
def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _announce(optimizer)

    def run_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        _announce(optimizer)
        return loss

    if len(args) > 1:
        return (optimizer, run_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": run_closure}


def _sharded_for(param: torch.Tensor) -> torch.Tensor:
    fsdp_param = fsdp_param_of(param)
    return (
        fsdp_param.sharded
        if fsdp_param is not None and fsdp_param.unsharded is param
        else _superseded.successor(param)
    )


def watch_zero_grad() -> None:
    """After ``unshard`` modules list unsharded parameters, which never have gradients."""
    zero_grad = nn.Module.zero_grad

    @functools.wraps(zero_grad)
    def clearing(module: nn.Module, set_to_none: bool = True) -> None:
        tracing = torch.compiler.is_dynamo_compiling()
        if not tracing and any(map(attrgetter("unit.is_held"), living_states())):
            module = nn.ParameterList(map(_sharded_for, module.parameters()))
        zero_grad(module, set_to_none)

    nn.Module.zero_grad = clearing  # type: ignore[method-assign, assignment]


def params_to_clip(params: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that hold these parameters' gradients. It raises if one is incomplete."""
    if set(map(type, params)) != {DTensor}:
        _shard_if_added([param for param in params if not isinstance(param, DTensor)])
        params = [_sharded_for(param) for param in params]
    if any(map(attrgetter("unit.has_pending"), living_states())):
        for reference, indices in _Stepped.of(params).indices:
            if (state := reference()) is not None:
                state.unit.check_synced(indices)
    return params
