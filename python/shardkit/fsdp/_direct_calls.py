"""Lets a module inside a unit be called on its own.

Such a module is not ours, so hooks enter and leave the unit. torch runs no hook for Ctrl-C, so a
call that it ends stays open until `unwind_interrupted` finds that its frame is gone.
"""

import inspect
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _torch_private
from .._torch_private import hide_from_compiler, traced_only_inline
from ._outputs import find_tensors
from ._param import fsdp_param_of
from ._state import UnitState


def _module_calls() -> Iterator[FrameType]:
    """Those that this thread is in, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _torch_private.MODULE_CALL:
            yield frame
        frame = frame.f_back


class _DirectCall:
    def __init__(self, state: UnitState, module: nn.Module) -> None:
        self.frame = next(_module_calls(), None)
        self._handling = sys.exc_info()[1]
        self._call = state.unit.enter()
        self._hook = module.register_forward_hook(self._leave, always_call=True)
        _open.calls.append(self)

    def _forget(self) -> None:
        self._hook.remove()
        _open.calls.remove(self)
        self.frame = self._handling = None  # They hold the module's inputs and result.

    @hide_from_compiler
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.frame is not None and next(_module_calls(), None) is not self.frame:
            # The module has called itself, or this call was interrupted.
            return unwind_interrupted()
        if sys.exc_info()[1] is not self._handling:
            return self.unwind()  # torch runs the hook from its own handler.
        self._forget()
        # The unit's output dtype is not this module's, so nothing is cast.
        return self._call.leave(*find_tensors(output), False)

    def unwind(self) -> None:
        self._forget()
        self._call.unwind()


class _Open(threading.local):
    def __init__(self) -> None:
        self.calls: list[_DirectCall] = []


_open = _Open()


@hide_from_compiler
def unwind_interrupted() -> None:
    while _open.calls:
        last = _open.calls[-1]
        if last.frame is None or last.frame in _module_calls():
            return
        last.unwind()


class _PreHook:
    def __init__(self, state: UnitState | None, has_units: bool = False) -> None:
        self.state = None if state is None else weakref.ref(state)
        self._has_units = has_units

    def __reduce__(self) -> tuple[Any, ...]:
        return _PreHook, (None,)  # A copy of the module is no part of this unit.

    @traced_only_inline
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = None if self.state is None else self.state()
        return None if state is None or state.traced else self._enter(state, module, args, kwargs)

    @hide_from_compiler
    def _enter(self, state: UnitState, module: nn.Module, args: Any, kwargs: Any) -> Any:
        unwind_interrupted()
        # With its weights in view the call is this rank's own affair, as it is under FSDP2.
        fsdp_params = (
            [None] if self._has_units else map(fsdp_param_of, _torch_private.parameters_in(module))
        )
        if not all(fsdp_param is not None and fsdp_param.is_shown() for fsdp_param in fsdp_params):
            _DirectCall(state, module)
        return state.cast_inputs(args, kwargs)


class _Entry(NamedTuple):
    """With it the engine takes a hook off its module while the unit runs, and puts it back."""

    key: int
    hook: _PreHook
    hooks: Any
    with_keywords: Any


# One for all modules, so that like units can share a compiled graph.
_KEY = RemovableHandle(OrderedDict()).id


def add_hook(state: UnitState, module: nn.Module, has_units: bool) -> None:
    """For a module that uses the unit's parameters, and may have other units inside."""
    entry = _Entry(_KEY, _PreHook(state, has_units), *_torch_private.pre_hooks_of(module))
    entry.hooks[_KEY], entry.with_keywords[_KEY] = entry.hook, True
    entry.hooks.move_to_end(_KEY, last=False)
    # A unit whose weights are all tied has no parameters of its own for the hooks to follow.
    (state if state.params else state.tied_owners[0]).direct_call_hooks.append(entry)


def remove_hooks(state: UnitState) -> None:
    for owner in (state, *state.tied_owners):
        for entry in [e for e in owner.direct_call_hooks if e.hook.state() is state]:
            owner.direct_call_hooks.remove(entry)
            if entry.hooks.get(_KEY) is entry.hook:
                del entry.hooks[_KEY], entry.with_keywords[_KEY]
