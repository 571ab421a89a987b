"""Serves the ways of running or ending a backward that go round the engine's hooks."""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .. import _torch_private
from ._param import fsdp_param_of
from ._state import living_states


def wrap_backward() -> None:
    _torch_private.wrap_function(torch.autograd, _torch_private.RUN_BACKWARD, _run_backward)


@_torch_private.traced_only_inline
def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except BaseException as error:
        if not (_torch_private.compiles_autograd() and _NOT_TRACEABLE in str(error)):
            _let_device_threads_finish()
            raise
    # It finds that out before it runs any node. As at a break in a graph, eager code takes over.
    with _torch_private.without_compiled_autograd():
        return _run_backward(run, *args, **kwargs)


_NOT_TRACEABLE = "compiled autograd cannot trace a sharded module"


def _let_device_threads_finish() -> None:
    """The engine puts the modules in order when autograd drops a failed backward. A device's thread
    may do that after the exception has arrived here, but before it takes other work."""
    for device in {s.device for s in living_states() if s.on_accelerator and not s.unit.is_idle}:
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.backward(nothing, nothing.detach())


def serve_split_backward() -> None:
    """Zero-bubble pipelines put off the weights' part of a backward, and then ask ``autograd.grad``
    for it. That would need a reduction for each weight and microbatch, so the gradients are
    accumulated instead, as by any backward without sync."""
    if _torch_private.PIPELINE_STAGE in sys.modules:
        _wrap_weight_backward()


@functools.cache
def _wrap_weight_backward() -> None:
    stage = sys.modules[_torch_private.PIPELINE_STAGE]
    _torch_private.wrap_function(stage, _torch_private.WEIGHT_BACKWARD, _weight_backward)


def _weight_backward(
    original: Callable[..., Any],
    weights: Iterable[torch.Tensor],
    groups: list[dict[str, Any]],
    retain_graph: bool = False,
) -> Any:
    weights = list(weights)
    fsdp_params = [each for each in map(fsdp_param_of, weights) if each is not None]
    if not fsdp_params:
        return original(iter(weights), groups, retain_graph)

    def run_all(_: torch.Tensor) -> None:
        for unit in dict.fromkeys(each.unit() for each in fsdp_params):
            if unit is not None:
                unit.gather_for_backward()
        done: set[Any] = set()  # A weight that is used twice may be in several groups.
        for starts, ends in map(_torch_private.take_deferred_backward, groups):
            _accumulate(starts, [node for node in ends if node not in done])
            done.update(ends)

    # Inside one backward, they are one pass of the engine's.
    start = torch.zeros((), device="cpu", requires_grad=True)
    start.register_hook(run_all)  # type: ignore[no-untyped-call]
    torch.autograd.backward(start)
    return tuple(weight.grad for weight in weights)


def _accumulate(starts: list[tuple[Any, tuple[torch.Tensor | None, ...]]], ends: list[Any]) -> None:
    """From nodes, each with the whole gradients of its outputs, to the nodes of weights."""
    given = [
        (GradientEdge(node, output), gradient)
        for node, gradients in starts
        for output, gradient in enumerate(gradients)
        if gradient is not None
    ]
    if not given or not ends:
        return
    with ExitStack() as hooks:
        # One start may lie behind another, and what comes from there it has already.
        for node, gradients in starts:
            hooks.enter_context(node.register_prehook(lambda _, whole=gradients: whole))
        edges, values = zip(*given, strict=True)
        inputs = [GradientEdge(node, 0) for node in ends]
        # The way may lead through other groups' nodes. The graph ends with the last of those.
        torch.autograd.backward(edges, values, retain_graph=True, inputs=inputs)
