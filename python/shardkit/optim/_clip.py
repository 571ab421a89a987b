from collections.abc import Iterable

import torch
import torch.distributed as dist

from .. import _C, _mesh, _torch_private
from .._torch_private import hide_from_compiler
from ._shards import align_gradient


def _plan_norm(
    specs: list[_torch_private.Spec | None],
) -> tuple[_C.Mesh | None, list[bool], list[str]]:
    """Who takes part, and for each spec whether this rank counts its elements and, if its mesh has
    only some of those ranks, where in that mesh this rank is."""
    meshes = [spec.mesh for spec in specs if spec is not None]
    if not meshes:
        return None, [True] * len(specs), [""] * len(specs)
    everybody = sorted(_mesh.ranks_of(max(meshes, key=lambda mesh: mesh.size())))
    if not all(set(_mesh.ranks_of(mesh)) <= set(everybody) for mesh in meshes):
        everybody = sorted(_torch_private.ranks_spanned_by(meshes))

    def counts_here(spec: _torch_private.Spec | None) -> bool:
        if spec is None:
            return dist.get_rank() == everybody[0]
        return all(
            index == 0 or not placement.is_replicate()
            for index, placement in zip(
                spec.mesh.get_coordinate() or (), spec.placements, strict=True
            )
        )

    def place_in(spec: _torch_private.Spec | None) -> str:
        partial = spec is not None and spec.mesh.size() < len(everybody)
        return str(spec.mesh.get_coordinate()) if spec is not None and partial else ""

    places = [*map(place_in, specs)]
    stays_on_device = meshes[0].device_type != "cpu" and not any(places)
    mesh = (
        _mesh.mesh_on_device(everybody, meshes[0])
        if stays_on_device
        else _mesh.mesh_of_ranks(everybody)
    )
    return mesh, [*map(counts_here, specs)], places


@torch.no_grad()
@hide_from_compiler
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """``torch.nn.utils.clip_grad_norm_`` for sharded and plain parameters together.

    Returns the norm that one process would find, as an ordinary tensor. A plain parameter counts
    once, by the first rank's gradient. Every rank of the parameters' mesh must call it.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    # shardkit.fsdp imports this module.
    from ..fsdp._steps import params_to_clip

    params = params_to_clip(params)
    return _C.clip(
        params, float(max_norm), float(norm_type), error_if_nonfinite, align_gradient, _plan_norm
    )
