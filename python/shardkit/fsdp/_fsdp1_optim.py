"""FSDP1's older methods for an optimizer's state, which is keyed by parameter name."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import OptimStateKeyType
from torch.optim import Optimizer

from ..checkpoint import _optimizer, _optimizer_load
from ..checkpoint._full import Form

State = dict[str, Any]


def on_rank_0(rank0_only: bool, group: object) -> bool:
    """Each parameter knows its own mesh; only "rank 0" depends on the group."""
    if rank0_only and group not in (None, dist.group.WORLD):
        raise NotImplementedError("shardkit supports rank0_only on the default group alone")
    return rank0_only


def _optimizer_for(model: nn.Module, optim_input: Any, optim: Optimizer | None) -> Optimizer:
    """Without one, only the order of its parameters is known."""
    if optim is not None:
        return optim
    given: list[Any] = list(model.parameters() if optim_input is None else optim_input)
    return Optimizer([{"params": g["params"]} if isinstance(g, dict) else g for g in given], {})


def to_load(state: Any, model: nn.Module, optim: Optimizer, from_rank_0: bool) -> State:
    return _optimizer_load.assign(model, [optim], state, True, from_rank_0).by_position(optim)


def full_optim_state_dict(
    model: nn.Module,
    optim: Optimizer,
    optim_input: Any = None,
    rank0_only: bool = True,
    group: dist.ProcessGroup | None = None,
) -> State:
    return _optimizer.get_state_dict(model, [optim], Form(True, True, on_rank_0(rank0_only, group)))


def sharded_optim_state_dict(
    model: nn.Module, optim: Optimizer, group: dist.ProcessGroup | None = None
) -> State:
    return _optimizer.get_state_dict(model, [optim], Form(False, False, False))


def shard_full_optim_state_dict(
    full_optim_state_dict: State,
    model: nn.Module,
    optim_input: Any = None,
    optim: Optimizer | None = None,
) -> State:
    return to_load(full_optim_state_dict, model, _optimizer_for(model, optim_input, optim), False)


def flatten_sharded_optim_state_dict(
    sharded_optim_state_dict: State, model: nn.Module, optim: Optimizer
) -> State:
    return to_load(sharded_optim_state_dict, model, optim, False)


def scatter_full_optim_state_dict(
    full_optim_state_dict: State | None,
    model: nn.Module,
    optim_input: Any = None,
    optim: Optimizer | None = None,
    group: dist.ProcessGroup | None = None,
) -> State:
    optim = _optimizer_for(model, optim_input, optim)
    return to_load(full_optim_state_dict, model, optim, on_rank_0(True, group))


def rekey_optim_state_dict(
    optim_state_dict: State,
    optim_state_key_type: OptimStateKeyType,
    model: nn.Module,
    optim_input: Any = None,
    optim: Optimizer | None = None,
) -> State:
    """From names to positions, or back. One rank may call it alone."""
    optim = _optimizer_for(model, optim_input, optim)
    names = _optimizer.Names.in_model(model, [optim], "rekey_optim_state_dict").by_id.values()
    by_name = optim_state_key_type is OptimStateKeyType.PARAM_NAME
    keys = dict(pair if by_name else pair[::-1] for pair in enumerate(names))

    def rekey(key: Any) -> Any:
        return key if isinstance(key, str) == by_name else keys[key]

    return optim_state_dict | {
        "state": {rekey(key): state for key, state in optim_state_dict["state"].items()},
        "param_groups": [
            group | {"params": [rekey(key) for key in group["params"]]}
            for group in optim_state_dict["param_groups"]
        ],
    }
