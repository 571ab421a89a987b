"""What a state dict tells `save` and `load` beyond its contents."""

import contextlib
import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim import Optimizer


class TensorSet:
    """Tensors by identity. It keeps none alive, and must not be given a module's own tensors, since
    `to_empty` cannot replace a tensor that has a weak reference."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def add(self, tensor: torch.Tensor) -> None:
        self._members[id(tensor)] = tensor

    def take(self, tensor: torch.Tensor) -> bool:
        return self._members.pop(id(tensor), None) is tensor

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return self._members.get(id(tensor)) is tensor


# The entries of model state dicts that are buffers, and so may differ by rank.
buffers = TensorSet()
# Those that are unsharded parameters. A load must find them, even inside a `Stateful`'s state.
parameters = TensorSet()
# Optimizer state that a load allocated. The first optimizer to be given it need not copy it.
unowned = TensorSet()


class _Hinted(dict[Any, Any]):
    def __reduce__(self) -> Any:
        # A file must hold no class of ours, and OrderedDict is the mapping that torch.load allows.
        return OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> Any:
        twin = type(self)(self)
        vars(twin).update(vars(self))
        return twin

    copy = __copy__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self.copy()
        twin.update(copy.deepcopy(dict(self), memo))
        return twin


class OnRankZero(_Hinted):
    """What other ranks get of a full state dict that rank 0 alone holds. A load leaves it empty."""


# For each parameter's name, a tensor placed as its state is, and whether all that has its shape.
Patterns = dict[Any, tuple[torch.Tensor, bool]]


class OptimizerStateDict(_Hinted):
    """Carries the parameters, since a fresh optimizer has no state to show how it is sharded."""

    parameters: Patterns
    flat: bool
    # The keys down to a float option and the very object that was there, until `load` has run.
    # If another object is there, another loader has run, and it will have added no state.
    witness: tuple[tuple[Any, ...], float] | None = None

    def passed_another_loader(self) -> bool:
        if self.witness is None:
            return False
        keys, original = self.witness
        found: Any = self
        try:
            for key in keys:
                found = found[key]
        except LookupError:
            return False
        return found is not original


# For an optimizer whose state dict was got while it had no state: a group, a float option and
# the very object. It does the work of `witness` for copies of that mapping, until `load` has run.
stateless: "weakref.WeakKeyDictionary[Optimizer, tuple[int, str, float]]" = (
    weakref.WeakKeyDictionary()
)

_recorded: ContextVar[list[OptimizerStateDict] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[OptimizerStateDict]]:
    """Lists the flattened optimizer state dicts made in the block, which it may merge and drop."""
    made: list[OptimizerStateDict] = []
    token = _recorded.set(made)
    try:
        yield made
    finally:
        _recorded.reset(token)


def record(state: OptimizerStateDict) -> None:
    if state.flat and (made := _recorded.get()) is not None:
        made.append(state)
