"""A unit's collectives on torch's process groups, for when code of the program's takes part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .._torch_private import hide_from_compiler
from ._layout import Layout
from ._param import FSDPParam
from ._subclass_gather import Gather, Wait, gather_rows


class Collectives:
    """While ``all_gather`` or ``reduce`` is None, the engine's transport does that work.

    Both take a tensor with a row for each rank of the replica; see ``comm/custom.h``.
    """

    __slots__ = ("_layout", "_reduce_scatter", "_reduced_hook", "all_gather", "reduce")

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._reduce_scatter: Any = None
        self._reduced_hook: Callable[[torch.Tensor], object] | None = None
        self.all_gather: Callable[[torch.Tensor], Wait] | None = None
        self.reduce: Callable[[torch.Tensor, float], torch.Tensor] | None = None

    def set_all_gather(self, comm: Any) -> None:
        if self._layout.shards:
            self.all_gather = partial(_custom_all_gather, comm, self._layout.shard_group())

    def set_reduce_scatter(self, comm: Any) -> None:
        self._reduce_scatter, self.reduce = comm, self._reduce

    def set_reduced_hook(self, hook: Callable[[torch.Tensor], object]) -> None:
        self._reduced_hook, self.reduce = hook, self._reduce

    def set_fsdp1_hook(self, hook: Callable[..., object], state: object) -> None:
        if self._layout.shards and self._layout.replicates:
            raise ValueError("register_comm_hook: as in FSDP1, a hybrid strategy takes no hook")
        if self.reduce is not None:
            raise ValueError("register_comm_hook: the model has a hook already")
        self.reduce = partial(_run_fsdp1_hook, partial(hook, state), self._layout.shards)

    @hide_from_compiler
    def _reduce(self, rows: torch.Tensor, scale: float) -> torch.Tensor:
        if rows.dtype == torch.float16:  # The sum could overflow where the mean does not.
            rows, scale = rows.mul_(scale), 1
        sums = rows[0]
        if len(rows) > 1 and (comm := self._reduce_scatter) is not None:
            sent, sums = (_allocate(comm, like) for like in (rows, sums))
            sent.copy_(rows.view(-1))
            group = self._layout.shard_group()
            _waiting_for(
                comm(output_tensor=sums, input_tensor=sent, group=group, op=dist.ReduceOp.SUM)
            )()
        elif len(rows) > 1:
            sums = torch.empty_like(sums)
            dist.reduce_scatter_tensor(sums, rows.view(-1), group=self._layout.shard_group())
        if self._layout.replicates:
            dist.all_reduce(sums, group=self._layout.mesh.get_group(0))
        sums.mul_(scale)
        if self._reduced_hook is not None:
            self._reduced_hook(sums)
        return sums

    @hide_from_compiler
    def gather_subclasses(self, fsdp_params: Sequence[FSDPParam]) -> Gather:
        all_gather = self.all_gather or partial(gather_rows, self._layout.shard_group())
        return Gather([each.prepare_subclass() for each in fsdp_params], all_gather)


def _allocate(comm: Any, like: torch.Tensor) -> torch.Tensor:
    tensor: torch.Tensor = comm.allocate((like.numel(),), dtype=like.dtype, device=like.device)
    return tensor


def _waiting_for(work: Any) -> Wait:
    return (lambda: None) if work is None else work.wait


@hide_from_compiler
def _custom_all_gather(comm: Any, group: dist.ProcessGroup, rows: torch.Tensor) -> Wait:
    output = _allocate(comm, rows)
    mine = output.view(rows.shape)[group.rank()].copy_(rows[group.rank()])
    wait = _waiting_for(comm(output_tensor=output, input_tensor=mine, group=group, async_op=False))
    wait()
    rows.copy_(output.view(rows.shape))  # At once, since it may give the same memory again.
    return lambda: None


@hide_from_compiler
def _run_fsdp1_hook(
    hook: Callable[..., object], shards: bool, rows: torch.Tensor, scale: float
) -> torch.Tensor:
    """The hook does the averaging too."""
    if not shards:
        hook(rows[0])
        return rows[0]
    sums = torch.empty_like(rows[0])
    hook(rows.view(-1), sums)
    return sums
