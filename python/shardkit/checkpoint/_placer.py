"""Where an optimizer's saved tensors go."""

import copy
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from shardkit.checkpoint import _hints, _shards

# These have a scalar parameter's shape, but are not placed as it is.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})


def follows_parameter(key: object, tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    return tensor.shape == parameter.shape and not (tensor.dim() == 0 and key in _COUNTERS)


class Placer:
    """Makes saved state the optimizer's own: placed as the parameter is, and shared with nobody."""

    def __init__(self, elementwise: bool, steps_on_device: bool) -> None:
        self.elementwise, self.steps_on_device = elementwise, steps_on_device

    def place(self, value: Any, present: Any, parameter: torch.Tensor, key: object) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value is present else self._place_tensor(value, present, parameter, key)
        if isinstance(value, dict):
            now = present if isinstance(present, dict) else {}
            placed = copy.copy(value)
            for name, item in value.items():
                if item is not now.get(name):
                    placed[name] = self.place(item, now.get(name), parameter, name)
            return placed
        if type(value) in (list, tuple):
            return type(value)(self.place(item, None, parameter, key) for item in value)
        return copy.deepcopy(value)

    def _place_tensor(
        self, value: torch.Tensor, present: Any, parameter: torch.Tensor, key: object
    ) -> torch.Tensor:
        follows = follows_parameter(key, value, parameter)
        dtype = parameter.dtype if follows and self.elementwise else value.dtype
        device = _shards.home_of(parameter, value.device)
        if key == "step" and not follows:
            dtype, device = (
                (torch.float32, device) if self.steps_on_device else (dtype, value.device)
            )
        if follows:
            pattern = parameter
        elif isinstance(present, torch.Tensor) and present.shape == value.shape:
            pattern = present
        elif isinstance(parameter, DTensor) and 0 < value.dim() == parameter.dim():
            # Such as Adafactor's statistics of rows, which meet the gradient in DTensor operations.
            mesh = parameter.device_mesh
            whole = torch.empty(value.shape, dtype=dtype, device=device)
            pattern = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
        else:
            pattern = value
        if isinstance(value, DTensor) and isinstance(pattern, DTensor):
            alike = _shards.same_placement(value, pattern)
        else:
            alike = not isinstance(value, DTensor) and not isinstance(pattern, DTensor)
        if alike and value.dtype == dtype and value.device == device and _hints.unowned.take(value):
            return value
        placed = _shards.empty_like(pattern, dtype, device)
        _shards.copy_into(placed, value)
        return placed
