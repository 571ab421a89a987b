"""State dicts with the plain model's keys, for any mix of sharding and wrappers.

It stands in for `torch.distributed.checkpoint.state_dict`, and never takes an optimizer step. With
`full_state_dict` or `broadcast_from_rank0`, every rank must make the call.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardkit import _torch_private as private
from shardkit.checkpoint import _full, _hints, _model, _model_load, _optimizer
from shardkit.checkpoint._collector import collector_paused
from shardkit.checkpoint._optimizer_load import Assignment, assign

__all__ = [
    "StateDictOptions",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]


@dataclass
class StateDictOptions:
    """
    Attributes:
        full_state_dict: Getters gather whole tensors. Setters take them with or without it.
        cpu_offload: Getters return tensors on the CPU; with `full_state_dict`, on rank 0 alone.
        ignore_frozen_params: The model's state dict leaves out, and may lack, frozen parameters.
        keep_submodule_prefixes: With `submodules`, whether keys keep those modules' prefixes.
        strict: Setters raise for missing and unexpected keys.
        broadcast_from_rank0: Setters take rank 0's full state dict and ignore other ranks'.
        flatten_optimizer_state_dict: Getters give "state.NAME.KEY" and "param_groups.NAME.KEY".
            Setters take either form.
        dsd_fqn_modifiers: Not needed: keys that a module's hooks rename are followed as they are.
    """

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False
    dsd_fqn_modifiers: str = "_fqn_modifiers"


def _listed(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _broadcasts(options: StateDictOptions) -> bool:
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict=True")
    return options.broadcast_from_rank0 and dist.is_initialized()


def _gather(state: dict[str, Any], options: StateDictOptions) -> dict[str, Any]:
    full, to_cpu = options.full_state_dict, options.cpu_offload
    return _full.gather(state, full=full, to_cpu=to_cpu, rank0_only=full and to_cpu)


def _ignored_keys(model: nn.Module, options: StateDictOptions) -> set[str]:
    if not options.ignore_frozen_params:
        return set()
    return {name for name, p in _model.plain_parameters(model) if not p.requires_grad}


@collector_paused()
def get_model_state_dict(
    model: nn.Module,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> dict[str, Any]:
    """Tensors that need no gathering and no moving share the model's memory."""
    options = options or StateDictOptions()
    state = _model.detached_state(model)
    for key in _ignored_keys(model, options):
        state.pop(key, None)
    prefixes: tuple[str, ...] = ()
    if submodules:
        chosen = {_model.unwrap(module) for module in submodules}
        prefixes = tuple(prefix for prefix, m in _model.plain_modules(model) if m in chosen)
        for key in [key for key in state if not key.startswith(prefixes)]:
            del state[key]
    state = _gather(state, options)
    if isinstance(state, _hints.OnRankZero):
        return state
    _model.mark_members(model, state)
    if options.keep_submodule_prefixes or not prefixes:
        return state
    short = {key[max(len(p) for p in prefixes if key.startswith(p)) :]: key for key in state}
    if len(short) < len(state):
        raise ValueError("the submodules have keys in common; pass keep_submodule_prefixes=True")
    return {key: state[long] for key, long in short.items()}


@collector_paused()
def get_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer],
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> dict[str, Any]:
    """`{"state": {NAME: {...}}, "param_groups": [{..., "params": [NAME]}]}`.

    A fresh optimizer gives an empty "state", which `shardkit.checkpoint.load` can fill. As in
    PyTorch, `submodules` does not narrow it.
    """
    options, optimizers = options or StateDictOptions(), _listed(optimizers)
    names = _optimizer.Names({"": model}, optimizers)
    state = _optimizer.get_state(optimizers, names.require_all(optimizers, "get_state_dict"))
    state = _gather(state, options)
    if isinstance(state, _hints.OnRankZero):
        return state
    flat = options.flatten_optimizer_state_dict
    return _optimizer.with_hints(state, optimizers, names, flat=flat, full=options.full_state_dict)


@collector_paused()
def get_state_dict(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer],
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's state dict and the optimizers'."""
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, optimizers, options=options),
    )


@collector_paused()
def set_model_state_dict(
    model: nn.Module,
    model_state_dict: Mapping[str, Any],
    *,
    options: StateDictOptions | None = None,
) -> private.IncompatibleKeys:
    """Copies sharded or whole tensors into the model's own; those on the meta device get memory.

    Returns the missing and unexpected keys, as `load_state_dict` does. If it raises, nothing has
    changed.
    """
    options = options or StateDictOptions()
    may_lack = _ignored_keys(model, options)
    if _broadcasts(options):
        live = _model.live_state(model)

        def target_for(meta: torch.Tensor, path: _full.Path) -> torch.Tensor | None:
            target = live.get(path[0]) if len(path) == 1 else None
            if not isinstance(target, torch.Tensor) or path[0].endswith(_model.EXTRA_STATE):
                return None
            if target.shape != meta.shape:
                return None
            if target.is_meta:
                _model_load.materialise(target, _full.wire_device())
            return target

        check = partial(_model_load.check_outline, model, strict=options.strict, may_lack=may_lack)
        model_state_dict = _full.broadcast(model_state_dict, target_for, check)
    _full.held_here(model_state_dict)
    return _model_load.load_state(model, model_state_dict, strict=options.strict, may_lack=may_lack)


def _assign(
    model: nn.Module,
    optimizers: list[Optimizer],
    state: Mapping[str, Any],
    options: StateDictOptions,
) -> Assignment:
    return assign(model, optimizers, state, strict=options.strict, broadcast=_broadcasts(options))


@collector_paused()
def set_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer],
    optim_state_dict: Mapping[str, Any],
    *,
    options: StateDictOptions | None = None,
) -> None:
    """Gives the optimizers exactly this state, sharded or whole, nested or flattened.

    A parameter with no saved state is left with none. If it raises, nothing has changed.
    """
    _assign(model, _listed(optimizers), optim_state_dict, options or StateDictOptions()).apply()


@collector_paused()
def set_state_dict(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer],
    *,
    model_state_dict: Mapping[str, Any],
    optim_state_dict: Mapping[str, Any],
    options: StateDictOptions | None = None,
) -> private.IncompatibleKeys:
    """`set_model_state_dict` and `set_optimizer_state_dict`. An empty model state is skipped."""
    options, optimizers = options or StateDictOptions(), _listed(optimizers)
    keys = private.IncompatibleKeys([], [])
    broadcast = _broadcasts(options)
    # Checked before the model changes. A broadcast allocates the state, though, and parameters on
    # the meta device, which have nothing to lose, get their memory first.
    checked = None
    if optimizers and not (broadcast and any(p.is_meta for p in model.parameters())):
        checked = _assign(model, optimizers, optim_state_dict, options)
    has_model = bool(model_state_dict if broadcast else _full.held_here(model_state_dict))
    if _full.rank_zero_says(has_model) if broadcast else has_model:
        keys = set_model_state_dict(model, model_state_dict, options=options)
    if optimizers:
        (checked or _assign(model, optimizers, optim_state_dict, options)).apply()
    return keys
