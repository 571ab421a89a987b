"""Keeps gradients and state sharded as their parameter is."""

import torch
from torch.distributed.tensor import DTensor

from .. import _torch_private


def align_gradient(param: torch.Tensor) -> None:
    if not isinstance(param, DTensor) or not isinstance(param.grad, DTensor):
        raise TypeError("a parameter and its gradient must both be DTensors, or neither")
    param.grad = param.grad.redistribute(param.device_mesh, param.placements)


def zeros_like(param: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros_like(_torch_private.local_of(param))
    if isinstance(param, DTensor):
        return _torch_private.make_dtensor(zeros, _torch_private.spec_of(param))
    return zeros
