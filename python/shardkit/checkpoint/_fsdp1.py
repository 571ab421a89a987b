"""FSDP1's forms of an optimizer's state dict."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, OptimStateDictConfig
from torch.optim import Optimizer

from shardkit.checkpoint._full import Form
from shardkit.checkpoint._optimizer import get_state_dict
from shardkit.checkpoint._optimizer_load import assign


def optim_state_dict(
    model: nn.Module, optimizer: Optimizer, own: dict[str, Any] | None, config: OptimStateDictConfig
) -> dict[str, Any]:
    full = isinstance(config, FullOptimStateDictConfig)
    form = Form(full, config.offload_to_cpu, getattr(config, "rank0_only", False))
    return get_state_dict(model, [optimizer], form, own=own)


def optim_state_dict_to_load(
    model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], config: OptimStateDictConfig
) -> dict[str, Any]:
    assignment = assign(model, [optimizer], state, True, getattr(config, "rank0_only", False))
    return assignment.by_position(optimizer)
