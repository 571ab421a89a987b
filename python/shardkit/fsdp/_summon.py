"""Shows whole parameters, in their own dtype, in place of the shards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor

from .._mesh import full_tensor
from .._torch_private import FSDP1_WRAPPED, local_of, version_of
from ._changes import follow_changes
from ._face import Face
from ._state import UnitState, state_of


def _rows_of(face: Face, full: torch.Tensor) -> torch.Tensor:
    if face.inner is not None:
        full = distribute_tensor(full, face.inner.mesh, face.inner.placements, src_data_rank=None)
    return local_of(face.cut(full.detach()))


class _Summoned:
    """A whole parameter, and what has become of its shard meanwhile."""

    def __init__(self, face: Face, full: nn.Parameter) -> None:
        self.face = face
        self.full = full
        self.version = version_of(full)
        # Only if a pass has run inside the context.
        self.original: torch.Tensor | None = None
        self.written: torch.Tensor | None = None

    @torch.no_grad()
    def write(self, undoable: bool) -> None:
        shard, rows = local_of(self.face.leaf), _rows_of(self.face, self.full)
        # What a forward has written to the weight stands, unless the user has edited it again.
        if not torch.equal(rows, shard if self.written is None else self.written):
            if undoable and self.original is None:
                self.original = shard.clone()
            shard.copy_(rows)
        self.written = rows

    @torch.no_grad()
    def end(self, writeback: bool) -> None:
        leaf = self.face.leaf
        self.face.summon(None)
        leaf.requires_grad_(self.full.requires_grad)
        if writeback:
            self.write(undoable=False)
            if self.full.grad is not None and leaf.grad is not None:
                local_of(leaf.grad).copy_(_rows_of(self.face, self.full.grad))
        elif self.original is not None:
            local_of(leaf).copy_(self.original)


@contextmanager
def summon(
    states: Sequence[UnitState], writeback: bool, rank0_only: bool, to_cpu: bool, with_grads: bool
) -> Iterator[None]:
    shown: list[_Summoned] = []

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        whole = full_tensor(tensor, copy=True)
        return whole.cpu() if to_cpu else whole

    def show_edits(state: UnitState) -> None:
        """A forward gathers the shards, so they must have the edits."""
        for each in shown:
            if each.face.state() is not state:
                continue
            if not rank0_only:
                each.write(undoable=not writeback)
            elif version_of(each.full) != each.version:
                raise RuntimeError(
                    "summon_full_params: with rank0_only, an edit cannot reach a forward, since "
                    "the other ranks do not have it; summon on all ranks"
                )

    for state in states:
        follow_changes(state)
        state.reshard()
    for state in states:
        state.summons.append(functools.partial(show_edits, state))
    try:
        for face in [face for state in states for face in state.faces if face.summoned is None]:
            full = nn.Parameter(gather(face.leaf), face.leaf.requires_grad)
            if with_grads and face.leaf.grad is not None:
                full.grad = gather(face.leaf.grad)
            if not rank0_only or face.mesh.rank == 0:
                face.summon(full)
                shown.append(_Summoned(face, full))
        yield
    finally:
        for state in states:
            state.summons.pop()
            state.reshard()
        for each in shown:
            if writeback and each.full.shape != each.face.leaf.shape:
                each.face.summoned = None  # Given another shape, it is a new parameter.
                shown = [other for other in shown if other is not each]
        try:
            if writeback:
                for state in states:
                    follow_changes(state)  # While their wholes are still known as such.
        finally:
            for each in shown:
                each.end(writeback)


def apply_to_wholes(module: nn.Module, function: Callable[[nn.Module], None]) -> None:
    """As ``module.apply``, with only the units around the module at hand gathered."""
    state = state_of(module)
    states = [] if state is None else [state, *state.lenders]
    with summon(states, writeback=True, rank0_only=False, to_cpu=False, with_grads=False):
        module = vars(module).get(FSDP1_WRAPPED, module)
        for child in module.children():
            apply_to_wholes(child, function)
        function(module)
