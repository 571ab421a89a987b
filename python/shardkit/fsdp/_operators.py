"""How the engine's operators behave while a compiler traces them.

Dynamo records ``enter`` and ``leave`` around a unit's call. AOTAutograd takes them apart into the
operators of ``operators.cpp``. The ``eager`` backend runs them as they stand, and they then do what
an uncompiled call does.
"""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C, _torch_private

ops = torch.ops.shardkit

# The compiler's disk cache is keyed by Dynamo's graph, which does not show how `enter` is taken
# apart. As its argument, this keeps another version's compiled code from being found.
REVISION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]

_library = torch.library.Library("shardkit", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "enter(Tensor handle, Tensor? token, str shapes, str[] dtypes, bool[] trainable, "
    "Device device, bool outermost, bool reshard, str revision) -> Tensor[]"
)
_library.define(  # type: ignore[no-untyped-call]
    "leave(Tensor token, Tensor[] outputs, bool may_hide_more, bool outermost) -> ()"
)


class _Gather(torch.autograd.Function):
    """The gradient of a gather is a reduction. It yields the handle's, so it is never dropped."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, call: int, trainable: list[bool], gather: Any) -> Any:
        unsharded = gather()
        ctx.call = call
        ctx.save_for_backward(handle)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(w for w, t in zip(unsharded, trainable, strict=True) if not t)
        )
        return tuple(unsharded)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return ops.reduce(ctx.saved_tensors[0], ctx.call, list(gradients)), None, None, None


def _enter(
    handle: Tensor,
    token: Tensor | None,
    shapes: str,
    dtypes: list[str],
    trainable: list[bool],
    device: torch.device,
    outermost: bool,
    reshard: bool,
    revision: str,
) -> list[Tensor]:
    """Returns a token for ``leave``, and then the unsharded parameters."""
    if type(handle) is Tensor:
        return _C.enter_eagerly(handle)
    with_gradients = torch.is_grad_enabled()
    # Each trace has its own handle.
    call = vars(handle)["calls"] = vars(handle).get("calls", 0) + 1
    with torch.no_grad():
        if outermost:
            token = ops.open_pass(handle, call, with_gradients)
        stamp = ops.stamp(handle, call, token)

    def gather() -> Any:
        with _torch_private.recomputed_in_backward() if reshard else nullcontext():
            return ops.gather(handle, stamp, shapes, dtypes, trainable, device, with_gradients)

    unsharded = _Gather.apply(handle, call, trainable, gather) if dtypes else ()
    return [token if outermost and token is not None else _blank_token(handle), *unsharded]


def _leave(token: Tensor, outputs: list[Tensor], may_hide_more: bool, outermost: bool) -> None:
    if type(token) is Tensor:
        _C.leave_eagerly(token, outputs, may_hide_more)
    elif outermost:
        with torch.no_grad():
            ops.close_pass(token, outputs)


_library.impl("enter", _enter, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl("leave", _leave, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
torch.fx.node.has_side_effect(ops.leave.default)
torch.fx.node.has_side_effect(ops.close_pass.default)


def _blank_token(handle: Tensor, call: int = 0, with_gradients: bool = False) -> Tensor:
    return handle.new_empty(1, dtype=torch.uint8)


def _fake_gather(
    handle: Tensor,
    stamp: Tensor,
    shapes: str,
    dtypes: list[str],
    trainable: list[bool],
    device: torch.device,
    with_gradients: bool,
) -> list[Tensor]:
    return [
        handle.new_empty(shape, dtype=getattr(torch, dtype), device=device)
        for shape, dtype in zip(json.loads(shapes), dtypes, strict=True)
    ]


torch.library.register_fake("shardkit::open_pass", _blank_token)
torch.library.register_fake("shardkit::close_pass", lambda token, after: None)
torch.library.register_fake(
    "shardkit::stamp", lambda handle, *_: handle.new_empty(1, dtype=torch.int64)
)
torch.library.register_fake("shardkit::gather", _fake_gather)
torch.library.register_fake("shardkit::reduce", lambda handle, *_: torch.empty_like(handle))
