"""A unit's call as Dynamo traces it into a graph. None of this runs at a step.

If the graph breaks inside the call, Dynamo discards what it traced here and makes the call for
real. The engine then gathers and releases as ever, and the pieces inside are compiled.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _torch_private
from . import _graph_checks
from ._face import Face
from ._operators import REVISION, ops

if TYPE_CHECKING:
    from ._state import UnitState


class _Outermost:
    def __init__(self) -> None:
        #: Gathers take it, so that none is moved before the pass opens.
        self.ticket: Tensor | None = None


_outermost = _Outermost()


def run_traced(state: "UnitState", function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _torch_private.while_tracing(_graph_checks.before_call)
    owners = [state, *state.lenders]
    faces = [face for owner in owners for face in owner.faces]
    if any(face.inner is not None for face in faces):
        _torch_private.break_graph("shardkit does not trace units under tensor parallelism")
    outermost = not state.nested
    ticket, *wholes = ops.enter(
        state.handle,
        _outermost.ticket,
        "[" + ",".join(face.shape_text for face in faces) + "]",
        [_whole_dtype(owner, face) for owner in owners for face in owner.faces],
        [face.leaf.requires_grad for face in faces],
        state.device,
        outermost,
        state.reshards,
        REVISION,
    )

    places = [
        (_torch_private.parameters_of(module), name, whole)
        for face, whole in zip(faces, wholes, strict=True)
        for module, name in [(reference(), name) for reference, name, _, _ in face.places]
        if module is not None
    ]
    inner_ticket = ticket if outermost else _outermost.ticket
    before = _torch_private.mutate_while_tracing(_exchange, state, places, inner_ticket, True)
    try:  # Dynamo does not resume inside a try, so a break never leaves the wholes in the modules.
        args, kwargs = state.cast_inputs(args, kwargs)
        output = state.cast_output(function(*args, **kwargs))
    finally:
        _torch_private.mutate_while_tracing(_exchange, state, *before)

    _torch_private.while_tracing(_graph_checks.after_call)
    tensors: list[Tensor] = []
    may_hide_more = _find_tensors(output, tensors)
    ops.leave(ticket, tensors, may_hide_more, outermost)
    return output


def _exchange(
    state: "UnitState", places: list[Any], ticket: Tensor | None, traced: bool
) -> tuple[list[Any], Tensor | None, bool]:
    """Returns what undoes it."""
    found = [(params, name, params[name]) for params, name, _ in places]
    before = found, _outermost.ticket, state.traced
    for params, name, tensor in places:
        params[name] = tensor
    _outermost.ticket = ticket
    state.traced = traced
    return before


def _whole_dtype(owner: "UnitState", face: Face) -> str:
    own, wanted = face.leaf.dtype, owner.options.precision.param_dtype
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
