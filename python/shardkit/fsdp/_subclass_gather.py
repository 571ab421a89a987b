"""Gathers tensor subclasses through their ``fsdp_pre_all_gather`` and ``fsdp_post_all_gather``.

The engine says when, as for any unit, and reduces their gradients as usual.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _C, _mesh
from .._subclasses import inner_tensors
from .._torch_private import hide_from_compiler, local_of, storage_id, version_of
from ._layout import Layout

Wait = Callable[[], object]
_ALIGNMENT = 16


class Shard(NamedTuple):
    """What one rank gives to the gather of one parameter."""

    local: Any
    inputs: list[torch.Tensor]
    metadata: Any


class Subclass:
    """What a parameter of a tensor subclass needs beside its ``FSDPParam``."""

    def __init__(
        self, shape: torch.Size, dim: int, layout: Layout, precision: MixedPrecisionPolicy
    ) -> None:
        """``shape`` is the unsharded one."""
        self.shape, self.dim, self.precision = shape, dim, precision
        self.mesh = layout.shard_mesh()
        self.replicas = layout.mesh.get_group(0) if layout.replicates else None
        self.unsharded: torch.Tensor | None = None
        self.problem = ""
        self._outputs: list[torch.Tensor] = []
        self._memory: list[torch.Tensor] = []  #: One tensor for each storage that it is made of.
        self._version = 0
        #: The shard's own tensors that the unsharded one uses for all rows, with their versions.
        self._shared: list[tuple[torch.Tensor, int]] = []

    def prepare(self, sharded: torch.Tensor, module: nn.Module | None) -> Shard:
        local: Any = local_of(sharded)
        if local.device != (device := _mesh.device_of(self.mesh)):
            local = local.to(device)
        arguments: list[Any] = [self.mesh]
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            arguments += [self.shape, self._strides(), module, self.precision]
        inputs, metadata = local.fsdp_pre_all_gather(*arguments)
        return Shard(local, [self._padded(each, local.shape) for each in inputs], metadata)

    def _strides(self) -> tuple[int, ...]:
        return torch.empty(self.shape, device="meta").stride()

    def _padded(self, tensor: torch.Tensor, local_shape: torch.Size) -> torch.Tensor:
        shape = list(local_shape)
        shape[self.dim] = -(-self.shape[self.dim] // self.mesh.size())
        if tensor.shape != local_shape or list(local_shape) == shape:
            return tensor
        padded = tensor.new_zeros(shape)
        padded.narrow(self.dim, 0, local_shape[self.dim]).copy_(tensor)
        return padded

    def finish(self, shard: Shard, gathered: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each of ``gathered`` has the ranks' inputs stacked. Returns the unsharded tensor, which
        is a new one only if ``unsharded`` is None."""
        joined = [
            each.movedim(0, self.dim).flatten(self.dim, self.dim + 1) if each.ndim > 1 else each
            for each in gathered
        ]
        dtype = self.precision.param_dtype or shard.local.dtype
        if self.unsharded is None:
            return self._make(shard, joined, dtype)
        for tensor in self._memory:
            _C.refill(tensor)
        for output, values in zip(self._outputs, joined, strict=True):
            output.data.copy_(values)  # Autograd may have saved it.
        shard.local.fsdp_post_all_gather(
            tuple(self._outputs), shard.metadata, dtype, out=self.unsharded
        )
        self._version = version_of(self.unsharded)
        return self.unsharded

    def _make(self, shard: Shard, joined: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        self._outputs = [each.clone(memory_format=torch.contiguous_format) for each in joined]
        result = shard.local.fsdp_post_all_gather(tuple(self._outputs), shard.metadata, dtype)
        made, inner = cast("tuple[torch.Tensor, Sequence[torch.Tensor]]", result)
        self._memory = list({storage_id(t): t for t in (*self._outputs, *inner)}.values())
        used = set(map(storage_id, inner_tensors(made).values()))
        self._shared = [
            (t, -1) for t in inner_tensors(shard.local).values() if storage_id(t) in used
        ]
        if made.shape == self.shape:
            return made
        padded = made.shape[self.dim] > self.shape[self.dim] and made.ndim == len(self.shape)
        return made.as_strided(self.shape, made.stride() if padded else self._strides(), 0)

    def keep(self, unsharded: torch.Tensor) -> None:
        """Takes the parameter that was made of a new tensor."""
        self.unsharded, self._version = unsharded, version_of(unsharded)
        self.free()

    @hide_from_compiler
    def free(self) -> None:
        if self.unsharded is not None and version_of(self.unsharded) != self._version:
            self.problem = "was written to while it was gathered; write to its shard between passes"
        for tensor in self._memory:
            _C.release(
                tensor,
                "shardkit: a weight of a tensor subclass was used while it is not gathered. Call "
                "its unit, or set reshard_after_forward to false",
            )

    def forget_shared(self) -> None:
        self._shared = []

    def copy_first_replica(self, local: torch.Tensor) -> None:
        if self.replicas is None:
            return
        for tensor in inner_tensors(local).values() or [local]:
            moving = tensor.to(_mesh.device_of(self.mesh), copy=True).contiguous()
            dist.broadcast(moving.view(-1).view(torch.uint8), group=self.replicas, group_src=0)
            tensor.detach().copy_(moving)

    def check(self, name: str, mesh: _C.Mesh) -> None:
        """Before a pass. Every rank must call it."""
        problem, self.problem = self.problem, ""
        if any(version_of(tensor) != version for tensor, version in self._shared):
            if mesh.all_equal("forward", repr([tensor.tolist() for tensor, _ in self._shared])):
                self._shared = [(tensor, version_of(tensor)) for tensor, _ in self._shared]
            else:
                problem = (
                    "has shards that were quantised apart, which do not make one tensor; quantise "
                    "the full tensor, and load that"
                )
        if problem:
            raise RuntimeError(f"{name!r}, a tensor subclass, {problem}")


def gather_rows(group: dist.ProcessGroup, rows: torch.Tensor) -> Wait:
    """Starts to fill the other ranks' rows."""
    work = dist.all_gather_into_tensor(rows.view(-1), rows[group.rank()], group, async_op=True)
    assert work is not None
    return partial(work.wait)


class Gather:
    """Of several parameters, as one all-gather of bytes. The engine calls its methods."""

    def __init__(
        self, shards: Sequence[tuple[Subclass, Shard]], all_gather: Callable[[torch.Tensor], Wait]
    ) -> None:
        self._shards = shards
        mesh = shards[0][0].mesh
        inputs = [each for _, shard in shards for each in shard.inputs]
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in inputs]
        rows = torch.empty(mesh.size(), sum(sizes), dtype=torch.uint8, device=inputs[0].device)
        self._gathered = [
            part[:, : each.nbytes].view(each.dtype).view(mesh.size(), *each.shape)
            for part, each in zip(rows.split_with_sizes(sizes, 1), inputs, strict=True)
        ]
        for gathered, each in zip(self._gathered, inputs, strict=True):
            gathered[mesh.get_local_rank()].copy_(each)
        self._wait: Wait | None = all_gather(rows) if rows.numel() else None

    @hide_from_compiler
    def wait(self) -> None:
        if self._wait is not None:
            self._wait()
        self._wait = None

    @hide_from_compiler
    def take(self) -> list[torch.Tensor]:
        self.wait()
        gathered = iter(self._gathered)
        return [
            subclass.finish(shard, [next(gathered) for _ in shard.inputs])
            for subclass, shard in self._shards
        ]
