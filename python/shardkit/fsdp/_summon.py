"""Shows full parameters, in their own dtype, in place of the shards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor

from .._mesh import full_tensor
from .._torch_private import FSDP1_WRAPPED, local_of, version_of
from . import _calls
from ._changes import rescan
from ._param import FSDPParam
from ._state import UnitState, owner_of, state_of


def _rows_of(fsdp_param: FSDPParam, full: torch.Tensor) -> torch.Tensor:
    if fsdp_param.tp_spec is not None:
        full = distribute_tensor(
            full, fsdp_param.tp_spec.mesh, fsdp_param.tp_spec.placements, src_data_rank=None
        )
    return local_of(fsdp_param.cut(full.detach()))


class _Summoned:
    """A full parameter, and what has become of its shard meanwhile."""

    def __init__(self, fsdp_param: FSDPParam, full: nn.Parameter) -> None:
        self.fsdp_param = fsdp_param
        self.full = full
        self.version = version_of(full)
        # Only if a pass has run inside the context.
        self.original: torch.Tensor | None = None
        self.written: torch.Tensor | None = None

    @torch.no_grad()
    def write(self, undoable: bool) -> None:
        shard, rows = local_of(self.fsdp_param.sharded), _rows_of(self.fsdp_param, self.full)
        # What a forward has written to the weight stands, unless the user has edited it again.
        if not torch.equal(rows, shard if self.written is None else self.written):
            if undoable and self.original is None:
                self.original = shard.clone()
            shard.copy_(rows)
        self.written = rows

    @torch.no_grad()
    def end(self, writeback: bool) -> None:
        sharded = self.fsdp_param.sharded
        self.fsdp_param.summon(None)
        sharded.requires_grad_(self.full.requires_grad)
        if writeback:
            self.write(undoable=False)
            if self.full.grad is not None and sharded.grad is not None:
                local_of(sharded.grad).copy_(_rows_of(self.fsdp_param, self.full.grad))
        elif self.original is not None:
            local_of(sharded).copy_(self.original)


@contextmanager
def summon(
    states: Sequence[UnitState], writeback: bool, rank0_only: bool, to_cpu: bool, with_grads: bool
) -> Iterator[None]:
    shown: list[_Summoned] = []

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        full = full_tensor(tensor, copy=True)
        return full.cpu() if to_cpu else full

    def show_edits(state: UnitState) -> None:
        """A forward gathers the shards, so they must have the edits."""
        for each in shown:
            if owner_of(each.fsdp_param) is not state:
                continue
            if not rank0_only:
                each.write(undoable=not writeback)
            elif version_of(each.full) != each.version:
                raise RuntimeError(
                    "summon_full_params: with rank0_only, an edit cannot reach a forward, since "
                    "the other ranks do not have it; summon on all ranks"
                )

    for state in states:
        rescan(state)
        _calls.reshard(state)
    for state in states:
        state.summons.append(functools.partial(show_edits, state))
    try:
        for fsdp_param in [p for state in states for p in state.params if p.summoned is None]:
            full = nn.Parameter(gather(fsdp_param.sharded), fsdp_param.sharded.requires_grad)
            if with_grads and fsdp_param.sharded.grad is not None:
                full.grad = gather(fsdp_param.sharded.grad)
            if not rank0_only or fsdp_param.mesh.rank == 0:
                fsdp_param.summon(full)
                shown.append(_Summoned(fsdp_param, full))
        yield
    finally:
        for state in states:
            state.summons.pop()
            _calls.reshard(state)
        for each in shown:
            if writeback and each.full.shape != each.fsdp_param.sharded.shape:
                each.fsdp_param.summoned = None  # Given another shape, it is a new parameter.
                shown = [other for other in shown if other is not each]
        try:
            if writeback:
                for state in states:
                    rescan(state)  # While their full tensors are still known as such.
        finally:
            for each in shown:
                each.end(writeback)


def apply_to_full_params(module: nn.Module, function: Callable[[nn.Module], None]) -> None:
    """As ``module.apply``, with only the units around the module at hand gathered."""
    state = state_of(module)
    states = [] if state is None else [state, *state.parts, *state.tied_owners]
    with summon(states, writeback=True, rank0_only=False, to_cpu=False, with_grads=False):
        module = vars(module).get(FSDP1_WRAPPED, module)
        for child in module.children():
            apply_to_full_params(child, function)
        function(module)
