"""Objects with state of their own: how to get it, give it back, and undo that."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardkit import _C
from shardkit.checkpoint import _hints, _model_load, _optimizer
from shardkit.checkpoint._optimizer_load import Assignment, has_own_loader
from shardkit.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

Change = Callable[[], object]


@dataclass
class Owner:
    state: Any
    # Checks the loaded state, whose tensors may be unread, and returns what will restore it.
    prepare: Callable[[Any], Change]
    # Whether restoring runs the user's code, which may raise once tensors have been written.
    may_refuse: Callable[[], bool]
    # The flattened optimizer state dicts that it may have merged into its own.
    merged: list[_hints.OptimizerStateDict] = field(default_factory=list)

    def plan_undo(self) -> Change:
        """What will give it back its present state, once the tensors have their old values."""
        # Its state may be its own members, which its setter will change.
        present = _copy_containers(self.state)

        def undo() -> None:
            change = self.prepare(present)
            change()

        return undo


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _copy_containers(item)
        return twin
    if type(value) in (list, tuple):
        return type(value)(map(_copy_containers, value))
    return copy.copy(value) if isinstance(value, (set, deque, bytearray)) else value


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    stateful = all(map(callable, methods)) and not isinstance(value, type)
    return stateful or isinstance(value, torch.Generator)


def of_module(module: nn.Module) -> Owner:
    return Owner(
        get_model_state_dict(module),
        lambda loaded: partial(set_model_state_dict, module, loaded),
        partial(_model_load.may_refuse_state, module),
    )


def of_generator(generator: torch.Generator, path: str) -> Owner:
    state = generator.get_state()

    def prepare(loaded: Any) -> Change:
        loaded = loaded if isinstance(loaded, torch.Tensor) else torch.empty(0)
        if (loaded.shape, loaded.dtype) != (state.shape, state.dtype):
            raise _C.Error(f'"{path}" was not saved from a generator on {generator.device.type}')
        return partial(generator.set_state, loaded)

    return Owner(state, prepare, lambda: False)


def of_stateful(value: Any, own: Any, merged: list[_hints.OptimizerStateDict]) -> Owner:
    only_assigns = getattr(type(value), "load_state_dict", None) is LRScheduler.load_state_dict
    return Owner(
        own, lambda loaded: partial(value.load_state_dict, loaded), lambda: not only_assigns, merged
    )


def of_optimizer(optimizer: Optimizer, own: Any, names: _optimizer.Names) -> Owner:
    nested = _optimizer.get_state([optimizer], names, own)
    return Owner(
        _optimizer.with_hints(nested, [optimizer], names, flat=False, full=False),
        lambda loaded: Assignment([optimizer], names, loaded, strict=True).apply,
        partial(has_own_loader, optimizer),
    )
