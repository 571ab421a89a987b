"""A unit's call as Dynamo traces it into a graph. None of this runs at a step.

If the graph breaks inside the call, Dynamo discards what it traced here and makes the call for
real. The engine then gathers and releases as ever, and the pieces inside are compiled.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch_private
from . import _graph_checks
from ._operators import REVISION, ops
from ._param import FSDPParam
from ._state import UnitState


class _Outermost:
    def __init__(self) -> None:
        #: Gathers take it, so that none is moved before the pass opens.
        self.token: Tensor | None = None


_outermost = _Outermost()


def run_traced(state: UnitState, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _torch_private.while_tracing(_graph_checks.before_call)
    owners = [state, *state.tied_owners]
    fsdp_params = [fsdp_param for owner in owners for fsdp_param in owner.params]
    if any(fsdp_param.tp_spec is not None for fsdp_param in fsdp_params):
        _torch_private.break_graph("shardkit does not trace units under tensor parallelism")
    if state.parts:
        _torch_private.break_graph(
            "shardkit does not trace a unit with several meshes or dtypes, or tensor subclasses"
        )
    outermost = not state.nested
    token, *unsharded = ops.enter(
        state.handle,
        _outermost.token,
        "[" + ",".join(fsdp_param.shape_text for fsdp_param in fsdp_params) + "]",
        [_unsharded_dtype(owner, fsdp_param) for owner in owners for fsdp_param in owner.params],
        [fsdp_param.sharded.requires_grad for fsdp_param in fsdp_params],
        state.device,
        outermost,
        state.reshards,
        REVISION,
    )

    places = [
        (_torch_private.parameters_of(module), name, tensor)
        for fsdp_param, tensor in zip(fsdp_params, unsharded, strict=True)
        for module, name in [(reference(), name) for reference, name, _, _ in fsdp_param.places]
        if module is not None
    ]
    inner_token = token if outermost else _outermost.token
    before = _torch_private.mutate_while_tracing(_exchange, state, places, inner_token, True)
    try:  # Dynamo does not resume inside a try, so a break never leaves the modules unsharded.
        if outermost and state.on_accelerator:
            args, kwargs = state.move_inputs(args, kwargs)
        args, kwargs = state.cast_inputs(args, kwargs)
        output = state.cast_output(function(*args, **kwargs))
    finally:
        _torch_private.mutate_while_tracing(_exchange, state, *before)

    _torch_private.while_tracing(_graph_checks.after_call)
    tensors: list[Tensor] = []
    may_hide_more = _find_tensors(output, tensors)
    ops.leave(token, tensors, may_hide_more, outermost)
    return output


def _exchange(
    state: UnitState, places: list[Any], token: Tensor | None, traced: bool
) -> tuple[list[Any], Tensor | None, bool]:
    """Returns what undoes it."""
    found = [(params, name, params[name]) for params, name, _ in places]
    before = found, _outermost.token, state.traced
    for params, name, tensor in places:
        params[name] = tensor
    _outermost.token = token
    state.traced = traced
    return before


def _unsharded_dtype(owner: UnitState, fsdp_param: FSDPParam) -> str:
    own, wanted = fsdp_param.sharded.dtype, owner.options.precision.param_dtype
    dtype = wanted if wanted is not None and own.is_floating_point else own
    return str(dtype).split(".")[1]


def _find_tensors(value: Any, tensors: list[Tensor]) -> bool:
    """As much of ``find_tensors`` as Dynamo can trace. Returns whether there may be more."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return False
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple)):
        return any([_find_tensors(item, tensors) for item in value])  # noqa: C419
    return not (value is None or isinstance(value, (bool, int, float, str)))
