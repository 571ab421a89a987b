"""Lets a module inside a unit be called on its own.

Such a module is not ours, so hooks enter and leave the unit. torch runs no hook for Ctrl-C, so a
call that it ends stays open until `unwind_interrupted` finds that its frame is gone.
"""

import inspect
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import _torch_private
from .._torch_private import hide_from_compiler, traced_only_inline
from ._face import face_of
from ._outputs import find_tensors

if TYPE_CHECKING:
    from ._state import UnitState


def _module_calls() -> Iterator[FrameType]:
    """Those that this thread is in, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _torch_private.MODULE_CALL:
            yield frame
        frame = frame.f_back


class _DirectCall:
    def __init__(self, state: "UnitState", module: nn.Module) -> None:
        self.frame = next(_module_calls(), None)
        self._unit = state.unit
        self._call = state.unit.enter()
        self._hook = module.register_forward_hook(self._leave, always_call=True)
        _open.calls.append(self)

    def _forget(self) -> None:
        self._hook.remove()
        _open.calls.remove(self)
        self.frame = None  # It holds the module's inputs and result.

    @hide_from_compiler
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.frame is not None and next(_module_calls(), None) is not self.frame:
            # The module has called itself, or this call was interrupted.
            return unwind_interrupted()
        self._forget()
        # The unit's output dtype is not this module's, so nothing is cast.
        return self._unit.leave(self._call, *find_tensors(output), False)

    def unwind(self) -> None:
        self._forget()
        self._unit.unwind(self._call)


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


class Guard:
    """A forward pre-hook, which the modules of a unit have while it rests."""

    def __init__(self, state: "UnitState | None", has_units: bool = False) -> None:
        self._state = None if state is None else weakref.ref(state)
        self._has_units = has_units

    def leave(self, state: "UnitState", module: nn.Module | None) -> bool:
        """Takes itself off its module, if it is that unit's."""
        if self._state is None or self._state() is not state:
            return False
        if module is not None:
            _torch_private.remove_forward_pre_hook(module, self)
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (None,)  # A copy of the module is no part of this unit.

    @traced_only_inline
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = None if self._state is None else self._state()
        return None if state is None or state.traced else self._enter(state, module, args, kwargs)

    @hide_from_compiler
    def _enter(self, state: "UnitState", module: nn.Module, args: Any, kwargs: Any) -> Any:
        unwind_interrupted()
        # With its weights in view the call is this rank's own affair, as it is under FSDP2.
        faces = [None] if self._has_units else map(face_of, _torch_private.parameters_in(module))
        if not all(face is not None and face.is_shown() for face in faces):
            _DirectCall(state, module)
        return state.prepare(args, kwargs)
