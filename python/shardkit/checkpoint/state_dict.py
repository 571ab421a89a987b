"""State dicts with the plain model's keys, for any mix of sharding and wrappers.

It stands in for `torch.distributed.checkpoint.state_dict`, and never takes an optimizer step. With
`full_state_dict` or `broadcast_from_rank0`, every rank must make the call.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as _torch_module
from torch.distributed.checkpoint.state_dict import StateDictOptions as StateDictOptions
from torch.optim import Optimizer

from shardkit import _torch_private as private
from shardkit._stand_in import public_names
from shardkit.checkpoint import _full, _model, _model_load, _optimizer
from shardkit.checkpoint._optimizer_load import assign
from shardkit.checkpoint._ranks import collector_paused


def _listed(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _broadcasts(options: StateDictOptions) -> bool:
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict=True")
    return options.broadcast_from_rank0 and dist.is_initialized()


def _form(options: StateDictOptions) -> _full.Form:
    full, on_cpu = options.full_state_dict, options.cpu_offload
    return _full.Form(full, on_cpu, rank0_only=full and on_cpu)


def _with_real_tensors(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """`load_state_dict` takes what only acts like a tensor, such as Lightning's unread ones."""
    others = {key: value for key, value in (state or {}).items() if not torch.is_tensor(value)}
    lazy = [key for key, value in others.items() if hasattr(value, "__torch_function__")]
    return {**state, **{key: torch.detach(state[key]) for key in lazy}} if lazy else state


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
    state = _model.note_roles(model, _full.gather(state, _form(options)))
    if options.keep_submodule_prefixes or not prefixes or not state:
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
    options = options or StateDictOptions()
    flat = options.flatten_optimizer_state_dict
    return _optimizer.get_state_dict(model, _listed(optimizers), _form(options), flat=flat)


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
    """Copies sharded or full tensors into the model's own; those on the meta device get memory.

    Returns the missing and unexpected keys, as `load_state_dict` does. If it raises, nothing has
    changed.
    """
    options = options or StateDictOptions()
    may_lack = _ignored_keys(model, options)
    model_state_dict = _with_real_tensors(model_state_dict)
    if _broadcasts(options):
        return _model_load.load_from_rank_0(model, model_state_dict, options.strict, may_lack)
    return _model_load.load_state(
        model, _full.held_here(model_state_dict), options.strict, may_lack
    )


@collector_paused()
def set_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer],
    optim_state_dict: Mapping[str, Any],
    *,
    options: StateDictOptions | None = None,
) -> None:
    """Gives the optimizers exactly this state, sharded or full, nested or flattened.

    A parameter with no saved state is left with none. If it raises, nothing has changed.
    """
    options = options or StateDictOptions()
    assign(
        model, _listed(optimizers), optim_state_dict, options.strict, _broadcasts(options)
    ).apply()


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
    # The optimizers' state is checked before the model changes.
    checked = optimizers and assign(model, optimizers, optim_state_dict, options.strict, broadcast)
    has_model = bool(model_state_dict if broadcast else _full.held_here(model_state_dict))
    if _full.Broadcast(has_model).outline if broadcast else has_model:
        keys = set_model_state_dict(model, model_state_dict, options=options)
    if checked:
        checked.apply()
    return keys


__all__ = [*public_names(globals(), _torch_module)]
