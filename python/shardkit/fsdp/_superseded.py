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

from ._face import Face, face_of


class Superseded(nn.Parameter):
    leaf: nn.Parameter

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*tree_map(successor, args), **tree_map(successor, kwargs or {}))


def successor(value: Any) -> Any:
    return value.leaf if type(value) is Superseded else value


def supersede(param: nn.Parameter, face: Face) -> None:
    if isinstance(param, DTensor):
        return face.move_leaf_into(param)
    param.grad = None
    param.data = param.new_empty(0)
    param.__class__ = Superseded
    vars(param)["leaf"] = face.leaf
    return None


def update_optimizer(optimizer: Optimizer) -> None:
    for group in vars(optimizer).get("param_groups", ()):
        params = group["params"]
        for index, param in enumerate(params):
            if type(param) is not Superseded:
                continue
            params[index] = param.leaf
            face = face_of(param.leaf)
            if face is not None and param in getattr(optimizer, "state", ()):
                optimizer.state[param.leaf] = {
                    key: face.cut(value) if _has_an_element_for_each(value, face) else value
                    for key, value in optimizer.state.pop(param).items()
                }


def _has_an_element_for_each(value: object, face: Face) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and face.is_uncut(value)


def update_optimizers() -> None:
    """Now and not at their next step, since a checkpoint may come first. torch keeps no list."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer):
            update_optimizer(candidate)
