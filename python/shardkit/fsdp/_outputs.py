"""Finds the tensors in what a module returns."""

from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import MemberDescriptorType, ModuleType

import torch
from torch import nn

_PLAIN = (
    type(None), bool, int, float, complex, str, bytes, range, slice, type, Enum, ModuleType,
    torch.dtype, torch.device, torch.Size, nn.Module,
)  # fmt: skip


def find_tensors(output: object) -> tuple[list[torch.Tensor], bool]:
    """Returns them, and whether it met an object that may hide more, such as a closure."""
    tensors = []
    may_hide_more = False
    seen = {}  # Holds the objects, so that their ids stay theirs.
    todo = [output]
    while todo:
        value = todo.pop()
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            continue
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value
        attributes = list(_attributes(value))
        todo += attributes
        if isinstance(value, Mapping):
            todo += value.values()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            todo += value
        elif callable(value) or not (attributes or hasattr(value, "__dict__")):
            may_hide_more = True
    return tensors, may_hide_more


def _attributes(value: object) -> Iterator[object]:
    yield from getattr(value, "__dict__", {}).values()
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    yield getattr(value, name, None)
