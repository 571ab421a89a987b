"""Full state dicts: gathered, or sent from rank 0."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import full_tensor, mesh_of_ranks
from shardkit._subclasses import unwrapped
from shardkit.checkpoint import _shards
from shardkit.checkpoint._quantised import is_quantised
from shardkit.checkpoint._values import copy_tree


class GettersDict(dict[Any, Any]):
    """A state dict whose class and attributes tell `load` how to fill it."""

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


class OnRankZero(GettersDict):
    """What other ranks get of a full state dict that rank 0 alone holds. A load leaves it empty."""


class Form(NamedTuple):
    full: bool
    on_cpu: bool
    rank0_only: bool


def _is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def held_here(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(state, OnRankZero) and not state:
        raise _C.Error("only rank 0 holds this state dict; set broadcast_from_rank0")
    return state


@torch.no_grad()
def gather(state: dict[str, Any], form: Form) -> dict[str, Any]:
    """DTensor does the gathering, since it serves any placement, on the mesh's own devices."""
    keep = not form.rank0_only or _is_rank_zero()

    def change(tensor: torch.Tensor) -> torch.Tensor | None:
        tensor = full_tensor(tensor) if form.full else tensor
        return (tensor.cpu() if form.on_cpu else tensor) if keep else None

    gathered: dict[str, Any] = copy_tree(state, change) if form.full or form.on_cpu else state
    return gathered if keep else OnRankZero()


class Broadcast:
    """Sends rank 0's state to every rank: its `outline` at once, with the tensors on the meta
    device, and their values in `receive`."""

    def __init__(self, state: Any) -> None:
        self.mesh = mesh_of_ranks(range(dist.get_world_size()))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device("cpu")
        if accelerator is not None and dist.get_backend() != "gloo":
            self.device = torch.device(accelerator.type, torch.accelerator.current_device_index())
        self._full: list[torch.Tensor] = []
        message = [copy_tree(state, self._outline_of) if _is_rank_zero() else None]
        if any(isinstance(t, DTensor) or t.is_meta or is_quantised(t) for t in self._full):
            message = [None]
        dist.broadcast_object_list(message, src=0)
        if message[0] is None:
            raise _C.Error(
                "broadcast_from_rank0: rank 0 must pass a full state dict of plain values"
            )
        self.outline: Any = message[0]

    def _outline_of(self, tensor: torch.Tensor) -> torch.Tensor:
        self._full.append(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def receive(self, targets: Mapping[int, torch.Tensor]) -> Any:
        """The state. For a tensor of the outline, `targets` may have under its `id` the tensor to
        fill with this rank's part. Any other arrives in full, on the CPU."""
        sources, layouts, send = iter(self._full), _shards.Layouts(), partial(dist.broadcast, src=0)
        buffer = torch.empty(0, dtype=torch.uint8, device=self.device)

        def fill(meta: torch.Tensor) -> torch.Tensor:
            target = (
                targets[id(meta)] if id(meta) in targets else torch.empty_like(meta, device="cpu")
            )
            layout = layouts.of(target) if isinstance(target, DTensor) else None
            _C.broadcast_full(
                unwrapped(next(sources, meta)),
                unwrapped(private.local_of(target)),
                layout,
                send,
                buffer,
            )
            if isinstance(target, DTensor):
                _shards.keep_one_term(target)
            return target

        return copy_tree(self.outline, fill)
