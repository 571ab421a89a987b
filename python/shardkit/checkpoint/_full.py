"""Full state dicts: gathered, or sent from rank 0, one tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit._mesh import full_tensor
from shardkit.checkpoint import _hints, _shards

Path = tuple[Any, ...]


def map_tensors(value: Any, change: Callable[[torch.Tensor, Path], Any], path: Path = ()) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value, path)
    if isinstance(value, dict):
        changed = value.copy()
        if hasattr(value, "__dict__"):
            vars(changed).update(vars(value))
        for key, item in value.items():
            changed[key] = map_tensors(item, change, (*path, key))
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change, (*path, i)) for i, item in enumerate(value))
    return value


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def held_here(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(state, _hints.OnRankZero) and not state:
        raise _C.Error("only rank 0 holds this state dict; set broadcast_from_rank0")
    return state


def rank_zero_says(answer: bool) -> bool:
    message = [answer]
    dist.broadcast_object_list(message, src=0)
    return message[0]


def gather(state: dict[str, Any], *, full: bool, to_cpu: bool, rank0_only: bool) -> dict[str, Any]:
    """With `rank0_only`, other ranks take their part in the gathers and get an `OnRankZero`."""
    keep = not rank0_only or is_rank_zero()

    @torch.no_grad()
    def change(tensor: torch.Tensor, _: Path) -> torch.Tensor | None:
        if full:
            tensor = full_tensor(tensor)
        return (tensor.cpu() if to_cpu else tensor) if keep else None

    gathered: dict[str, Any] = map_tensors(state, change) if full or to_cpu else state
    return gathered if keep else _hints.OnRankZero()


def wire_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _check_on_all_ranks(check: Callable[[Any], None], outline: Any) -> None:
    reason = None
    try:
        check(outline)
    except _C.Error as error:
        reason = str(error)
    reasons: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(reasons, reason)
    if any(reasons):
        raise _C.Error(next(filter(None, reasons)))


@torch.no_grad()
def broadcast(
    state: Any,
    target_for: Callable[[torch.Tensor, Path], torch.Tensor | None],
    check: Callable[[Any], None] | None = None,
) -> Any:
    """Rank 0's state, on every rank.

    `target_for` is shown each tensor, on the meta device, and gives the tensor to fill with this
    rank's part of it, or None for a whole copy on the CPU. Before that, `check` is shown the whole
    state on the meta device; if it raises on any rank, all do.
    """
    wholes: list[torch.Tensor] = []

    def outline(tensor: torch.Tensor, _: Path) -> torch.Tensor:
        wholes.append(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    message = [map_tensors(state, outline) if is_rank_zero() else None]
    if any(isinstance(tensor, DTensor) or tensor.is_meta for tensor in wholes):
        message = [None]
    dist.broadcast_object_list(message, src=0)
    if message[0] is None:
        raise _C.Error("broadcast_from_rank0: rank 0 must pass a full state dict, with its values")
    if check is not None:
        _check_on_all_ranks(check, message[0])
    device, sources = wire_device(), iter(wholes)

    def receive(meta: torch.Tensor, path: Path) -> torch.Tensor:
        whole = torch.empty_like(meta, device=device)
        if is_rank_zero():
            whole.copy_(next(sources))
        if whole.numel() > 0:
            # As bytes, since backends do not know every dtype.
            dist.broadcast(whole.view(-1).view(torch.uint8), src=0)
        target = target_for(meta, path)
        if target is None:
            return whole.cpu()
        _shards.copy_into(target, whole)
        return target

    return map_tensors(message[0], receive)
