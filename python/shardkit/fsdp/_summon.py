"""Shows whole parameters, in their own dtype, in place of the shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _C
from .._mesh import full_tensor
from .._torch_private import FSDP1_WRAPPED
from ._face import Face
from ._state import UnitState, state_of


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
        state.reshard()

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        whole = full_tensor(tensor, copy=True)
        return whole.cpu() if to_cpu else whole

    try:
        for face in faces:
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


def apply_to_wholes(module: nn.Module, function: Callable[[nn.Module], None]) -> None:
    """As ``module.apply``, with only the units around the module at hand gathered."""
    state = state_of(module)
    states = [] if state is None else [state, *state.lenders]
    with summon(states, writeback=True, rank0_only=False, to_cpu=False, with_grads=False):
        module = vars(module).get(FSDP1_WRAPPED, module)
        for child in module.children():
            apply_to_wholes(child, function)
        function(module)
