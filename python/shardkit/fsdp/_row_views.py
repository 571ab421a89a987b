"""Lets a program write to some rows of a sharded parameter: ``weight.data[padding].zero_()``.

Rows may lie on other ranks, so DTensor's view of them is a gathered copy, and a write is lost.
Ours is a copy too, but what has changed in it goes back to the shard: when the copy is dropped, or
if it is kept, at the next pass or state dict.
"""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._pytree import tree_map
from torch.utils.dlpack import from_dlpack

from .. import _mesh, _torch_private
from ._param import is_over_a_shard

aten = torch.ops.aten

#: Each with the position of its dimension among the arguments.
OPERATORS = {
    aten.select.int: 1,
    aten.slice.Tensor: 1,
    aten.unbind.int: 1,
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
}


class _Copy:
    def __init__(self, tensor: DTensor) -> None:
        self.local = _torch_private.local_of(tensor)
        self.spec = _torch_private.spec_of(tensor)
        self.full = _torch_private.awaited(_mesh.full_tensor(tensor, copy=True))
        self.before = self.local.clone()

    @torch.no_grad()
    def write_back(self) -> None:
        cut = distribute_tensor(self.full, self.spec.mesh, self.spec.placements, src_data_rank=None)
        rows = _torch_private.local_of(cut).to(self.local.device, copy=True)
        if not torch.equal(rows, self.before):
            self.local.copy_(torch.where(rows == self.before, self.local, rows))
            self.before = rows


_kept: set[_Copy] = set()


def write_back() -> None:
    for copy in _kept.copy():
        copy.write_back()


def _drop(copy: _Copy) -> None:
    _kept.discard(copy)
    copy.write_back()


def view_rows(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, position = args[0], OPERATORS[operator]
    dim = (args[position] if len(args) > position else 0) % max(tensor.ndim, 1)
    local = _torch_private.local_of(tensor)
    is_cut = any(getattr(placement, "dim", None) == dim for placement in tensor.placements)
    if not is_cut or type(local) is not torch.Tensor or local.is_meta or not is_over_a_shard(local):
        return NotImplemented
    if (
        operator is aten.slice.Tensor
        and operator(torch.empty(tensor.shape, device="meta"), *args[1:]).shape == tensor.shape
    ):
        return NotImplemented  # All rows, which torch's view serves.

    copy = _Copy(tensor)
    # Under a storage object of its own, which ends with the last view that the program has.
    lent = from_dlpack(copy.full)
    _kept.add(copy)
    weakref.finalize(lent.untyped_storage(), _drop, copy).atexit = False
    mesh = tensor.device_mesh

    def replicated(view: torch.Tensor) -> DTensor:
        spec = _torch_private.make_spec(mesh, [Replicate()] * mesh.ndim, view, view.dtype)
        return _torch_private.make_dtensor(view, spec)

    return tree_map(replicated, operator(lent, *args[1:], **kwargs))
