"""Shows whole parameters, in their own dtype, in place of the shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _C, _mesh, _torch_private
from ._face import Face
from ._state import UnitState


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. Every rank must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = _torch_private.local_of(tensor).detach()
    moved = local.to(_mesh.device_of(tensor.device_mesh), copy=True)
    return _torch_private.make_dtensor(moved, _torch_private.spec_of(tensor)).full_tensor()


def _write_back(face: Face, shard: torch.Tensor, full: torch.Tensor) -> None:
    assert isinstance(shard, DTensor)
    if face.inner is not None:
        full = distribute_tensor(full, face.inner.mesh, face.inner.placements, src_data_rank=None)
    shard.copy_(face.cut(full))


@contextmanager
def summon(
    states: Sequence[UnitState], writeback: bool, rank0_only: bool, to_cpu: bool, with_grads: bool
) -> Iterator[None]:
    faces = [face for state in states for face in state.faces if face.summoned is None]
    for state in states:
        state.unit.reshard()

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        return full_tensor(tensor).cpu() if to_cpu else full_tensor(tensor)

    try:
        for face in faces:
            if any(m()._parameters.get(n) is not face.leaf for m, n in face.places if m()):  # type: ignore[union-attr]
                face.follow_replacement(face.leaf)
            full = nn.Parameter(gather(face.leaf), face.leaf.requires_grad)
            if with_grads and face.leaf.grad is not None:
                full.grad = gather(face.leaf.grad)
            if not rank0_only or face.mesh.rank == 0:
                face.summoned = full
                _C.show_face(face, False)
        yield
    finally:
        for face in faces:
            shown, face.summoned = face.summoned, None
            _C.show_face(face, False)
            if shown is None or not writeback:
                continue
            with torch.no_grad():
                _write_back(face, face.leaf, shown.detach())
                if shown.grad is not None and face.leaf.grad is not None:
                    _write_back(face, face.leaf.grad, shown.grad)
