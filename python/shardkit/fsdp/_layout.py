"""How parameters lie on a DeviceMesh."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .. import _mesh, _torch_private
from .._torch_private import Spec


@dataclass(frozen=True)
class Layout:
    """The data-parallel ranks, and what they are part of."""

    mesh: DeviceMesh
    replicates: bool  #: The mesh's first dimension holds copies.
    shards: bool  #: Its last one holds shards.
    #: With ``dp_mesh_dims``: the mesh that the parameters are on, and our dimensions of it.
    outer: DeviceMesh | None = None
    names: tuple[str, ...] = ()
    dims: Any = field(default=None, compare=False)  #: ``dp_mesh_dims`` itself.

    @staticmethod
    def of(mesh: DeviceMesh | None, dp_mesh_dims: Any) -> "Layout":
        if mesh is None:
            mesh = _mesh.world_device_mesh(_mesh.default_device_type())
        if dp_mesh_dims is None:
            if mesh.ndim > 2:
                raise ValueError(f"fully_shard: the mesh must have 1 or 2 dimensions, not {mesh}")
            return Layout(mesh, replicates=mesh.ndim == 2, shards=True)
        roles = (dp_mesh_dims.replicate_names, dp_mesh_dims.shard_names)
        parts = [
            mesh[names[0]] if len(names) == 1 else _torch_private.flatten_mesh(mesh[names])
            for names in roles
            if names
        ]
        joined = parts[0] if len(parts) == 1 else _torch_private.concatenate_meshes(parts)
        return Layout(
            joined, bool(roles[0]), bool(roles[1]), mesh, (*roles[0], *roles[1]), dp_mesh_dims
        )

    @property
    def replicas(self) -> int:
        return self.mesh.size(0) if self.replicates else 1

    def shard_mesh(self) -> DeviceMesh:
        """The ranks of this one's replica."""
        if self.mesh.ndim == 1:
            return self.mesh
        if names := self.mesh.mesh_dim_names:
            return self.mesh[names[-1]]
        return DeviceMesh.from_group(self.shard_group(), self.mesh.device_type)

    def shard_group(self) -> ProcessGroup:
        return self.mesh.get_group(self.mesh.ndim - 1)

    def own_dims(self) -> frozenset[int]:
        """The dimensions of the outer mesh over which the engine sums gradients."""
        all_names = (self.outer and self.outer.mesh_dim_names) or ()
        return frozenset(all_names.index(name) for name in self.names)

    def spec_for(self, param: torch.Tensor, dim: int) -> Spec:
        mesh, others = self._beside(param)
        # Tensor parallelism cut this dimension first, though its mesh dimension comes after ours.
        earlier = prod(
            mesh.size(self.mesh.ndim + i)
            for i, other in enumerate(others)
            if getattr(other, "dim", None) == dim
        )
        ours: list[Placement] = [Replicate()] * self.mesh.ndim
        if self.shards and param.ndim > 0:
            strided = _torch_private.StridedShard(dim, split_factor=earlier)
            ours[-1] = strided if earlier > 1 else Shard(dim)
        return _torch_private.make_spec(mesh, (*ours, *others), param, param.dtype)

    def _beside(self, param: torch.Tensor) -> tuple[DeviceMesh, tuple[Placement, ...]]:
        """The mesh of the sharded parameter, and its placements on the dimensions after ours."""
        if self.outer is None:
            if not isinstance(param, DTensor):
                return self.mesh, ()
            joined = _torch_private.concatenate_meshes([self.mesh, param.device_mesh])
            return joined, tuple(param.placements)
        if not isinstance(param, DTensor) or param.device_mesh != self.outer:
            raise ValueError(
                "with dp_mesh_dims it must be a DTensor on the given mesh, or have spmd_types"
            )
        own = self.own_dims()
        if not all(param.placements[i].is_replicate() for i in own):
            raise ValueError(f"it must be replicated on {self.names}, not {param.placements}")
        rest = [(n, i) for i, n in enumerate(self.outer.mesh_dim_names or ()) if i not in own]
        if (
            self.outer.ndim == self.mesh.ndim + len(rest)
            and self.names == tuple(self.outer.mesh_dim_names or ())[: self.mesh.ndim]
        ):
            joined = self.outer
        else:
            joined = _torch_private.concatenate_meshes(
                [self.mesh, *(self.outer[n] for n, _ in rest)]
            )
        return joined, tuple(param.placements[i] for _, i in rest)
