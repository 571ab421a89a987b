"""Calls a unit's module with its parameters unsharded."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _C
from .._torch_private import hide_from_compiler, traced_only_inline
from ._direct_calls import unwind_interrupted
from ._outputs import find_tensors
from ._state import UnitState
from ._traced import run_traced

#: Units made of a list of modules, of which only some have been called.
_unfinished_lists: "weakref.WeakSet[UnitState]" = weakref.WeakSet()


def reshard(state: UnitState) -> None:
    unwind_interrupted()
    state.unit.reshard()


@traced_only_inline
def run(
    state: UnitState, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls a function of one of the unit's modules."""
    if torch.compiler.is_dynamo_compiling():
        return run_traced(state, function, args, kwargs)
    unwind_interrupted()
    if not state.nested and _unfinished_lists and state.unit.is_idle:
        _finish_lists(state, None)  # Their members were called on their own.
    if state.on_accelerator and (not state.nested or state.unit.is_idle):
        args, kwargs = _move_inputs(state, args, kwargs)
    call = state.unit.enter()
    try:
        state.running.append(id(module))
        if state.options.precision.param_dtype is not None:
            args, kwargs = _cast_inputs(state, args, kwargs)
        for part in state.parts:
            function, args, kwargs = run, (part, module, function, args, kwargs), {}
        return _leave(state, module, call, function(*args, **kwargs))
    except BaseException:
        call.unwind()
        raise
    finally:
        state.running.pop()


@hide_from_compiler
def _move_inputs(state: UnitState, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return state.move_inputs(args, kwargs)


@hide_from_compiler
def _cast_inputs(state: UnitState, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return state.cast_inputs(args, kwargs)


@hide_from_compiler
def _leave(state: UnitState, module: nn.Module, call: _C.Call, output: Any) -> Any:
    stay_unsharded = state.members > 1 and _expects_another_member(state, module)
    if not state.nested and _unfinished_lists:
        output = _finish_lists(state, output)
    output = state.cast_output(output)
    tensors, may_hide_more = (
        ([output], False) if type(output) is torch.Tensor else find_tensors(output)
    )
    call.leave(tensors, may_hide_more, stay_unsharded)
    return output


def _expects_another_member(state: UnitState, module: nn.Module) -> bool:
    if id(module) in state.called:
        state.called.clear()
    state.called.add(id(module))
    if len(state.called) < state.members:
        _unfinished_lists.add(state)
        return True
    state.called.clear()
    _unfinished_lists.discard(state)
    return False


@hide_from_compiler
def _finish_lists(root: UnitState, output: Any) -> Any:
    """For `fully_shard([a, b])` of which only `a` ran. As in FSDP2, that unit's call ends with
    the root's, and its `output_dtype` applies to the root's output."""
    for state in reversed(list(root.tree())):
        if state is not root and state in _unfinished_lists:
            _unfinished_lists.discard(state)
            state.called.clear()
            output = state.cast_output(output)
    return output
