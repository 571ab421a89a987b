"""FSDP1's forms of an optimizer's state dict."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, OptimStateDictConfig
from torch.optim import Optimizer

from shardkit.checkpoint import _full, _hints, _optimizer
from shardkit.checkpoint._optimizer_load import assign


def optim_state_dict(
    model: nn.Module, optimizer: Optimizer, own: dict[str, Any] | None, config: OptimStateDictConfig
) -> dict[str, Any]:
    names = _optimizer.Names({"": model}, [optimizer]).require_all([optimizer], "optim_state_dict")
    full = isinstance(config, FullOptimStateDictConfig)
    rank0_only = getattr(config, "rank0_only", False)
    state = _optimizer.get_state([optimizer], names, own)
    state = _full.gather(state, full=full, to_cpu=config.offload_to_cpu, rank0_only=rank0_only)
    if isinstance(state, _hints.OnRankZero):
        return state
    return _optimizer.with_hints(state, [optimizer], names, flat=False, full=full)


def optim_state_dict_to_load(
    model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], config: OptimStateDictConfig
) -> dict[str, Any]:
    broadcast = getattr(config, "rank0_only", False)
    assignment = assign(model, [optimizer], state, strict=True, broadcast=broadcast)
    return assignment.by_position(optimizer, *assignment.placed(0))
