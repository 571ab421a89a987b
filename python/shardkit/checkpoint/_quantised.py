"""A quantised tensor is saved as a mapping of the plain tensors inside it, and so as data.

No class is named in a checkpoint. A load fills a tensor of that class, which the model has, or
which its optimizer makes.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardkit import _C, _subclasses
from shardkit import _torch_private as private
from shardkit._parts import parts_of
from shardkit.checkpoint import _shards
from shardkit.checkpoint._values import Path, quoted

# torchao's tables of values, which are the same on all ranks. Another one would count as sharded:
# it would come back on as many ranks as saved it, and on any other number be refused by its shape.
_TABLES = frozenset({"qmap", "nf4"})


def is_quantised(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    local = _subclasses.unwrapped(private.local_of(value))
    return not private.is_ordinary_tensor(local) and bool(_subclasses.inner_tensors(local))


def _key_and_layout(
    tensor: torch.Tensor, name: str, inner: torch.Tensor
) -> tuple[str, _C.Layout | None]:
    if not isinstance(tensor, DTensor) or inner.ndim == 0 or name in _TABLES:
        return name, None
    local, parts = private.local_of(tensor), parts_of(tensor)
    if inner.shape == local.shape:
        return name, _C.Layout(list(tensor.shape), parts)
    # Such as a scale for each block of elements. If the shard is whole rows, that is a run of them.
    if inner.ndim == 1 and inner.numel() > 0 and local.shape[1:] == tensor.shape[1:]:
        block, rest = divmod(local.numel(), inner.numel())
        if len(parts) == 1 and block > 0 and rest == 0 and tensor.numel() % block == 0:
            start, rest = divmod(parts[0][0][0] * prod(tensor.shape[1:]), block)
            if rest == 0:
                return name, _C.Layout([tensor.numel() // block], [([start], [len(inner)], [0])])
    boxes = "+".join(f"{offsets}{sizes}" for offsets, sizes, _ in parts)
    return f"{name}@{boxes}".replace(" ", ""), None


def entries_of(tensor: torch.Tensor) -> dict[str, tuple[str, torch.Tensor, _C.Layout | None]]:
    """By key in the checkpoint: each inner tensor with its name, and how it is sharded."""
    entries = {}
    for name, inner in _subclasses.inner_tensors(private.local_of(tensor)).items():
        key, layout = _key_and_layout(tensor, name, inner)
        entries[key] = name, inner, layout
    return entries


def restored(tensor: torch.Tensor, loaded: Mapping[str, Any], path: Path) -> torch.Tensor:
    """`tensor` if the load fills its own inner tensors, and else one like it."""
    entries = entries_of(tensor)
    for key, (_, inner, _) in entries.items():
        found = loaded.get(key)
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (
            inner.shape,
            inner.dtype,
        ):
            raise _C.Error(
                f"{quoted((*path, key))} was not saved as this quantised tensor has it; load it "
                "with the quantisation and the mesh that saved it"
            )
    if all(loaded[key] is inner for key, (_, inner, _) in entries.items()):
        return tensor
    parts = {name: loaded[key] for key, (name, _, _) in entries.items()}
    device = next(iter(parts.values())).device
    local = _subclasses.rebuilt(_subclasses.blank_like(private.local_of(tensor), device), parts)
    return private.dtensor_like(tensor, local) if isinstance(tensor, DTensor) else local


# torchao's optimizers quantise the state of a shard only if that is large, and has whole blocks.


def blank_state(optimizer: Optimizer, parameter: torch.Tensor, amsgrad: bool) -> dict[str, Any]:
    """What a step of a low-bit optimizer begins with."""
    keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if amsgrad else 2]
    moments = {key: private.low_bit_moment(optimizer, parameter, key) for key in keys}
    return {"step": torch.tensor(0.0), **moments}


def as_on_all_ranks(moment: Any) -> Any:
    """Of uneven shards some may be quantised and some not, so all show their values."""
    if not (is_quantised(moment) and isinstance(moment, DTensor)):
        return moment
    local: Any = private.local_of(moment)
    cuts = [1] * moment.ndim
    for size, placement in zip(moment.device_mesh.shape, moment.placements, strict=True):
        if private.split_factor_of(placement) is not None:
            cuts[placement.dim] *= size  # type: ignore[attr-defined]
    if all(length % count == 0 for length, count in zip(moment.shape, cuts, strict=True)):
        return moment
    return private.dtensor_like(moment, local.dequantize().to(moment.dtype))


def is_cut_for_other_ranks(saved: object) -> bool:
    return isinstance(saved, Mapping) and any("@" in key for key in saved)


def low_bit_moment(
    optimizer: Optimizer, parameter: torch.Tensor, key: str, saved: Any
) -> torch.Tensor:
    """A new moment with the saved values, whether or not they were quantised then and are now."""
    moment = private.low_bit_moment(optimizer, parameter, key)
    if isinstance(saved, Mapping):
        full: Any = private.low_bit_moment(
            optimizer, torch.empty(parameter.shape, dtype=parameter.dtype), key
        )
        for name, inner in _subclasses.inner_tensors(full).items():
            _shards.copy_own_part(inner, saved[name])
        saved = full.dequantize()
    _shards.copy_into(moment, saved)
    return moment
