"""A parameter that is added to a sharded model becomes a DTensor at the next pass.

By then optimizers and the program's own lists may hold it, and Python cannot change its type to
that. So optimizers are given the DTensor, and the old object passes everything on to it.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from ._param import FSDPParam, fsdp_param_of


class Superseded(nn.Parameter):
    sharded: nn.Parameter

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*tree_map(successor, args), **tree_map(successor, kwargs or {}))


def successor(value: Any) -> Any:
    return value.sharded if type(value) is Superseded else value


def supersede(param: nn.Parameter, fsdp_param: FSDPParam) -> None:
    if isinstance(param, DTensor):
        return fsdp_param.move_sharded_into(param)
    param.grad = None
    param.data = param.new_empty(0)
    param.__class__ = Superseded
    vars(param)["sharded"] = fsdp_param.sharded
    return None


def update_optimizer(optimizer: Optimizer) -> None:
    for group in vars(optimizer).get("param_groups", ()):
        params = group["params"]
        for index, param in enumerate(params):
            if type(param) is not Superseded:
                continue
            params[index] = param.sharded
            fsdp_param = fsdp_param_of(param.sharded)
            if fsdp_param is not None and param in getattr(optimizer, "state", ()):
                optimizer.state[param.sharded] = {
                    key: fsdp_param.cut(value)
                    if _has_an_element_for_each(value, fsdp_param)
                    else value
                    for key, value in optimizer.state.pop(param).items()
                }


def _has_an_element_for_each(value: object, fsdp_param: FSDPParam) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and fsdp_param.is_full(value)


def update_optimizers() -> None:
    """Now and not at their next step, since a checkpoint may come first. torch keeps no list."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer):
            update_optimizer(candidate)
